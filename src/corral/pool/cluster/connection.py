"""Joins a Ray cluster, or starts a private one that stays on this machine."""

import contextlib
import functools
import logging
import math
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from corral.errors import ConfigError, PlacementError

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system this means loopback, with no search for an address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
}
_UV_SWITCH = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
"""While it is on, Ray under `uv run` uploads the current folder, and has uv install the project for workers."""
_CONSTANTS = "ray._private.ray_constants"

restored_variables: dict[str, str] = {}
"""What an actor must set again, because Corral changed it for the Ray that it started."""


def connect() -> Any:
    """The `ray` module, connected: as the user left it, else to `RAY_ADDRESS`, else to a new local cluster."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return sys.modules["ray"]
    address = os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise ConfigError(
            f"RAY_ADDRESS is {address}, a client's address. Run on a node, with RAY_ADDRESS=auto."
        )
    # Ray decides at its import whether to listen on the network.
    if address == "local" and getattr(sys.modules.get(_CONSTANTS), "ENABLE_RAY_CLUSTER", False):
        raise ConfigError("Ray is imported, but not started. Call ray.init() first, or set RAY_ADDRESS.")
    # Left on, any call after Ray's exit handler would start another cluster.
    variables = {"RAY_ENABLE_AUTO_CONNECT": "0", **(_PRIVATE if address == "local" else {})}
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        restored_variables["HOME"] = str(Path.home())
        variables["HOME"] = _private_home().name
        variables["PYTHONUSERBASE"] = site.getuserbase()
        # Loopback is open to every user of the machine.
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        # On this machine, workers can use this very interpreter.
        variables[_UV_SWITCH] = "0"
        if _CONSTANTS in sys.modules:  # Ray has read the variable already.
            setattr(sys.modules[_CONSTANTS], _UV_SWITCH, False)
    elif not is_in_job():  # A job's folder is uploaded already.
        # Other nodes may need uv to install the project. They never need earlier results.
        options["runtime_env"] = {"excludes": ["/runs/"]}
    with _exported(variables):
        try:
            import ray
        except ModuleNotFoundError:
            raise ConfigError("This needs Ray, which is not installed. Run: pip install ray") from None
        handler = signal.getsignal(signal.SIGTERM)
        try:
            with _for_private_start(ray) if address == "local" else contextlib.nullcontext():
                ray.init(address, **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise PlacementError(
                f"Cannot use Ray at the address {address}: {error} Run on a node of a started cluster."
            ) from None
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise PlacementError(
                f"Ray cannot send this folder to the cluster: {error} List large files in .rayignore. "
                f"Under `uv run`, if every node has your packages, run: export {_UV_SWITCH}=0"
            ) from None
    if handler is not None and signal.getsignal(signal.SIGTERM) is not handler:  # Ray has put its own there.
        signal.signal(signal.SIGTERM, handler)
    return ray


def is_in_job() -> bool:
    """Whether `ray job submit` started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def is_private() -> bool:
    """Whether Corral started the cluster, which then never grows."""
    return bool(restored_variables)


def nodes() -> list[dict[str, Any]]:
    """Those alive that take work, which a head may not. Each has `NodeID`, and `Resources` such as `CPU`."""
    return [node for node in connect().nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]


def node_ids() -> set[str]:
    return {node["NodeID"] for node in nodes()}


def node_in_turn(index: int) -> Any:
    """A scheduling strategy that goes round the nodes, each as often as it has CPUs."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    turns = sorted(
        (turn, node["NodeID"]) for node in nodes() for turn in range(int(node["Resources"]["CPU"]))
    )
    if not turns:
        raise PlacementError("The Ray cluster has no node with a CPU. Add one.")
    # For an actor that reserves nothing, Ray ignores a soft wish.
    return NodeAffinitySchedulingStrategy(turns[index % len(turns)][1], soft=False)


def is_gone(node: str, patience_s: float) -> bool:
    """Ray reports a dead actor long before it gives up on its node. A task for that node waits for the verdict."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray, there = connect(), NodeAffinitySchedulingStrategy(node, soft=False)
    try:
        probe = ray.remote(lambda: None).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
        ray.get(probe.remote(), timeout=patience_s)
    except ray.exceptions.RayError:
        return True
    return False


def total(resource: str) -> int:
    return int(sum(node["Resources"].get(resource, 0) for node in nodes()))


def free_cpus() -> float:
    """The CPUs that nothing has reserved. Ray's count can be a moment old."""
    return connect().available_resources().get("CPU", 0)


def even_share(actors: int) -> float:
    """The largest share of a GPU that each can have. Ray counts in ten-thousandths."""
    return max(10_000 // math.ceil(actors / max(total("GPU"), 1)), 1) / 10_000


@contextlib.contextmanager
def _for_private_start(ray: Any) -> Iterator[None]:
    """Have Ray take up the token, and keep it from putting the current folder on its workers' search path."""
    if not hasattr(ray._raylet, "AuthenticationTokenLoader"):
        raise ConfigError(
            f"Ray {ray.__version__} cannot ask for a token, so any user of this machine could run code in your "
            "cluster. Run: pip install 'ray>=2.52'"
        )
    ray._raylet.Config.initialize("")  # It has read the variables already, if it was imported before.
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
    with contextlib.chdir(_private_home().name):
        yield


@contextlib.contextmanager
def _exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@functools.cache
def _private_home() -> tempfile.TemporaryDirectory:
    """Without this file in its home folder, Ray asks the metadata addresses of cloud providers where it is."""
    home = tempfile.TemporaryDirectory(prefix="corral-")
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    return home
