"""The reference engine: update steps on any device, which may be compiled, and on a GPU are replayed as CUDA graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.data.shared import Arrays
from corral.data.tensors import signed, torch_dtype
from corral.devices.machine import available_memory
from corral.errors import PlacementError
from corral.learning.arithmetic import gpu_arithmetic
from corral.learning.crowding import OpenMpWatch
from corral.policy import noise
from corral.policy.parameters import NetworkLoader
from corral.policy.torch import networks
from corral.policy.torch.compiling.guarded import Guarded
from corral.policy.torch.compiling.inductor import through_inductor
from corral.policy.torch.compiling.program import Compiled
from corral.policy.torch.compiling.watch import PythonWatch
from corral.policy.torch.graphs import graphed
from corral.policy.torch.networks import Tensors
from corral.policy.torch.seeding import seeded

Step = Callable[[Tensors, dict[str, Any]], Tensor]
"""Takes the state and one batch, changes the state in place, and returns metrics [P, M].

Hyperparameters are tensors in the batch. Any other value in it must be hashable, and gets a recording of its own.
"""

_USABLE_GPU_SHARE = 0.8
"""Of the free memory. The rest is for batches, graphs and the simulator."""


def usable_device(device: str) -> str:
    """`auto` as the first GPU, or else the CPU. A GPU that torch cannot use is refused."""
    if device == "auto":
        device = "cuda:0" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and torch.cuda.is_available():
        device = f"cuda:{torch.cuda.current_device()}"
    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        reason = f"sees {torch.cuda.device_count()} GPUs" if torch.version.cuda else "is a build without CUDA"
        raise PlacementError(
            f"device is {device}, but torch {torch.__version__} {reason}. "
            "Run `corral doctor` to see why, or set device to cpu."
        )
    try:
        torch.zeros(1, device=device)
    except RuntimeError as error:  # A GPU is counted even if its driver is too old for this torch.
        raise PlacementError(
            f"torch cannot use {device}: {error} Run `corral doctor`, or set device to cpu."
        ) from None
    return device


def preferred_device(gpus: Sequence[str]) -> str:
    """The first of `gpus`, by ordinal, UUID or as cuda:N. If torch has no such GPU: its first, or else the CPU."""
    wanted = gpus[0].lower().removeprefix("cuda:").removeprefix("gpu-")
    for index in range(torch.cuda.device_count()):
        is_named = len(wanted) > 4 and str(torch.cuda.get_device_properties(index).uuid).startswith(wanted)
        if wanted == str(index) or is_named:
            return f"cuda:{index}"
    return "cuda:0" if torch.cuda.is_available() else "cpu"


class TorchEngine:
    """The `Engine` that keeps tables as tensors on one device, and runs any network."""

    name = "torch"

    def __init__(self, device: str, threads: int, acting: NetworkLoader, precision: str = "float32") -> None:
        self.device = usable_device(device)
        self.threads = threads
        self.acting = acting
        self.precision = precision
        self._openmp = OpenMpWatch()
        _keep_freed_memory()

    def run(self, network: Any, parameters: np.ndarray, members: np.ndarray, inputs: Any) -> Tensor:
        padding = networks.Padding(members, len(parameters), self.device)
        own = torch.tensor(parameters, device=self.device)
        with self.in_precision():
            return padding.rows(networks.run(network, own, padding.pad(inputs)))

    def graphed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return graphed(function, self.device)

    def noise_keys(self, keys: np.ndarray) -> Any:
        return keys if self.device == "cpu" else noise.keys_on(self.device, keys)

    def upload(self, array: Any) -> Tensor:
        """On the CPU the tensor shares the array's memory."""
        return torch.as_tensor(array, device=self.device)

    def download(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        if self.device == "cpu":  # NumPy's zeros take no memory until they are written.
            return torch.from_numpy(np.zeros(shape, dtype))
        return torch.zeros(shape, dtype=torch_dtype(dtype), device=self.device)

    def take(self, table: Tensor, rows: Tensor) -> Tensor:
        # `index_select` copies whole rows, where plain indexing copies value by value.
        return signed(table).index_select(0, rows.flatten()).unflatten(0, rows.shape).view(table.dtype)

    def put(self, table: Tensor, rows: Tensor, values: Tensor) -> None:
        signed(table)[rows] = signed(values)

    def free_bytes(self) -> int:
        if self.device == "cpu":
            return available_memory()
        return int(_USABLE_GPU_SHARE * torch.cuda.mem_get_info(self.device)[0])

    def look_for_crowding(self) -> None:
        if self.device == "cpu" and self.threads > 1:
            self._openmp.look()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Use this engine's threads, GPU and rounding, and then leave the user's settings as they were."""
        with self.on_its_hardware(), gpu_arithmetic(self.device, self.precision):
            yield

    @contextlib.contextmanager
    def on_its_hardware(self) -> Iterator[None]:
        """Use this engine's threads and GPU, but leave the rounding alone, so that a simulator may step within."""
        self.look_for_crowding()
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with contextlib.nullcontext() if self.device == "cpu" else torch.cuda.device(self.device):
                yield
        finally:
            torch.set_num_threads(before)

    @contextlib.contextmanager
    def in_arithmetic(self) -> Iterator[None]:
        """As `in_precision`, where the engine is not `active`."""
        with gpu_arithmetic(self.device, self.precision), self.in_precision():
            yield

    def in_precision(self) -> contextlib.AbstractContextManager[Any]:
        """Run products and convolutions in bf16, if so set. Parameters, losses and Adam stay in float32."""
        if self.precision != "bf16":
            return contextlib.nullcontext()
        # A CUDA graph cannot record the cache, and parameters change between the steps anyway.
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, cache_enabled=False)


