"""What a learner needs of an engine, and the fused one."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from corral import fused
from corral.config.run import RunSettings
from corral.devices.machine import available_memory
from corral.errors import ConfigError
from corral.learning.crowding import Kernels
from corral.policy.architecture import bind_torch, quickest_loader
from corral.policy.parameters import NetworkLoader, bind_fused

NO_CORE = (
    "Corral was installed without its C++ core, which needs a compiler. "
    "Install one (Debian: apt install g++), then reinstall Corral."
)
_WORK_PER_THREAD = 1_000_000
"""In parameters times samples of a gradient step. With less, a thread costs more in waiting than it saves."""
_SAMPLES_PER_THREAD = 8
"""The kernels give a thread at least 16 samples of one of two networks."""


class Engine(Protocol):
    """Where a learner keeps big arrays and runs networks."""

    name: str
    device: str
    threads: int
    acting: NetworkLoader
    """How actors run the policy."""

    def run(self, network: Any, parameters: np.ndarray, members: np.ndarray, inputs: Any) -> Any:
        """The outputs for rows of these `members`, as a `NetworkLoader` would give them, but left on the device."""

    def graphed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A pure function of uploaded arrays, made quick to repeat. A result lasts until the next call."""

    def noise_keys(self, keys: np.ndarray) -> Any:
        """The keys in the form in which they give random numbers where the engine needs them."""

    def upload(self, array: Any) -> Any: ...

    def download(self, array: Any) -> np.ndarray: ...

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    def take(self, table: Any, rows: Any) -> Any: ...

    def put(self, table: Any, rows: Any, values: Any) -> None: ...

    def free_bytes(self) -> int: ...


class FusedEngine:
    """The C++ kernels, which work on NumPy arrays in place. So uploading and downloading do nothing."""

    name = "fused"
    device = "cpu"

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.core = Kernels(fused.core())
        self.acting: NetworkLoader = bind_fused

    def threads_for(self, members: int, samples: int, parameters: int, beside_actors: bool = False) -> int:
        """How many threads are worth using on gradient steps with so many `samples` and `parameters` a member."""
        work = samples * parameters
        pairs = max(min(work // _WORK_PER_THREAD, samples // _SAMPLES_PER_THREAD) // 2, 1)
        spares_a_core = beside_actors and members * work < 1.5 * _WORK_PER_THREAD
        return max(min(self.threads - spares_a_core, members * 2 * pairs), 1)

    def run(self, network: Any, parameters: np.ndarray, members: np.ndarray, inputs: Any) -> np.ndarray:
        return bind_fused(network, parameters, members, self.core.usable(self.threads))(inputs)

    def graphed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def noise_keys(self, keys: np.ndarray) -> np.ndarray:
        return keys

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


def require_engine(config: RunSettings, device: str) -> None:
    """Refuse an engine or a GPU that was asked for and is missing. This is quicker than building simulators."""
    if config.engine == "fused" and not fused.instruction_set():
        raise ConfigError(f"engine is fused, but {NO_CORE}")
    if device.startswith("cuda"):
        from corral.learning.torch_engine import usable_device

        usable_device(device)


def make_engine(name: str, device: str, config: RunSettings, threads: int) -> Engine:
    if name == "fused":
        return FusedEngine(threads)
    from corral.learning.torch_engine import TorchEngine

    acting = bind_torch if config.engine == "torch" else quickest_loader()
    return TorchEngine(device, threads, acting, config.precision)
