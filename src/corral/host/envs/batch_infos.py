"""A batched simulator's info, copied and cut up for its readers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Dict, Tuple

import numpy as np

from ..data.tensors import to_numpy
from .infos import Info

Table = Dict[Any, Tuple[np.ndarray, Any]]
"""Per key: which rows have it [rows], and an array [rows, ...] or a nested table."""

FINAL_KEYS = ("final_obs", "final_observation", "final_info")


def table(info: Mapping, rows: int) -> Table:
    """`_key` is Gymnasium's mask for `key`. What has no row axis is about the whole simulator: every row gets it."""
    found: Table = {}
    for key, value in info.items():
        if not is_entry(key, info):
            continue
        present = to_numpy(info[f"_{key}"]).astype(bool) if f"_{key}" in info else np.ones(rows, bool)
        found[key] = (present, table(value, rows) if isinstance(value, Mapping) else _column(value, rows))
    return found


def is_entry(key: Any, info: Mapping) -> bool:
    """Whether it is neither the mask of another key, nor about the episode before."""
    is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in info
    return not is_mask and key not in FINAL_KEYS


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
        array = to_numpy(value)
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
    """These rows, in the form of `infos.columns`."""
    packed = {}
    for key, (present, values) in found.items():
        positions = np.flatnonzero(present[rows])
        if len(positions):
            own = columns(values, rows[positions]) if isinstance(values, dict) else values[rows[positions]]
            packed[key] = (None if len(positions) == len(rows) else positions.tolist(), own)
    return packed


def numbers(found: Table, rows: np.ndarray) -> dict[str, np.ndarray]:
    """By key, these rows' numbers, with NaN where a row has none."""
    return {
        str(key): np.where(present[rows], values[rows], np.nan)
        for key, (present, values) in found.items()
        if not isinstance(values, dict) and values.ndim == 1 and values.dtype.kind in "biuf"
    }


def dicts(found: Table, rows: np.ndarray) -> list[Info]:
    """One info for each of these rows."""
    infos: list[Info] = [{} for _ in range(len(rows))]
    for key, (present, values) in found.items():
        own = dicts(values, rows) if isinstance(values, dict) else values[rows]
        for position in np.flatnonzero(present[rows]).tolist():
            infos[position][key] = own[position]
    return infos
