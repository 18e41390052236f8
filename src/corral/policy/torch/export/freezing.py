"""Finds where a trace would freeze something that depends on the observation.

A trace records operations on tensors. A value that leaves its tensor, for an `if`, a length or NumPy, is recorded as
the constant that it happened to be.
"""

import dis
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corral.policy.torch.private import version

_GIVE_VALUES = {
    *(Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__contains__),
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__),
    *(Tensor.equal, torch.equal, Tensor.allclose, torch.allclose, Tensor.is_nonzero, torch.is_nonzero),
}
_GIVE_SIZES = {Tensor.shape.__get__, Tensor.size, Tensor.__len__, Tensor.numel, torch.numel}  # type: ignore[attr-defined]
"""In a trace, as tensors."""
_SELECT = {
    *(Tensor.nonzero, torch.nonzero, Tensor.argwhere, torch.argwhere),
    *(Tensor.masked_select, torch.masked_select, Tensor.unique, torch.unique),
}
"""The size of their result depends on the values."""
_TORCH = Path(torch.__file__).parent


class Escape(NamedTuple):
    """A place at which a value that depends on the inputs becomes a plain Python value."""

    code: CodeType
    instruction: int
    line: str
    """The nearest file and line outside torch, with its source."""


class TraceWatch(torch.overrides.TorchFunctionMode):
    """Follows the `inputs` through torch's functions, and notes each `Escape`.

    The first answer at the `contradicted` one, if that is true or false, is turned into its opposite.
    """

    def __init__(self, inputs: Sequence[Tensor], contradicted: Escape | None = None) -> None:
        super().__init__()
        self.escapes: list[Escape] = []
        self._contradicted = contradicted
        # By id. Holding each object keeps its id from being used again.
        self._derived: dict[int, Any] = {id(tensor): tensor for tensor in inputs}
        self._selections: dict[int, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(_tensors_in((args, kwargs)))
        if not any(map(self._is_derived, given)):
            return function(*args, **(kwargs or {}))
        versions = [version(tensor) for tensor in given]
        result = function(*args, **(kwargs or {}))
        is_selection = id(given[0]) in self._selections
        if function in _GIVE_VALUES or (function is Tensor.__iter__ and is_selection):
            return self._escaped(result)
        if function in _GIVE_SIZES and not is_selection:
            return result
        if function is Tensor.__iter__:
            rows = list(result)
            self._derived |= {id(row): row for row in rows}
            return iter(rows)

        made = {id(tensor): tensor for tensor in _tensors_in(result)}
        self._derived |= made
        if self._selects(function, args):
            self._selections |= made
        for tensor, before in zip(given, versions, strict=True):
            if version(tensor) != before:  # Written to, and so are all views of its memory.
                memory = tensor.untyped_storage()
                self._derived[id(memory)] = memory
        return result

    def _is_derived(self, tensor: Tensor) -> bool:
        has_memory = tensor.layout == torch.strided
        return id(tensor) in self._derived or (has_memory and id(tensor.untyped_storage()) in self._derived)

    def _selects(self, function: Any, args: Any) -> bool:
        if function is Tensor.__getitem__:
            return any(
                index.dtype == torch.bool and self._is_derived(index) for index in _tensors_in(args[1])
            )
        return function in _SELECT or (function is torch.where and len(args) == 1)

    def _escaped(self, value: Any) -> Any:
        callers = traceback.walk_stack(sys._getframe(1))
        frames = [frame for frame, _ in callers if frame.f_code.co_name != "__torch_function__"]
        outside = next(one for one in frames if not Path(one.f_code.co_filename).is_relative_to(_TORCH))
        place = traceback.extract_stack(outside, limit=1)[0]
        escape = Escape(frames[0].f_code, frames[0].f_lasti, f"{place.filename}:{place.lineno}: {place.line}")
        if escape in self.escapes:
            return value
        self.escapes.append(escape)
        return not value if escape == self._contradicted and isinstance(value, bool) else value


def first_frozen(
    escapes: Sequence[Escape], run: Callable[[], Any], inputs: Sequence[Tensor]
) -> Escape | None:
    """The first escape that is more than a check of the inputs. `run` calls the watched function on them."""
    return next((escape for escape in escapes if not _only_raises(escape, run, inputs)), None)


def _only_raises(escape: Escape, run: Callable[[], Any], inputs: Sequence[Tensor]) -> bool:
    """Whether the other answer leads to a `raise` or a failed `assert` in the same function."""
    try:
        with torch.no_grad(), TraceWatch(inputs, contradicted=escape):
            run()
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        return frame.f_code is escape.code and operation == "RAISE_VARARGS"
    return False


def _tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, dict):
        yield from _tensors_in(list(tree.values()))
    elif isinstance(tree, slice):
        yield from _tensors_in([tree.start, tree.stop, tree.step])
    elif isinstance(tree, tuple | list):
        for part in tree:
            yield from _tensors_in(part)
