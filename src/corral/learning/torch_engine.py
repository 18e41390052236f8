"""The reference engine: pure update steps on any device, replayed as CUDA graphs on a GPU."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from corral.devices.machine import available_memory
from corral.errors import PlacementError
from corral.host.data.shared import Arrays
from corral.learning.optimisers import Tensors
from corral.policy.parameters import Binder, BoundNetwork, Mlp
from corral.policy.torch import networks

Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensor]]
"""Pure: from the state and one batch, the next state and metrics [P, M]. Hyperparameters are in the batch."""


class TorchEngine:
    name = "torch"

    def __init__(self, device: str, threads: int, compile: bool, acting: Binder) -> None:
        if device == "auto":
            device = "cuda:0" if torch.cuda.is_available() else "cpu"
        if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
            reason = (
                f"sees {torch.cuda.device_count()} GPUs" if torch.version.cuda else "is a build without CUDA"
            )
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
        self.device, self.threads, self.compile, self.acting = device, threads, compile, acting

    def bind(self, mlp: Mlp, parameters: np.ndarray, members: np.ndarray) -> BoundNetwork:
        return networks.bind(mlp, parameters, members, self.device)

    def upload(self, array: np.ndarray) -> Tensor:
        """On the CPU the tensor shares the array's memory."""
        return torch.as_tensor(array, device=self.device)

    def download(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        if self.device == "cpu":  # NumPy's zeros take no memory until they are written.
            return torch.from_numpy(np.zeros(shape, dtype))
        return torch.zeros(shape, dtype=torch.from_numpy(np.zeros(0, dtype)).dtype, device=self.device)

    def take(self, table: Tensor, rows: Tensor) -> Tensor:
        return _signed(table)[rows].view(table.dtype)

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


def _signed(tensor: Tensor) -> Tensor:
    """torch cannot index the wider unsigned types, such as that of depth images."""
    twins = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return tensor.view(twins.get(tensor.dtype, tensor.dtype))


class Optimiser:
    """Applies a `Step` to a learner's arrays, batch after batch, without waiting for the device in between."""

    def __init__(self, engine: TorchEngine, step: Step, state: Arrays, graphs: bool = True) -> None:
        self._engine, self._arrays = engine, state
        self._state = {name: engine.upload(array) for name, array in state.items()}
        self._step = torch.compile(step, fullgraph=True, dynamic=False) if engine.compile else step
        self._use_graphs = graphs and engine.device != "cpu"
        self.graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, Tensors, Tensor]] = {}

    def run(self, batches: Iterable[Tensors]) -> Tensor:
        """The sum of the metrics, still on the device."""
        with self._engine.active():
            total = torch.zeros((), device=self._engine.device)
            for batch in batches:
                total = total + (self._replay(batch) if self._use_graphs else self._apply(batch))
            return total

    def push(self) -> None:
        """Bring the device up to date with the arrays. On the CPU they are the same memory."""
        for name, tensor in self._state.items():
            tensor.copy_(torch.from_numpy(self._arrays[name]))

    def pull(self, names: Iterable[str]) -> None:
        for name in names:
            torch.from_numpy(self._arrays[name]).copy_(self._state[name])

    def _apply(self, batch: Tensors) -> Tensor:
        changed, metrics = self._step(self._state, batch)
        for name, value in changed.items():
            self._state[name].copy_(value)
        return metrics

    def _replay(self, batch: Tensors) -> Tensor:
        shapes = tuple(value.shape for value in batch.values())  # The last minibatch may be smaller.
        if shapes not in self.graphs:
            self.graphs[shapes] = self._capture(batch)
        graph, inputs, metrics = self.graphs[shapes]
        for name, value in batch.items():
            inputs[name].copy_(value)
        graph.replay()
        return metrics

    def _capture(self, batch: Tensors) -> tuple[torch.cuda.CUDAGraph, Tensors, Tensor]:
        inputs = {name: value.contiguous().clone() for name, value in batch.items()}
        # Lazy set-up and compilation must happen before the capture, on a side stream. The step is pure, so
        # these runs change nothing, and the capture itself only records.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self._step(self._state, inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # By default, any other thread of the user's that touched the GPU would spoil the capture.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            metrics = self._apply(inputs)
        return graph, inputs, metrics
