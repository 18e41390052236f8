"""Runs a test in a process of its own, beside a real Ray cluster that can reach only this machine.

Left to its defaults, Ray asks a public resolver for its address and cloud providers for their metadata. The
variables below stop that, and where the system allows it the process also gets a network with only loopback.

The dashboard, which serves jobs, obeys the same variables. It and its agents listen on the node's address. They send
or fetch metrics and events only where a `RAY_` or `TPU_` variable says, so none of the caller's is passed on.
"""

import contextlib
import functools
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from needs import need_module

TESTS = Path(__file__).parents[1]
QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_GRAFANA_HOST": "DISABLED",
    "UV_OFFLINE": "1",
    "no_proxy": "*",
}
SMALL_NODE = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
# Ray takes 20 s by default to decide that a node is gone.
HASTY = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}


def on_cluster(test=None, *, needs=()):
    """The test gets an empty folder, in which it runs. `needs` names the modules that it uses besides Ray."""
    if test is None:
        return functools.partial(on_cluster, needs=needs)

    def run(tmp_path):
        need_module("ray", *needs)
        isolation = ["unshare", "--net"]
        isolates = (
            subprocess.run(["sh", "-c", " ".join([*isolation, "true"])], capture_output=True).returncode == 0
        )
        command = [*isolation * isolates, sys.executable, __file__, test.__module__, test.__name__]
        with tempfile.TemporaryDirectory() as home, (tmp_path / "output").open("w+") as output:
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            inherited = {
                name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "TPU_"))
            }
            variables = {**inherited, **QUIET, **HASTY, "HOME": home, "RAY_TMPDIR": home}
            variables["PYTHONPATH"] = str(TESTS)
            process = subprocess.Popen(
                command, cwd=tmp_path, env=variables, stdout=output, stderr=output, start_new_session=True
            )
            try:
                process.wait(400)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            assert process.returncode == 0, Path(output.name).read_text()[-6000:]

    run.test, run.__doc__ = test, test.__doc__
    return run


@contextlib.contextmanager
def cluster(*nodes):
    """The first node is the head. Yields a function that removes a node, given its id."""
    with head(**nodes[0]) as started:
        others = [started.add_node(**one, **SMALL_NODE) for one in nodes[1:]]
        yield {node.node_id: functools.partial(started.remove_node, node, False) for node in others}


@contextlib.contextmanager
def head(serves_jobs=False, **resources):
    """Yields Ray's `Cluster` with one node. Give `SMALL_NODE` to each node that is added."""
    from ray.cluster_utils import Cluster

    options = {**resources, **SMALL_NODE, "include_dashboard": serves_jobs}
    if serves_jobs:
        options["dashboard_host"] = "127.0.0.1"
        options["dashboard_port"] = _free_port()
        options["dashboard_agent_listen_port"] = _free_port()
    else:  # Ray then starts as the extra `ray` installs it, without the dashboard's packages.
        sys.modules["ray.dashboard.optional_deps"] = None
    started = Cluster(initialize_head=True, head_node_args=options)
    os.environ["RAY_ADDRESS"] = started.address
    try:
        yield started
    finally:
        sys.modules["ray"].shutdown()
        started.shutdown()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _raise_loopback():
    import fcntl
    import struct

    set_flags, is_up = 0x8914, 1
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        with socket.socket() as handle, contextlib.suppress(PermissionError):
            fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", is_up))


if __name__ == "__main__":
    _raise_loopback()
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2]).test(Path.cwd())
