"""The reference engine: update steps on any device, replayed as CUDA graphs on a GPU."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from corral.devices.machine import available_memory
from corral.errors import PlacementError
from corral.host.data.shared import Arrays
from corral.policy.parameters import Binder, BoundNetwork
from corral.policy.torch import networks
from corral.policy.torch.networks import Tensors
from corral.policy.torch.stacked import seeded

Step = Callable[[Tensors, dict[str, Any]], tuple[Tensors, Tensor]]
"""From the state and one batch, what is to change in the state, and metrics [P, M].

Unless it is compiled, it may also make its changes in place.

Hyperparameters are tensors in the batch. Any other value in it must be hashable, and gets a CUDA graph of its own.
"""


def usable_device(device: str) -> str:
    """`auto` as the first GPU, or else the CPU. A GPU that torch cannot use is refused."""
    if device == "auto":
        device = "cuda:0" if torch.cuda.is_available() else "cpu"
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


class TorchEngine:
    name = "torch"

    def __init__(self, device: str, threads: int, compile: bool, acting: Binder) -> None:
        self.device = usable_device(device)
        self.threads = threads
        self.compile = compile
        self.acting = acting
        _keep_freed_memory()

    def bind(self, network: Any, parameters: np.ndarray, members: np.ndarray) -> BoundNetwork:
        return networks.bind(network, parameters, members, self.device)

    def upload(self, array: np.ndarray) -> Tensor:
        """On the CPU the tensor shares the array's memory."""
        return torch.as_tensor(array, device=self.device)

    def download(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        if self.device == "cpu":  # NumPy's zeros take no memory until they are written.
            return torch.from_numpy(np.zeros(shape, dtype))
        return torch.zeros(shape, dtype=getattr(torch, np.dtype(dtype).name), device=self.device)

    def take(self, table: Tensor, rows: Tensor) -> Tensor:
        # `index_select` copies whole rows, where plain indexing copies value by value.
        return _signed(table).index_select(0, rows.flatten()).unflatten(0, rows.shape).view(table.dtype)

    def put(self, table: Tensor, rows: Tensor, values: Tensor) -> None:
        _signed(table)[rows] = _signed(values)

    def free_bytes(self) -> int:
        return available_memory() if self.device == "cpu" else torch.cuda.mem_get_info(self.device)[0]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Use this engine's threads and GPU, and then leave the user's settings as they were."""
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with contextlib.nullcontext() if self.device == "cpu" else torch.cuda.device(self.device):
                yield
        finally:
            torch.set_num_threads(before)


def _keep_freed_memory() -> None:
    """glibc keeps only as much freed memory as twice the largest block that it has ever freed.

    With too little, each gradient step faults all its temporaries in again, which can take a third of its time.
    """
    np.empty(30 << 20, np.uint8)


def _signed(tensor: Tensor) -> Tensor:
    """torch cannot index the wider unsigned types, such as that of depth images."""
    twins = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return tensor.view(twins.get(tensor.dtype, tensor.dtype))


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Any]
    metrics: Tensor


class Optimiser:
    """Applies a `Step` to a learner's arrays, batch after batch, without waiting for the device in between."""

    def __init__(self, engine: Any, step: Step, state: Arrays, graphs: bool) -> None:
        self._engine: TorchEngine = engine
        self._arrays = state
        self._state = {name: engine.upload(array) for name, array in state.items()}
        self._step = torch.compile(step, fullgraph=True, dynamic=False) if engine.compile else step
        self._use_graphs = graphs and engine.device != "cpu"
        self.graphs: dict[tuple, _Recording] = {}

    def run(self, batches: Iterable[dict[str, Any]], seed: int | None = None) -> Tensor:
        """The sum of the metrics, still on the device. `seed` is for a step that draws random numbers."""
        device = self._engine.device
        with self._engine.active(), contextlib.nullcontext() if seed is None else seeded(seed, device):
            total = torch.zeros((), device=device)
            for batch in batches:
                total = total + (self._replay(batch) if self._use_graphs else self._apply(batch))
            return total

    def push(self) -> None:
        """Bring the device up to date with the arrays. On the CPU they are the same memory."""
        for name, tensor in self._state.items():
            tensor.copy_(torch.from_numpy(self._arrays[name]))

    def pull(self) -> None:
        self._pull(self._state)

    def pull_for_acting(self) -> None:
        """All but Adam's averages and the target networks, which only a snapshot needs."""
        self._pull(name for name in self._state if not name.endswith(("_moments", "targets")))

    def _pull(self, names: Iterable[str]) -> None:
        for name in names:
            torch.from_numpy(self._arrays[name]).copy_(self._state[name])

    def _apply(self, batch: dict[str, Any]) -> Tensor:
        changed, metrics = self._step(self._state, batch)
        for name, value in changed.items():
            self._state[name].copy_(value)
        return metrics

    def _replay(self, batch: dict[str, Any]) -> Tensor:
        # The last minibatch may be smaller.
        kind = tuple(value.shape if isinstance(value, Tensor) else value for value in batch.values())
        if kind not in self.graphs:
            self.graphs[kind] = self._capture(batch)
        recording = self.graphs[kind]
        for name, value in batch.items():
            if isinstance(value, Tensor):
                recording.inputs[name].copy_(value)
        recording.graph.replay()
        return recording.metrics

    def _capture(self, batch: dict[str, Any]) -> _Recording:
        inputs = {
            name: one.contiguous().clone() if isinstance(one, Tensor) else one for name, one in batch.items()
        }
        # Lazy set-up and compilation must happen before the capture, on a side stream. These runs get a copy of
        # the state, and their random numbers are given back, so they change nothing. The capture only records.
        scratch = {name: tensor.clone() for name, tensor in self._state.items()}
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), seeded(0, self._engine.device):
            for _ in range(3):
                self._step(scratch, inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # By default, any other thread of the user's that touched the GPU would spoil the capture.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            metrics = self._apply(inputs)
        return _Recording(graph, inputs, metrics)
