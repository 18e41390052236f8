"""The reference engine: update steps on any device, replayed as CUDA graphs on a GPU."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.data.shared import Arrays
from corral.data.tensors import torch_dtype
from corral.devices.machine import available_memory
from corral.errors import ConfigError, PlacementError
from corral.learning.arithmetic import gpu_arithmetic
from corral.policy import noise
from corral.policy.parameters import NetworkLoader
from corral.policy.torch import networks
from corral.policy.torch.graphs import graphed
from corral.policy.torch.networks import Tensors, signed
from corral.policy.torch.private import compiling_up_to, set_compiling
from corral.policy.torch.seeding import seeded

Step = Callable[[Tensors, dict[str, Any]], Tensor]
"""Takes the state and one batch, changes the state in place, and returns metrics [P, M].

Hyperparameters are tensors in the batch. Any other value in it must be hashable, and gets a CUDA graph of its own.
"""

_USABLE_GPU_SHARE = 0.8
"""Of the free memory. The rest is for batches, graphs and the simulator."""
_MOST_COMPILATIONS = 1 << 20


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

    def __init__(
        self, device: str, threads: int, compile: bool, acting: NetworkLoader, precision: str = "float32"
    ) -> None:
        self.device = usable_device(device)
        self.threads = threads
        self.compile = compile
        self.acting = acting
        self.precision = precision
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

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Use this engine's threads, GPU and rounding, and then leave the user's settings as they were."""
        with self.on_its_hardware(), gpu_arithmetic(self.device, self.precision):
            yield

    @contextlib.contextmanager
    def on_its_hardware(self) -> Iterator[None]:
        """Use this engine's threads and GPU, but leave the rounding alone, so that a simulator may step within."""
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

    def __init__(self, engine: Any, step: Step, state: Arrays, graphs: bool) -> None:
        self._engine: TorchEngine = engine
        self._arrays = state
        self.state = {name: engine.upload(array) for name, array in state.items()}
        self._stale: set[str] = set()
        """The arrays that the device is ahead of."""
        self._step = _compiled(step) if engine.compile else step
        self.apply = engine.graphed(self._apply) if graphs else self._apply

    def run(self, batches: Iterable[dict[str, Any]], seed: int | None = None) -> Tensor:
        """The sum of the metrics, still on the device. `seed` is for a step that draws random numbers."""
        device = self._engine.device
        self._stale = set(self.state)
        with self._engine.active(), contextlib.nullcontext() if seed is None else seeded(seed, device):
            total = torch.zeros((), device=device)
            for batch in batches:
                total = total + self.apply(batch)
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

    def _apply(self, batch: dict[str, Any]) -> Tensor:
        with self._engine.in_precision():
            return self._step(self.state, batch)


def _compiled(step: Step) -> Step:
    """The step through `torch.compile`, once for each kind of batch.

    Its operations on tensors are recorded first, since the compiler cannot follow an algorithm's Python.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    programs: dict[tuple, Callable[..., Any]] = {}

    def run(state: Tensors, batch: dict[str, Any]) -> Tensor:
        tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        others = {name: value for name, value in batch.items() if name not in tensors}
        kind = (*(tensor.shape for tensor in tensors.values()), *others.values())
        if kind not in programs:
            copies = {name: tensor.clone() for name, tensor in state.items()}
            with _recording():
                graph = make_fx(lambda state, tensors: step(state, tensors | others))(copies, tensors)
            programs[kind] = torch.compile(graph, fullgraph=True, dynamic=False)
        # The recording holds any casts to bf16 already.
        device = next(iter(state.values())).device.type
        # Every run in a process compiles for its own shapes, and torch allows only a few.
        with compiling_up_to(_MOST_COMPILATIONS), torch.autocast(device, enabled=False), torch.no_grad():
            return programs[kind](state, tensors)

    return run


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Let `is_traced` say yes, as it does in an export, and refuse code that cannot be recorded."""
    set_compiling(True)
    try:
        yield
    except RuntimeError as error:
        raise ConfigError(
            f"compile cannot record this update: {error}\nAvoid .item() and branches on values, or leave compile out."
        ) from error
    finally:
        set_compiling(False)
