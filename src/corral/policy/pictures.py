"""How a picture's axes and values are read."""

import math
from dataclasses import dataclass, replace

import numpy as np

from corral.data.spaces import AS_PREPARED, UNBOUNDED, Leaf
from corral.policy.grids import count_codes, value_range
from corral.policy.readings import Reading, sides_of

_SHRUNK_SIDE = 64
"""A larger picture is shrunk by a whole factor, so that its shorter side is under twice this."""
_WIDEST_LINEAR_RANGE = 1000
_FEWEST_ROUNDED_LEVELS = 255


@dataclass(frozen=True, kw_only=True)
class Picture:
    """How an image or a grid is shrunk and scaled for a CNN.

    Every axis but the two of the picture, such as colours and stacked frames, counts as channels.
    """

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
    codes: int = 0
    """If not 0, the values are that many whole numbers from `low`, and each gets a plane of its own."""

    @property
    def planes(self) -> int:
        """How many channels the first convolution reads."""
        return self.channels * (self.codes or 1)


def as_picture(leaf: Leaf, reading: Reading) -> Picture:
    """The `Picture` of a leaf [H, W], [C, H, W] or [H, W, C], or of a stack of those with channels."""
    channels_last = reading.channels_last
    full_height, full_width = sides_of(leaf.shape, channels_last)
    factor = 1 if reading.is_grid else max(min(full_height, full_width) // _SHRUNK_SIDE, 1)
    height = math.ceil(full_height / factor)
    width = math.ceil(full_width / factor)
    shape = (
        (*leaf.shape[:-3], height, width, leaf.shape[-1])
        if channels_last
        else (*leaf.shape[:-2], height, width)
    )

    low, high = (0.0, 1.0) if AS_PREPARED in leaf.space else value_range(leaf)
    logarithmic = not 0 < high - low <= _WIDEST_LINEAR_RANGE
    largest = max(abs(low), abs(high))
    span = high - low
    if logarithmic:
        span = math.log1p(largest) if 0 < largest < UNBOUNDED else 1.0

    # Rounding a mean to one of a few levels would lose a lone pixel again.
    needs_fractions = reading.keeps_every_pixel and factor > 1 and high - low < _FEWEST_ROUNDED_LEVELS
    picture = Picture(
        channels=math.prod(leaf.shape) // (full_height * full_width),
        height=height,
        width=width,
        channels_last=channels_last,
        shrink_factor=factor,
        keeps_every_pixel=reading.keeps_every_pixel,
        shape=shape,
        dtype="f4" if needs_fractions else leaf.dtype,
        low=0.0 if logarithmic else low,
        scale=1 / span,
        logarithmic=logarithmic,
    )
    return _with_values_of_cells(picture, leaf) if reading.is_grid else picture


def _with_values_of_cells(picture: Picture, leaf: Leaf) -> Picture:
    """The picture, with a grid's whole numbers as one plane each, or else on a logarithmic scale.

    A grid's whole numbers name or count things, so small ones must stay apart however wide the bounds are.
    """
    if np.dtype(leaf.dtype).kind == "f":
        return picture
    codes = count_codes(leaf)
    if not codes:
        return replace(picture, low=0.0, scale=1.0, logarithmic=True)
    return replace(picture, codes=codes) if codes > 2 else picture
