"""Replays a function of tensors as a CUDA graph, which launches all its kernels at once."""

import collections
import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corral.errors import warn
from corral.policy.torch.private import tree_flatten, tree_unflatten

_WARM_UP_CALLS = 2
"""Lazy set-up and compilation must be over before a capture."""
_WAIT_WARNING = "called a synchronizing"


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    result: Any


class Graphed:
    """A function that is recorded as a CUDA graph after its first calls, and replayed from then on.

    Takes and returns trees of tensors. A result is valid only until the next call.

    A function that waits for the device cannot be recorded, and is called as it is. It may change tensors that it
    holds, in place. Each shape of the arguments gets a graph of its own, and so does each value that is no tensor.
    """

    def __init__(self, function: Callable[..., Any], device: str) -> None:
        self._function = function
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._calls: collections.Counter[tuple] = collections.Counter()
        self._waits = False
        self.recordings: dict[tuple, _Recording] = {}

    def __call__(self, *arguments: Any) -> Any:
        if self._waits:
            return self._function(*arguments)
        given, structure = tree_flatten(arguments)
        kind = tuple((one.shape, one.dtype) if isinstance(one, Tensor) else one for one in given)
        self._calls[kind] += 1
        with torch.cuda.device(self._device):
            if self._calls[kind] < _WARM_UP_CALLS:
                return self._warm_up(arguments)
            if self._calls[kind] == _WARM_UP_CALLS:
                with self._noticing_waits():
                    return self._warm_up(arguments)
            if kind not in self.recordings:
                self.recordings[kind] = self._capture(given, structure)
            recording = self.recordings[kind]
            for fixed, new in zip(recording.inputs, given, strict=True):
                if isinstance(new, Tensor):
                    fixed.copy_(new)
            recording.graph.replay()
        return recording.result

    def _warm_up(self, arguments: tuple) -> Any:
        """An ordinary call, but on the stream of the capture, for which libraries set up workspaces."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._function(*arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    @contextlib.contextmanager
    def _noticing_waits(self) -> Iterator[None]:
        """Give up on graphs, with a warning, if the code within waits for the GPU.

        Torch tells of a wait with a warning. Any other warning goes its usual way.
        """
        waits: list[str] = []
        show = warnings.showwarning

        def note_or_show(
            message: Any,
            category: type[Warning],
            filename: str,
            lineno: int,
            file: Any = None,
            line: Any = None,
        ) -> None:
            if _WAIT_WARNING in str(message):
                waits.append(f"{filename}:{lineno}")
            else:
                show(message, category, filename, lineno, file, line)

        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.showwarning = note_or_show
            warnings.filterwarnings("always", f".*{_WAIT_WARNING}")
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if waits:
            self._waits = True
            warn(
                f"{waits[0]} waits for the GPU, so that step runs without a CUDA graph, "
                "which is slower. Making a tensor from Python numbers waits, and so does a Normal's `sample`: "
                "use `rsample`."
            )

    def _capture(self, given: list[Any], structure: Any) -> _Recording:
        inputs = [one.contiguous().clone() if isinstance(one, Tensor) else one for one in given]
        graph = torch.cuda.CUDAGraph()
        # By default, any other thread that touched the GPU, such as a simulator's, would spoil the capture.
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        with _without_garbage_collection(), capturing:
            result = self._function(*tree_unflatten(inputs, structure))
        return _Recording(graph, inputs, result)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """An earlier run's graphs may be garbage in a reference cycle, and freeing one spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def graphed(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """The function as a `Graphed`, or on the CPU as it is."""
    return function if device == "cpu" else Graphed(function, device)
