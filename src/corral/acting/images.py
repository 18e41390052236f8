"""Which observations are images, and how their axes and values are read."""

import math
from dataclasses import dataclass

import numpy as np

from corral.host.spaces import Leaf

SMALLEST_SIDE = 16
_THINNED_SIDE = 64
"""Of a larger image only every nth row and column is read, so that its shorter side is under twice this."""
_WIDEST_LINEAR_RANGE = 1000
_UNBOUNDED = 1e9


@dataclass(frozen=True)
class Image:
    """Every axis but the two of the picture, such as colours and stacked frames, counts as channels."""

    channels: int
    height: int
    width: int
    channels_last: bool
    window: tuple
    """The index that takes `height` by `width` pixels from a batch of observations."""
    low: float
    scale: float
    logarithmic: bool
    """Depths span orders of magnitude, so their signed logarithm is scaled, and not they themselves."""


def as_image(leaf: Leaf) -> Image | None:
    """A Box [H, W], [C, H, W] or [H, W, C], or a stack of those with channels, with no side below 16."""
    shape = leaf.shape
    if leaf.space["kind"] != "Box" or not 2 <= len(shape) <= 4:
        return None
    channels_last = len(shape) > 2 and shape[-1] < shape[-3]
    height, width = shape[-3:-1] if channels_last else shape[-2:]
    if min(height, width) < SMALLEST_SIDE:
        return None
    low, high = float(np.min(leaf.space["low"])), float(np.max(leaf.space["high"]))
    logarithmic = not 0 < high - low <= _WIDEST_LINEAR_RANGE
    largest = max(abs(low), abs(high))
    span = (math.log1p(largest) if 0 < largest < _UNBOUNDED else 1.0) if logarithmic else high - low
    channels, stride = math.prod(shape) // (height * width), max(min(height, width) // _THINNED_SIDE, 1)
    window = (..., *[slice(None, None, stride)] * 2, *[slice(None)] * channels_last)
    sides, offset = (-(-height // stride), -(-width // stride)), 0.0 if logarithmic else low
    return Image(channels, *sides, channels_last, window, offset, 1 / span, logarithmic)
