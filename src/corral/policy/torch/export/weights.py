"""Makes a recording of a policy hold its weights by name, and only those that it reads.

A policy's code cuts its tensors out of flat vectors, which may hold critics and targets too. Recorded as it is, it
would keep those vectors whole.
"""

import math
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from corral.policy.architecture import Architecture
from corral.policy.parameters import Parts
from corral.policy.torch.private import tree_leaves, tree_map_only
from corral.policy.trained import Trained

_VIEWS = {
    *(Tensor.split, Tensor.__getitem__, Tensor.view, Tensor.reshape, Tensor.unflatten),
    *(Tensor.squeeze, Tensor.unsqueeze, Tensor.detach),
}
_DOT = "/"
"""Stands for the dots of a tensor's name, which that of a buffer cannot have."""


class NamedWeights(nn.Module):
    """An acting policy's weights twice: as the `flat` vectors that its code takes, and as a buffer for each tensor."""

    def __init__(self, trained: Trained, architecture: Architecture, float32: bool) -> None:
        super().__init__()
        self.flat = {
            key: torch.tensor(array, dtype=torch.float32 if float32 else None, device="cpu")
            for key, array in trained.weights.items()
        }
        self.places: dict[tuple[str, int, int], str] = {}
        """Each buffer's name, by its flat vector and its first and last columns there."""
        for key, parts in _layouts(trained, architecture).items():
            for name, shape, columns in parts.tensors():
                if math.prod(shape):
                    self.places[key, columns.start, columns.stop] = buffer = name.replace(".", _DOT)
                    self.register_buffer(buffer, self.flat[key][0, columns].reshape(shape).clone())

    def keep_only(self, buffers: set[str]) -> None:
        """Delete all other buffers. Their columns then stay in the flat vectors."""
        for place, buffer in list(self.places.items()):
            if buffer not in buffers:
                del self.places[place]
                delattr(self, buffer)


def plain_name(buffer: str) -> str:
    """A name such as `actor.0.weight`, from a buffer's name in any module that holds `NamedWeights`."""
    return buffer.rpartition(".")[2].replace(_DOT, ".")


class ReadingByName(torch.overrides.TorchFunctionMode):
    """Follows the views of the flat vectors, and gives a function that computes with one the buffer in its place."""

    def __init__(self, weights: NamedWeights) -> None:
        super().__init__()
        self._weights = weights
        # By id. Holding each tensor keeps its id from being used again.
        self._views = {id(flat): (flat, key) for key, flat in weights.flat.items()}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and id(args[0]) in self._views:
            if function == Tensor.shape.__get__:  # type: ignore[attr-defined]
                return _shape(args[0])
            if function in _VIEWS and not _has_index_arrays(function, args):
                result = function(*args, **kwargs)
                if self._follows(args[0], tree_leaves(result)):
                    return result
        args, kwargs = tree_map_only(Tensor, self._named, (args, kwargs))
        return function(*args, **kwargs)

    def _follows(self, source: Tensor, views: list[Tensor]) -> bool:
        """Note these views of a source, unless they cut into one of the named tensors."""
        cuts = any(_size(view) not in (0, _size(source)) for view in views) and self._buffer_of(source)
        if cuts or not all(view.is_contiguous() and view.dtype == source.dtype for view in views):
            return False
        _, key = self._views[id(source)]
        self._views |= {id(view): (view, key) for view in views}
        return True

    def _buffer_of(self, tensor: Tensor) -> str | None:
        if id(tensor) not in self._views:
            return None
        _, key = self._views[id(tensor)]
        start = int(tensor.storage_offset())
        return self._weights.places.get((key, start, start + _size(tensor)))

    def _named(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._views and not _size(tensor):
            return torch.zeros(_shape(tensor), dtype=tensor.dtype, device="cpu")
        if not (name := self._buffer_of(tensor)):
            return tensor
        buffer = getattr(self._weights, name)
        return buffer if _shape(buffer) == _shape(tensor) else buffer.reshape(_shape(tensor))


def _layouts(trained: Trained, architecture: Architecture) -> dict[str, Parts]:
    """What lies where in each flat vector. No critic is built for it."""
    agent, trunk = architecture.agent, architecture.trunk
    layouts = {"parameters": agent.parts if agent else Parts({"actor": architecture.actor.shapes})}
    if trunk:
        layouts["trunk"] = Parts({"trunk": trunk.shapes})
    for key in sorted(trained.weights.keys() & {"mean", "scale", "limit", "held"}):
        layouts[key] = Parts({"normaliser": {key: (1, *trained.weights[key].shape)}})
    return layouts


def _has_index_arrays(function: Any, args: Any) -> bool:
    """Whether the call is an indexing that copies."""
    if function is not Tensor.__getitem__:
        return False
    indices = args[1] if isinstance(args[1], tuple) else (args[1],)
    return not all(isinstance(index, int | slice | NoneType | EllipsisType) for index in indices)


def _shape(tensor: Tensor) -> torch.Size:
    """In plain numbers. A trace gives sizes as tensors, which would keep what they were read from."""
    return torch.Size(map(int, tensor.shape))


def _size(tensor: Tensor) -> int:
    return math.prod(_shape(tensor))
