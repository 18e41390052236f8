"""The instructions for those of torch's operations that are more than one expression.

Each function takes the listing, the operation's result and its arguments by their names. It returns False to leave
the operation to torch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from corral.policy.torch.compiling.expressions import C_TYPES
from corral.policy.torch.compiling.listing import Listing

_LONGEST_SUM = 1 << 18
"""Torch adds in a tree, which loses less of a longer one."""
_CHANNELS_AT_ONCE = 16
"""The widest vector."""
_IMAGES_IN_A_SUM = 8
_LARGEST_KERNEL = 5
_WIDEST_MAP = 32
"""The kernels unroll a row. On larger maps oneDNN is as quick."""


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


def _convolution(
    listing: Listing, result: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None, **form: Any
) -> bool:
    if not _has_kernels(input, weight, result, **form):
        return False
    _convolve(listing, result, input, weight, bias, form["padding"])
    return True


def _convolution_backward(
    listing: Listing,
    result: tuple[Tensor, ...],
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    output_mask: Sequence[bool],
    **form: Any,
) -> bool:
    of_input, of_weight, of_bias = (
        one if is_wanted else None for one, is_wanted in zip(result, output_mask, strict=True)
    )
    if not _has_kernels(input, weight, grad_output, **form):
        return False
    if of_input is not None:
        if input.shape[1] % _CHANNELS_AT_ONCE or not _by_pixel(of_input).is_contiguous():
            return False
        padding = [size - 1 - pad for size, pad in zip(weight.shape[2:], form["padding"], strict=True)]
        _convolve(listing, of_input, grad_output, weight.transpose(0, 1), None, padding, is_flipped=True)
    if of_weight is not None:
        by_tap = _by_tap(of_weight)
        sums = listing.scratch(math.ceil(len(input) / _IMAGES_IN_A_SUM), *by_tap.shape)
        text = f"weight_gradients({{0}}, {{1}}, {{2}}, {len(input)}, {_IMAGES_IN_A_SUM}, threads)"
        listing.call(f"{_kernels(input, weight, form['padding'])}::{text}", [input, grad_output], [sums])
        total = listing.scratch(1, *by_tap.shape)
        listing.reduce(total, "sum", "{0}", sums)
        listing.copy(by_tap, total[0])
    if of_bias is not None:
        by_image = listing.scratch(len(input), len(of_bias), 1, 1)
        listing.reduce(by_image, "sum", "{0}", grad_output)
        listing.reduce(of_bias.view(1, -1, 1, 1), "sum", "{0}", by_image)
    return True


def _has_kernels(maps: Tensor, weight: Tensor, outputs: Tensor, padding: Sequence[int], **form: Any) -> bool:
    """Whether it is a plain convolution of small maps whose channels lie innermost."""
    is_plain = {*form["stride"], *form["dilation"], form["groups"]} == {1} and not form["transposed"]
    if not (is_plain and maps.ndim == 4 and len(padding) == 2 and maps.dtype == torch.float32):
        return False
    fits = all(pad < size <= _LARGEST_KERNEL for pad, size in zip(padding, weight.shape[2:], strict=True))
    is_by_pixel = _by_pixel(maps).is_contiguous() and _by_pixel(outputs).is_contiguous()
    return fits and is_by_pixel and maps.shape[3] <= _WIDEST_MAP and len(weight) % _CHANNELS_AT_ONCE == 0


def _convolve(
    listing: Listing,
    result: Tensor,
    maps: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    is_flipped: bool = False,
) -> None:
    taps = listing.copy(listing.scratch(*_by_tap(weight).shape), _by_tap(weight))
    starts = listing.scratch(len(weight))
    listing.assign(starts, *(("0",) if bias is None else ("{0}", bias)))
    text = f"apply<{str(is_flipped).lower()}>({{0}}, {{1}}, {{2}}, {{3}}, {len(maps)}, threads)"
    listing.call(f"{_kernels(maps, weight, padding)}::{text}", [maps, taps, starts], [result])


def _kernels(maps: Tensor, weight: Tensor, padding: Sequence[int]) -> str:
    return f"Convolution<{', '.join(map(str, (*maps.shape[2:], *weight.shape, *padding)))}>"


def _by_pixel(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def _by_tap(weight: Tensor) -> Tensor:
    """[kernel rows, inputs, kernel columns, outputs], the order in which the kernels go through them."""
    return weight.permute(2, 1, 3, 0)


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
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
