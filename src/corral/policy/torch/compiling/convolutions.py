"""The lowerings of small convolutions, to the kernels of kernels.hpp. Any other is left to torch, and so to oneDNN."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from corral.policy.torch.compiling.listing import Listing

_CHANNELS_AT_ONCE = 16
"""The widest vector."""
_IMAGES_IN_A_SUM = 8
_LARGEST_KERNEL = 5
_WIDEST_MAP = 32
"""The kernels unroll a row."""


def convolution(
    listing: Listing, result: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None, **form: Any
) -> bool:
    if not _has_kernels(input, weight, result, **form):
        return False
    _convolve(listing, result, input, weight, bias, form["padding"])
    return True


def convolution_backward(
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
