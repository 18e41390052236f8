"""Writes the numbers that a learner reads of every step's info into arrays, with NaN where one is missing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...data.shared import Arrays
from . import info_numbers
from .info_numbers import AS_GIVEN


def write_one(arrays: Arrays, row: int, info: Any) -> None:
    """Into a row of arrays [rows], or for a game [rows, seats], by their keys."""
    given = info.get(AS_GIVEN, info) if isinstance(info, Mapping) else {}
    for array in arrays.values():
        array[row] = np.nan
    is_game = array.ndim > 1
    for place, own in [((row, seat), given[seat]) for seat in given] if is_game else [((row,), given)]:
        numbers = info_numbers.of_one(own, arrays.__contains__) if isinstance(own, Mapping) else {}
        for key, number in numbers.items():
            if number.value is not None:
                arrays[key][place] = number.value


def write_batch(arrays: Mapping[str, Any], info: Mapping, ended: Any, simulator: Any) -> None:
    """The same for all rows of a batched simulator. The arrays may be tensors, and then `ended` [rows] is one too."""
    shape = tuple(next(iter(arrays.values())).shape)
    is_game = len(shape) > 1
    numbers = info_numbers.of_step(
        info.get(AS_GIVEN, info), ended[:, None] if is_game else ended, shape, arrays.__contains__
    )
    for key, array in arrays.items():
        values = numbers[key].value if key in numbers else None
        array[:] = np.nan if values is None else values
        if is_game:
            array[:] = array[:, simulator.agent_of_seat]
