"""How a picture's axes and values are read."""

import math
from dataclasses import dataclass

import numpy as np

from corral.host.data.spaces import UNBOUNDED, Leaf
from corral.policy.readings import sides_of

_SHRUNK_SIDE = 64
"""A larger picture is shrunk by a whole factor, so that its shorter side is under twice this."""
_WIDEST_LINEAR_RANGE = 1000
_FEWEST_ROUNDED_LEVELS = 255


@dataclass(frozen=True, kw_only=True)
class Picture:
    """Every axis but the two of the picture, such as colours and stacked frames, counts as channels."""

    channels: int
    height: int
    width: int
    """Both after shrinking."""
    channels_last: bool
    shrink_factor: int
    keeps_every_pixel: bool
    """Whether shrinking averages, and the CNN's strides reach the last row and column."""
    shape: tuple[int, ...]
    dtype: str
    """Of the leaf after shrinking, which is how batches and replay hold it."""
    low: float
    scale: float
    logarithmic: bool
    """Depths span orders of magnitude, so their signed logarithm is scaled, and not they themselves."""


def as_picture(leaf: Leaf, channels_last: bool, conventions: int) -> Picture:
    """For a leaf [H, W], [C, H, W] or [H, W, C], or a stack of those with channels."""
    full_height, full_width = sides_of(leaf.shape, channels_last)
    factor = max(min(full_height, full_width) // _SHRUNK_SIDE, 1)
    height = math.ceil(full_height / factor)
    width = math.ceil(full_width / factor)
    shape = (
        (*leaf.shape[:-3], height, width, leaf.shape[-1])
        if channels_last
        else (*leaf.shape[:-2], height, width)
    )

    low = float(np.min(leaf.space.get("low", 0)))
    high = float(np.max(leaf.space.get("high", 1)))
    logarithmic = not 0 < high - low <= _WIDEST_LINEAR_RANGE
    largest = max(abs(low), abs(high))
    span = high - low
    if logarithmic:
        span = math.log1p(largest) if 0 < largest < UNBOUNDED else 1.0

    keeps_every_pixel = conventions > 1
    # Rounding a mean to one of a few levels would lose a lone pixel again.
    needs_fractions = keeps_every_pixel and factor > 1 and high - low < _FEWEST_ROUNDED_LEVELS
    return Picture(
        channels=math.prod(leaf.shape) // (full_height * full_width),
        height=height,
        width=width,
        channels_last=channels_last,
        shrink_factor=factor,
        keeps_every_pixel=keeps_every_pixel,
        shape=shape,
        dtype="f4" if needs_fractions else leaf.dtype,
        low=0.0 if logarithmic else low,
        scale=1 / span,
        logarithmic=logarithmic,
    )