def _keep_freed_memory() -> None:
    """Allocate and free one large block, so that the allocator keeps memory between gradient steps.

    glibc keeps only as much freed memory as twice the largest block that it has ever freed.

    With too little, each gradient step faults all its temporaries in again, which can take a third of its time.
    """
    np.empty(30 << 20, np.uint8)


class Optimiser:
    """Applies a `Step` to a learner's arrays, batch after batch, without waiting for the device in between."""

    def __init__(self, engine: Any, step: Step, state: Arrays) -> None:
        self._engine: TorchEngine = engine
        self._arrays = state
        self.state = {name: engine.upload(array) for name, array in state.items()}
        self._stale: set[str] = set()
        """The arrays that the device is ahead of."""
        self._step = step
        self.apply: Callable[[dict[str, Any]], Tensor] = functools.partial(self._apply, step)

    def speed_up(
        self, watch: PythonWatch | None, compiles: bool, outputs: list[Tensor], warn: Callable[[str], None]
    ) -> None:
        """Have the step compiled if it `compiles`, and on a GPU replayed as a CUDA graph.

        With a `watch` over its Python, the step runs as it is written once either might do something else.
        `outputs` are the tensors that it writes to, beside the state.
        """
        device, plain, changed = self._engine.device, self.apply, [*self.state.values(), *outputs]
        if device != "cpu":
            step = through_inductor(self._step) if compiles else self._step
            self.apply, lack = graphed(functools.partial(self._apply, step), device), "a CUDA graph"
        elif compiles:
            self.apply, lack = Compiled(plain, changed), "being compiled"
        else:
            return

        def say(reason: str) -> None:
            warn(f"The gradient step runs without {lack}, which is slower, because {reason}.")

        if watch:
            self.apply = Guarded(plain, self.apply, changed, watch, device, say)

    def run(self, batches: Iterable[dict[str, Any]], seed: int | None = None) -> Tensor:
        """The sum of the metrics, still on the device. `seed` is for a step that draws random numbers."""
        device = self._engine.device
        self._stale = set(self.state)
        if isinstance(self.apply, Guarded):
            self.apply.look_for_changes()
        with self._engine.active(), contextlib.nullcontext() if seed is None else seeded(seed, device):
            total = torch.zeros((), device=device)
            for batch in batches:
                total = total + self.apply(batch)
                self._engine.look_for_crowding()
            return total

    def push(self) -> None:
        """Bring the device up to date with the arrays. On the CPU they are the same memory."""
        for name, tensor in self.state.items():
            tensor.copy_(torch.from_numpy(self._arrays[name]))

    def pull(self) -> None:
        """Bring the arrays up to date with the device."""
        self._pull(list(self._stale))

    def pull_for_acting(self) -> None:
        """As `pull`, but without Adam's averages and the trunk's target, which only a snapshot needs."""
        self._pull(
            [name for name in self._stale if not name.endswith(("_moments", "target_trunk.parameters"))]
        )

    def _pull(self, names: list[str]) -> None:
        for name in names:
            torch.from_numpy(self._arrays[name]).copy_(self.state[name])
            self._stale.remove(name)

    def _apply(self, step: Step, batch: dict[str, Any]) -> Tensor:
        with self._engine.in_precision():
            return step(self.state, batch)
