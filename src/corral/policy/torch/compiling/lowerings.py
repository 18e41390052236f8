"""The instructions for those of torch's operations that are more than one expression.

Each function takes the listing, the operation's result and its arguments by their names. It returns False to leave
the operation to torch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from corral.policy.torch.compiling.convolutions import convolution, convolution_backward
from corral.policy.torch.compiling.expressions import C_TYPES
from corral.policy.torch.compiling.listing import Listing

_LONGEST_SUM = 1 << 18
"""Torch adds in a tree, which loses less of a longer one."""


def _reduce(listing: Listing, result: Tensor, fold: str, term: str, source: Tensor, dim: Any) -> bool:
    axes = {axis % max(source.ndim, 1) for axis in dim or range(source.ndim)}
    if not (result.is_floating_point() and 0 < source.numel() <= _LONGEST_SUM * result.numel()):
        return False
    target = result.view([1 if axis in axes else size for axis, size in enumerate(source.shape)])
    listing.reduce(target, fold, term.replace("x", f"{C_TYPES[result.dtype]}({{0}})"), source)
    return True


def _folded(fold: str, listing: Listing, result: Tensor, self: Tensor, dim: Any = None, **_: Any) -> bool:
    return _reduce(listing, result, fold, "x", self, dim)


def _mean(listing: Listing, result: Tensor, self: Tensor, dim: Any = None, **_: Any) -> bool:
    if is_lowered := _reduce(listing, result, "sum", "x", self, dim):
        listing.assign(result, f"{{0}} / {self.numel() // result.numel()}", result)
    return is_lowered


def _norm(listing: Listing, result: Tensor, self: Tensor, ord: float, dim: Any, **_: Any) -> bool:
    if is_lowered := ord == 2 and _reduce(listing, result, "sum", "x * x", self, dim):
        listing.assign(result, "std::sqrt({0})", result)
    return is_lowered


def _softmax(is_log: bool, listing: Listing, result: Tensor, self: Tensor, dim: int, **_: Any) -> bool:
    if not _has_short_axis(result, dim):
        return False
    largest, total = (listing.scratch(*result.narrow(dim, 0, 1).shape) for _ in range(2))
    listing.reduce(largest, "maximum", "{0}", self)
    listing.assign(result, "exponential({0} - {1})", self, largest)
    listing.reduce(total, "sum", "{0}", result)
    if is_log:
        listing.assign(total, "std::log({0})", total)
        listing.assign(result, "{0} - {1} - {2}", self, largest, total)
    else:
        listing.assign(result, "{0} / {1}", result, total)
    return True


def _softmax_backward(
    is_log: bool, listing: Listing, result: Tensor, grad_output: Tensor, output: Tensor, dim: int, **_: Any
) -> bool:
    if not _has_short_axis(result, dim):
        return False
    total = listing.scratch(*result.narrow(dim, 0, 1).shape)
    listing.assign(result, "exponential({0})" if is_log else "{0} * {1}", output, grad_output)
    listing.reduce(total, "sum", "{0}", grad_output if is_log else result)
    expression = "{0} - {1} * {3}" if is_log else "{2} * ({0} - {3})"
    listing.assign(result, expression, grad_output, result, output, total)
    return True


def _has_short_axis(result: Tensor, dim: int) -> bool:
    return result.dtype == torch.float32 and result.ndim > 0 and result.shape[dim] <= _LONGEST_SUM


def _cat(listing: Listing, result: Tensor, tensors: Sequence[Tensor], dim: int) -> bool:
    parts = [part for part in tensors if part.numel()]
    for place, part in zip(result.split([part.shape[dim] for part in parts], dim), parts, strict=True):
        listing.copy(place, part)
    return True


def _stack(listing: Listing, result: Tensor, tensors: Sequence[Tensor], dim: int) -> bool:
    for place, part in zip(result.unbind(dim), tensors, strict=True):
        listing.copy(place, part)
    return True


def _slice_backward(
    listing: Listing, result: Tensor, grad_output: Tensor, dim: int, start: int, end: int, step: int, **_: Any
) -> bool:
    place = torch.ops.aten.slice(result, dim, start, end, step)
    if place.shape != result.shape:
        listing.assign(result, "0")
    listing.copy(place, grad_output)
    return True


def _select_backward(
    listing: Listing, result: Tensor, grad_output: Tensor, dim: int, index: int, **_: Any
) -> bool:
    listing.assign(result, "0")
    listing.copy(result.select(dim, index), grad_output)
    return True


def _index(listing: Listing, result: Tensor, self: Tensor, indices: Sequence[Tensor | None]) -> bool:
    """As in `table[rows, columns]`, with tensors for the first axes."""
    given = [index for index in indices if index is not None]
    if len(given) < len(indices):
        return False
    rest = self.ndim - len(given)
    wrapped = [
        f"({{{place}}} < 0 ? {{{place}}} + {size} : {{{place}}})" for place, size in enumerate(self.shape, 1)
    ]
    places = zip(wrapped[: len(given)], self.shape, self.stride(), strict=False)
    offset = " + ".join(f"checked({index}, {size}) * {stride}" for index, size, stride in places)
    spread = [index.view(*index.shape, *[1] * rest) if rest else index for index in given]
    listing.assign(result, f"(&{{0}})[{offset}]", self[(0,) * len(given)], *spread, fuses=False)
    return True


def _gather(listing: Listing, result: Tensor, self: Tensor, dim: int, index: Tensor, **_: Any) -> bool:
    if not self.ndim or self.ndim != index.ndim:
        return False
    strides = [0 if axis == dim % self.ndim else stride for axis, stride in enumerate(self.stride())]
    offset = f"checked({{1}}, {self.shape[dim]}) * {self.stride(dim)}"
    listing.assign(result, f"(&{{0}})[{offset}]", self.as_strided(index.shape, strides), index, fuses=False)
    return True


def _scatter_add(
    listing: Listing, result: Tensor, self: Tensor, dim: int, index: Tensor, src: Tensor
) -> bool:
    """With one value for each row, as in the gradient of a chosen action's value."""
    if not (
        self.is_floating_point() and self.ndim and index.shape == src.shape == self.narrow(dim, 0, 1).shape
    ):
        return False
    size = self.shape[dim]
    places = torch.arange(size, device="cpu").view(-1, *[1] * (self.ndim - 1 - dim % self.ndim))
    expression = f"{{0}} + (checked({{1}}, {size}) == {{2}} ? {{3}} : 0)"
    listing.assign(result, expression, self, index, places, src, fuses=False)
    return True


