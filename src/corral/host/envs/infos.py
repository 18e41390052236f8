"""Packs a worker's infos for the way its reader wants them."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import struct
from typing import Any, Dict, Sequence

import numpy as np

Info = Dict[Any, Any]

FOR_TRAINING = ("training", "strict", "numbers")
"""The formats under which a host passes on no value that is not finite."""
FOR_LEARNERS = (*FOR_TRAINING, "dicts")
"""With Stable-Baselines3's. Under these, episodes end as the simulator's own trainers have them end."""
UNSCORED = "corral/unscored"
"""A number in an episode's last info that is 1 if the episode began at a random age."""

_CHARACTERS = {
    float: "d",
    np.float64: "d",
    np.float32: "f",
    int: "q",
    np.int64: "q",
    np.int32: "i",
    bool: "?",
}


def detached(info: Info) -> Info:
    """A copy that a reset cannot change, for envs that reuse their info or its arrays."""
    return {
        key: detached(value)
        if type(value) is dict
        else value.copy()
        if isinstance(value, np.ndarray)
        else value
        for key, value in info.items()
    }


def scalars(info: Info) -> dict[str, float]:
    """The named numbers of an info, which is all that training keeps of it."""
    kinds = (numbers.Real, np.bool_)
    return {str(key): _as_float(value) for key, value in info.items() if isinstance(value, kinds)}


def _as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:  # An int, such as a board as bits.
        return np.nan


class TablePacker:
    """Packs infos that all hold the same numbers, as most simulators' do on most steps, in one call.

    A table is ((keys, NumPy type characters), rows of packed bytes). Other infos become `columns`.
    """

    def __init__(self) -> None:
        self._keys: list[Any] = []
        self._types: list[type] = []
        self._row: tuple | None = None
        self._packer = struct.Struct("")

    def pack(self, infos: Sequence[Info]) -> tuple | dict[Any, tuple]:
        values = self._alike_values(infos)
        try:
            return (self._row, self._packer.pack(*values)) if self._row else columns(infos)
        except struct.error:  # An int beyond 64 bits.
            return columns(infos)

    def numbers(self, infos: Sequence[Info]) -> dict[str, np.ndarray]:
        """By key, [rows] the infos' numbers, with NaN where an info has none."""
        values = self._alike_values(infos)
        if self._row:
            with contextlib.suppress(OverflowError):
                return dict(zip(self._row[0], np.array(values, float).reshape(len(infos), -1).T))
        each = [scalars(info) for info in infos]
        keys = dict.fromkeys(itertools.chain.from_iterable(each))
        return {key: np.array([own.get(key, np.nan) for own in each]) for key in keys}

    def _alike_values(self, infos: Sequence[Info]) -> list[Any]:
        """All the infos' values, one after another. Afterwards `_row` is set if they make a table."""
        keys = [*itertools.chain.from_iterable(infos)]
        values = [*itertools.chain.from_iterable(map(dict.values, infos))]
        types = [*map(type, values)]
        if keys != self._keys or types != self._types:
            self._keys, self._types, self._row = keys, types, None
            first, characters = list(infos[0]), [_CHARACTERS.get(kind) for kind in types[: len(infos[0])]]
            alike = keys == first * len(infos) and types == types[: len(first)] * len(infos)
            if first and alike and all(characters) and all(type(key) is str for key in first):
                self._row = (tuple(first), "".join(map(str, characters)))
                self._packer = struct.Struct("=" + self._row[1] * len(infos))
        return values


def columns(infos: Sequence[Info]) -> dict[Any, tuple]:
    """Per key: (the positions that have it, or None for all; their values).

    The values are nested columns for dicts, an array for numbers and arrays, and otherwise a list.
    Batching here spreads the work over the workers, and an array is far quicker to send than its scalars.
    """
    found = {}
    for key in dict.fromkeys(itertools.chain.from_iterable(infos)):
        values = [info[key] for info in infos if key in info]
        positions = None if len(values) == len(infos) else [i for i, info in enumerate(infos) if key in info]
        found[key] = (positions, _batch(values))
    return found


def _batch(values: list[Any]) -> Any:
    first = values[0]
    if type(first) in (int, float, bool) or isinstance(first, np.number):
        kinds = set(map(type, values))
        if len(kinds) == 1 or all(issubclass(kind, numbers.Number) for kind in kinds):
            return np.array(values)
    elif isinstance(first, np.ndarray):
        if all(getattr(value, "shape", None) == first.shape for value in values):
            return np.array(values)
    elif all(isinstance(value, dict) for value in values):
        return columns(values)
    return values
