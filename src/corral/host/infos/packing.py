"""Packs a worker's infos for the way its reader wants them."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import struct
from typing import Any, Dict, Sequence

import numpy as np

from ...data import info_table
from ...data.tensors import copied, is_tensor
from . import info_numbers

Info = Dict[Any, Any]

FOR_TRAINING = ("training", "strict", "numbers")
"""The formats under which a host passes on no value that is not finite."""
FOR_LEARNERS = (*FOR_TRAINING, "dicts")
"""With Stable-Baselines3's. Under these, episodes end as the simulator's own trainers have them end."""
UNSCORED = "corral/unscored"
"""A number in an episode's last info that is 1 if the episode began at a random age."""
FAILED = "corral/failed"
"""Is 1 in place of the last info of an episode that a NaN, an infinity or its env's crash has cut short."""
SUSPECT = "corral/suspect"
"""Is 1 for each episode of a worker that crashed in a step or a reset, and cannot tell in which env."""


def detached(info: Info) -> Info:
    """A copy that a reset cannot change, for envs that reuse their info or its arrays."""
    copy: Info = {}
    for key, value in info.items():
        if type(value) is dict:
            copy[key] = detached(value)
        else:
            copy[key] = copied(value) if isinstance(value, np.ndarray) or is_tensor(value) else value
    return copy


class TablePacker:
    """Packs a worker's infos in one call, whenever they all hold the same numbers."""

    def __init__(self, table: np.ndarray | None) -> None:
        """`table` is the worker's rows of the shared info table, if its reader has one."""
        self._table: Any = None if table is None else table.data
        self._keys: list[Any] = []
        self._types: list[type] = []
        """Those of the latest infos, one info after another. What follows was worked out from them."""
        self._common_keys: list[str] = []
        self._packer: struct.Struct | None = None
        self._form = b""

    def pack(self, infos: Sequence[Info]) -> bytes | dict[Any, tuple]:
        """Write the infos into the table, and return their form. Those that make no table become `columns`."""
        values = self._values(infos)
        if self._packer is None:
            return columns(infos)
        try:
            self._packer.pack_into(self._table, 0, *values)
        except struct.error:  # An int beyond 64 bits.
            return columns(infos)
        return self._form

    def numbers(self, infos: Sequence[Info]) -> dict[str, np.ndarray]:
        """By key, [rows] the infos' numbers, with NaN where an info has none."""
        values = self._values(infos)
        if self._common_keys:
            with contextlib.suppress(OverflowError):
                return dict(zip(self._common_keys, np.array(values, float).reshape(len(infos), -1).T))
        each = [info_numbers.of_one(info) for info in infos]
        names = dict.fromkeys(name for own in each for name in own if own[name].value is not None)
        return {
            name: np.array([own[name].value if name in own else None for own in each], float)
            for name in names
        }

    def _values(self, infos: Sequence[Info]) -> list[Any]:
        """All the infos' values, one after another."""
        keys: list[Any] = []
        values: list[Any] = []
        for info in infos:
            keys += info
            values += info.values()
        types = [*map(type, values)]
        if keys != self._keys or types != self._types:
            self._adapt(keys, types, len(infos))
        return values

    def _adapt(self, keys: list[Any], types: list[type], rows: int) -> None:
        self._keys = keys
        self._types = types
        self._common_keys = []
        self._packer = None
        row_keys = list(dict.fromkeys(keys))
        row_types = types[: len(row_keys)]
        are_alike = keys == row_keys * rows and types == row_types * rows
        are_numbers = set(row_types) <= info_table.CHARACTERS.keys()
        if row_keys and are_alike and are_numbers and all(type(key) is str for key in row_keys):
            has_masks = info_numbers.mask_keys(dict(zip(row_keys, (kind() for kind in row_types))))
            self._common_keys = [] if has_masks else [*map(info_numbers.name_of, row_keys)]
            if self._table is not None:
                characters = "".join(info_table.CHARACTERS[kind] for kind in row_types)
                self._form = info_table.form_of(row_keys, characters)
                self._packer = info_table.packer_of(characters, rows)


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
