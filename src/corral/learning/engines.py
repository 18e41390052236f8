"""What a learner needs of an engine, the fused one, and the choice between it and torch."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from corral import fused
from corral.config.run import RunSettings
from corral.devices.machine import available_memory, has_nvidia_driver, usable_cores
from corral.errors import ConfigError, warn
from corral.policy.architecture import bind_torch, quickest_loader
from corral.policy.parameters import BoundNetwork, NetworkLoader, bind_fused

_NO_CORE = (
    "Corral was installed without its C++ core, which needs a compiler. "
    "Install one (Debian: apt install g++), then reinstall Corral."
)
_WORK_PER_THREAD = 1_000_000
"""In parameters times samples of a gradient step. With less, a thread costs more in waiting than it saves."""
_SAMPLES_PER_THREAD = 8
"""The kernels give a thread at least 16 samples of one of two networks."""
_MOST_WORK_PER_CORE = 20_000_000
"""A core needs about 2 ms for this. A gradient step as a CUDA graph is estimated to take half of that."""


class Engine(Protocol):
    """Where a learner keeps big arrays and runs networks."""

    name: str
    device: str
    threads: int
    acting: NetworkLoader
    """How actors run the policy."""

    def bind(self, network: Any, parameters: np.ndarray, members: np.ndarray) -> BoundNetwork: ...

    def run(self, network: Any, parameters: np.ndarray, members: np.ndarray, inputs: Any) -> Any:
        """A bound network's outputs, which stay on the device."""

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
        self.core = fused.core()
        self.acting: NetworkLoader = bind_fused

    def threads_for(self, members: int, samples: int, parameters: int, beside_actors: bool = False) -> int:
        """How many threads are worth using on gradient steps with so many `samples` and `parameters` a member."""
        work = samples * parameters
        pairs = max(min(work // _WORK_PER_THREAD, samples // _SAMPLES_PER_THREAD) // 2, 1)
        spares_a_core = beside_actors and members * work < 1.5 * _WORK_PER_THREAD
        return max(min(self.threads - spares_a_core, members * 2 * pairs), 1)

    def bind(self, network: Any, parameters: np.ndarray, members: np.ndarray) -> BoundNetwork:
        return bind_fused(network, parameters, members, self.threads)

    def run(self, network: Any, parameters: np.ndarray, members: np.ndarray, inputs: Any) -> np.ndarray:
        return self.bind(network, parameters, members)(inputs)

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
        raise ConfigError(f"engine is fused, but {_NO_CORE}")
    if device.startswith("cuda"):
        from corral.learning.torch_engine import usable_device

        usable_device(device)


def weighs_gpu(config: RunSettings, engine: Engine) -> bool:
    """Whether the user has left it to `auto` to take a GPU in place of this engine."""
    return config.engine == config.device == "auto" and engine.name == "fused"


def is_heavy_for(engine: Engine, step_work: int) -> bool:
    """Whether a GPU should take such gradient steps more quickly than the engine's cores."""
    return step_work > _MOST_WORK_PER_CORE * engine.threads


def gpu_for_learning(config: RunSettings) -> str | None:
    """The GPU that `auto` would take, if there is one."""
    if not ("torch" in sys.modules or has_nvidia_driver()):  # Importing torch takes seconds.
        return None
    from corral.learning.torch_engine import preferred_device

    device = preferred_device(config.gpus if config.backend != "ray" and config.gpus else [""])
    return None if device == "cpu" else device


def choose_engine(
    config: RunSettings, device: str, threads: int | None = None, needs_torch: bool = False
) -> Engine:
    """The fused engine where it can serve a resolved config, and else torch on `device`."""
    threads = threads or config.threads or usable_cores()
    if config.engine != "torch" and not (needs_torch or config.needs_torch or device.startswith("cuda")):
        if fused.instruction_set():
            return FusedEngine(threads)
        warn(f"Training on the slower torch engine. {_NO_CORE}")
    from corral.learning.torch_engine import TorchEngine

    acting = bind_torch if config.engine == "torch" else quickest_loader()
    return TorchEngine(device, threads, config.compile, acting, config.precision)