def _product(listing: Listing, result: Tensor, beta: float = 1, alpha: float = 1, **operands: Tensor) -> bool:
    """`mm` and `bmm`, or `addmm` and `baddbmm`, which add the product to their first operand."""
    *start, left, right = operands.values()
    if (beta, alpha, result.dtype) != (1, 1, torch.float32) or not (result.is_contiguous() and left.numel()):
        return False
    if start:
        listing.copy(result, start[0])
    left, right = (one if one.ndim == 3 else one[None] for one in (left, right))
    sizes = ", ".join(map(str, (*left.shape, right.shape[2])))
    strides = [", ".join(map(str, one.stride())) for one in (left, right)]
    matrices = f"Matrices({{0}}, {strides[0]}), Matrices({{1}}, {strides[1]})"
    listing.call(
        f"product({matrices}, {{2}}, {int(bool(start))}, {sizes}, threads)", [left, right, result], [result]
    )
    return True


LOWERINGS: dict[str, Callable[..., bool]] = {
    "sum": functools.partial(_folded, "sum"),
    "amax": functools.partial(_folded, "maximum"),
    "amin": functools.partial(_folded, "minimum"),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "_softmax": functools.partial(_softmax, False),
    "_log_softmax": functools.partial(_softmax, True),
    "_softmax_backward_data": functools.partial(_softmax_backward, False),
    "_log_softmax_backward_data": functools.partial(_softmax_backward, True),
    "cat": _cat,
    "stack": _stack,
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "index": _index,
    "gather": _gather,
    "scatter_add": _scatter_add,
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), _product),
    "convolution": convolution,
    "convolution_backward": convolution_backward,
}
