"""A batched simulator's info, copied and cut up for its readers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Dict, Tuple

import numpy as np

from ...data.tensors import to_numpy
from ..infos import info_numbers
from ..infos.packing import Info

Table = Dict[Any, Tuple[np.ndarray, Any]]
"""Per key: which rows have it [rows], and an array [rows, ...] or a nested table."""


def table(info: Mapping, rows: int) -> Table:
    """`_key` is Gymnasium's mask for `key`. What has no row axis is about the whole simulator: every row gets it."""
    found: Table = {}
    info = info_numbers.with_tables_spread(info, to_numpy)
    masks = info_numbers.mask_keys(info)
    for key, value in info.items():
        if key in masks or key in info_numbers.FINAL_KEYS:
            continue
        present = np.ones(rows, bool)
        if f"_{key}" in masks:  # A game's may have an axis for the agents.
            present &= np.atleast_1d(mask := to_numpy(info[f"_{key}"])).any(axis=tuple(range(1, mask.ndim)))
        found[key] = (present, table(value, rows) if isinstance(value, Mapping) else _column(value, rows))
    return found


def from_dicts(infos: Any) -> Table:
    """The table of one info per row, or None for a row that has none."""
    own = [info or {} for info in infos]
    keys = dict.fromkeys(key for info in own for key in info)
    return {
        key: (np.array([key in info for info in own]), _column([info.get(key) for info in own], len(own)))
        for key in keys
    }


def _column(value: Any, rows: int) -> np.ndarray:
    if hasattr(value, "shape") or isinstance(value, (int, float)):
        array = to_numpy(info_numbers.without_bfloat16(value))
        return array.copy() if array.shape[:1] == (rows,) else np.repeat(array[None], rows, axis=0)
    column = np.empty(rows, object)
    for row in range(rows):
        column[row] = value[row] if isinstance(value, (list, tuple)) and len(value) == rows else value
    return column


def overlaid(under: Table, over: Table, mask: np.ndarray) -> Table:
    """The rows in `mask` from one table, and the others from another."""
    joined = {key: (present & ~mask, values) for key, (present, values) in under.items()}
    for key, (present, values) in over.items():
        kept, old = joined.get(key, (False, values))
        if isinstance(values, dict):
            values = overlaid(old, values, mask)
        elif np.shape(old) == values.shape:
            values = np.where(mask.reshape(-1, *[1] * (values.ndim - 1)), values, old)
        joined[key] = (present & mask | kept, values)
    return joined


def columns(found: Table, rows: np.ndarray) -> dict[Any, tuple]:
    """These rows, in the form of `packing.columns`."""
    packed = {}
    for key, (present, values) in found.items():
        positions = np.flatnonzero(present[rows])
        if len(positions):
            own = columns(values, rows[positions]) if isinstance(values, dict) else values[rows[positions]]
            packed[key] = (None if len(positions) == len(rows) else positions.tolist(), own)
    return packed


def numbers(found: Table, rows: np.ndarray) -> dict[str, np.ndarray]:
    """By key, these rows' numbers, with NaN where a row has none."""
    read = {
        info_numbers.name_of(key): info_numbers.column(values, [present], present.shape).value
        for key, (present, values) in found.items()
    }
    return {name: values[rows] for name, values in read.items() if values is not None}


def last_numbers(found: Table, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The numbers in these rows' last infos, under the names by which they travel. NaN where one lacks it."""
    read = {
        info_numbers.name_of(key): info_numbers.column(values[rows], [present[rows]], rows.shape)
        for key, (present, values) in found.items()
        if not isinstance(values, dict) and key not in info_numbers.FINAL_KEYS
    }
    return {name: values.astype(float) for name, values in info_numbers.marked(read).items()}


def dicts(found: Table, rows: np.ndarray) -> list[Info]:
    """One info for each of these rows."""
    infos: list[Info] = [{} for _ in range(len(rows))]
    for key, (present, values) in found.items():
        own = dicts(values, rows) if isinstance(values, dict) else values[rows]
        for position in np.flatnonzero(present[rows]).tolist():
            infos[position][key] = own[position]
    return infos
