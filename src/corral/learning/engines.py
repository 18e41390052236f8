"""The choice between the two engines, and the fused one."""

import warnings
from typing import Any, Protocol

import numpy as np

from corral import fused
from corral.config.run import Config
from corral.devices.machine import available_memory, usable_cores
from corral.errors import ConfigError, CorralWarning
from corral.policy.acting import PopulationPolicy
from corral.policy.parameters import Binder, BoundNetwork, Mlp, bind_fused
from corral.policy.spec import PolicySpec

_NO_CORE = (
    "Corral was installed without its C++ core, which needs a compiler. "
    "Install one (Debian: apt install g++), then reinstall Corral."
)


class Engine(Protocol):
    """Where a learner keeps big arrays and runs networks."""

    name: str
    device: str
    acting: Binder
    """How actors run the policy."""

    def bind(self, mlp: Mlp, parameters: np.ndarray, members: np.ndarray) -> BoundNetwork: ...

    def upload(self, array: np.ndarray) -> Any: ...

    def download(self, array: Any) -> np.ndarray: ...

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    def take(self, table: Any, rows: Any) -> Any: ...

    def put(self, table: Any, rows: Any, values: Any) -> None: ...

    def free_bytes(self) -> int: ...


class FusedEngine:
    name, device = "fused", "cpu"

    def __init__(self, threads: int) -> None:
        self.threads, self.core = threads, fused.core()
        self.acting: Binder = bind_fused

    def bind(self, mlp: Mlp, parameters: np.ndarray, members: np.ndarray) -> BoundNetwork:
        return bind_fused(mlp, parameters, members, self.threads)

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def zeros(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        return np.zeros(shape, dtype)

    def take(self, table: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return table.take(rows, axis=0)  # Several times faster than indexing, for short rows.

    def put(self, table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
        table[rows] = values

    def free_bytes(self) -> int:
        return available_memory()


def choose_engine(config: Config) -> Engine:
    threads = config.threads or usable_cores()
    if config.engine != "torch" and not config.needs_torch:
        if fused.instruction_set():
            return FusedEngine(threads)
        if config.engine == "fused":
            raise ConfigError(f"engine is fused, but {_NO_CORE}")
        warnings.warn(f"Training on the slower torch engine. {_NO_CORE}", CorralWarning, stacklevel=2)
    from corral.learning.torch_engine import TorchEngine

    acting = bind_torch if config.engine == "torch" else quickest_binder()
    # A3C's actors choose their own devices, and its shared state is on the CPU.
    return TorchEngine("cpu" if config.algo == "a3c" else config.device, threads, config.compile, acting)


def make_policy(
    spec: PolicySpec,
    bind: Binder,
    members: np.ndarray,
    noise_keys: np.ndarray | None = None,
    device: str = "cpu",
) -> PopulationPolicy:
    """A plain MLP runs through `bind`, and a policy with a trunk in torch on `device`."""
    if not spec.has_trunk:
        return PopulationPolicy(spec, bind, members, noise_keys)
    from corral.policy.torch.acting import TrunkPolicy

    return TrunkPolicy(spec, bind, members, noise_keys, device)


def quickest_binder() -> Binder:
    return bind_fused if fused.instruction_set() else bind_torch


def bind_torch(mlp: Mlp, parameters: np.ndarray, members: np.ndarray) -> BoundNetwork:
    from corral.policy.torch.networks import bind

    return bind(mlp, parameters, members, "cpu")
