"""Joins the workers' info columns into Gymnasium's batched info: per key an array, and a mask under `_key`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

Piece = tuple[Sequence[int], Any]
"""Positions in the batch, in rising order, and those envs' infos as a table or columns of `corral.host.envs.infos`."""


def join_tables(packed: Sequence[Any], size: int) -> dict[Any, Any] | None:
    """The quick way, for when every worker sent a table with the same row. Else None."""
    for one in packed:
        if type(one) is not tuple or one[0] != packed[0][0]:
            return None
    table, everyone = _table(packed[0][0], b"".join([rows for _, rows in packed])), _all_true(size)
    info = {}
    for key in packed[0][0][0]:
        info[key], info["_" + key] = table[key].copy(), everyone.copy()
    return info


def merge(pieces: Sequence[Piece], size: int) -> dict[Any, Any]:
    parts_by_key: dict[Any, list[tuple[Sequence[int], Any]]] = {}
    for rows, columns in pieces:
        if isinstance(columns, tuple):
            columns = {key: (None, _table(*columns)[key]) for key in columns[0][0]}
        for key, (positions, values) in columns.items():
            own = rows if positions is None else [rows[position] for position in positions]
            parts_by_key.setdefault(key, []).append((own, values))
    info: dict[Any, Any] = {}
    for key, parts in parts_by_key.items():
        add(info, key, parts, size)
    return info


def add(info: dict[Any, Any], key: Any, parts: Sequence[tuple[Sequence[int], Any]], size: int) -> None:
    """Add one key from (positions, values) parts."""
    batches = [values for _, values in parts]
    forms = {batch.shape[1:] if type(batch) is np.ndarray else type(batch) for batch in batches}
    form = forms.pop() if len(forms) == 1 else list
    if isinstance(form, tuple) and sum(map(len, batches)) == size:  # Every env has it: the usual case.
        info[key], info[f"_{key}"] = np.concatenate(batches), np.ones(size, bool)
        return
    rows = [row for own, _ in parts for row in own]
    if form is dict:
        info[key] = merge(parts, size)
    elif form is list:
        info[key] = np.full(size, None)
        for own, batch in parts:
            for position, row in enumerate(own):
                info[key][row] = _one(batch, position)
    else:
        values = np.concatenate(batches)
        info[key] = np.zeros((size, *form), values.dtype)  # type: ignore[misc]
        info[key][rows] = values
    info[f"_{key}"] = np.zeros(size, bool)
    info[f"_{key}"][rows] = True


def _table(row: tuple[tuple[str, ...], str], data: bytes) -> np.ndarray:
    return np.frombuffer(data, _row_dtype(row))


@functools.lru_cache(64)
def _row_dtype(row: tuple[tuple[str, ...], str]) -> np.dtype:
    return np.dtype({"names": row[0], "formats": [np.int64 if kind == "q" else kind for kind in row[1]]})


@functools.lru_cache(64)
def _all_true(size: int) -> np.ndarray:
    return np.ones(size, bool)


def _one(batch: Any, position: int) -> Any:
    """One env's value. Columns come here only where other envs have something that is no dict."""
    if not isinstance(batch, dict):
        return batch[position]
    return {
        key: _one(values, position if positions is None else positions.index(position))
        for key, (positions, values) in batch.items()
        if positions is None or position in positions
    }
