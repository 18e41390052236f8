"""Recognises a grid, such as a board: a few cells, each of which matters, with planes that say what is in them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from corral.data.spaces import Leaf

_SMALLEST_SIDE = 5
"""Below this a convolution sees most of the board at once, and an MLP does as well in far less time."""
_SMALL_SIDE = 15
"""Up to this, a grid is too small to be a camera's image, whatever its values."""
_LARGEST_SIDE = 32
_FEW_PLANES = 4
_MOST_CODES = 16


class Layout(NamedTuple):
    """Where a grid's planes lie, going by its shape."""

    planes_last: bool
    is_clear: bool
    is_tied: bool = False
    """Whether the shape reads the same from both ends, so that it gives no hint at all."""


def layout_of(shape: Sequence[int]) -> Layout:
    if len(shape) < 3:
        return Layout(planes_last=False, is_clear=True)
    first, middle, last = shape[-3:]
    if first == last:
        return Layout(planes_last=False, is_clear=False, is_tied=True)
    is_square = middle in (first, last)
    planes_last = first == middle if is_square else last < first
    planes, side = (last, first) if planes_last else (first, last)
    return Layout(planes_last, is_clear=planes <= _FEW_PLANES and planes < min(side, middle))


def value_range(leaf: Leaf) -> tuple[float, float]:
    """The lowest and the highest value that any of the leaf's cells can hold."""
    space = leaf.space
    if space["kind"] == "MultiDiscrete":
        return float(np.min(space["start"])), float(np.max(space["start"] + space["nvec"] - 1))
    return float(np.min(space.get("low", 0))), float(np.max(space.get("high", 1)))


def count_codes(leaf: Leaf) -> int:
    """How many values a cell can hold, if those are few whole numbers, which name things. Otherwise 0."""
    low, high = value_range(leaf)
    are_few = np.dtype(leaf.dtype).kind != "f" and high - low < _MOST_CODES
    return int(high - low) + 1 if are_few else 0


def may_be_grid(leaf: Leaf) -> bool:
    return leaf.space["kind"] in ("Box", "MultiBinary", "MultiDiscrete") and 2 <= len(leaf.shape) <= 4


def is_clearly_grid(leaf: Leaf) -> bool:
    """Whether the shape and values are those of planes of cells, and not of a table or a camera's image."""
    if not may_be_grid(leaf) or len(leaf.shape) == 2:
        return False
    sides = leaf.shape[-3:-1] if layout_of(leaf.shape).planes_last else leaf.shape[-2:]
    if min(sides) < _SMALLEST_SIDE or max(sides) > _LARGEST_SIDE:
        return False
    if count_codes(leaf):
        return True
    low, high = value_range(leaf)
    is_whole = np.dtype(leaf.dtype).kind != "f"
    return min(sides) <= _SMALL_SIDE and low == 0 and (math.isfinite(high) if is_whole else high == 1)
