"""Joins the workers' info columns into Gymnasium's batched info: per key an array, and a mask under `_key`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.data import info_table
from corral.vector.spaces import Rows

Piece = tuple[Sequence[int], Any]
"""Positions in the batch, in rising order, and those envs' infos as columns of `corral.host.infos.packing`."""

_KEPT_FORMS = 64


class TableReader:
    """Reads the shared info table, in the forms that the workers' replies name."""

    def __init__(self, table: np.ndarray) -> None:
        self._table = table
        self._all_true = np.ones(len(table), bool)
        self._views: dict[bytes, list[tuple[str, str, np.ndarray]]] = {}
        """By form: each key, the key of its mask, and its values."""

    def batched(self, form: bytes, rows: Rows, count: int) -> dict[str, np.ndarray]:
        """The quick way, for when all these rows have one form."""
        info = {}
        is_whole = count == len(self._table)
        mask = self._all_true[:count]
        for key, mask_key, values in self._views.get(form) or self._learn(form):
            info[key] = (values if is_whole else values[rows]).copy()
            info[mask_key] = mask.copy()
        return info

    def columns(self, form: bytes, rows: slice) -> dict[str, tuple]:
        """One worker's infos for `merge`, which copies them."""
        return {key: (None, values[rows]) for key, _, values in self._views.get(form) or self._learn(form)}

    def _learn(self, form: bytes) -> list[tuple[str, str, np.ndarray]]:
        if len(self._views) == _KEPT_FORMS:
            self._views.clear()
        views = info_table.views(self._table, form)
        self._views[form] = [(key, f"_{key}", values) for key, values in views.items()]
        return self._views[form]


def merge(pieces: Sequence[Piece], size: int) -> dict[Any, Any]:
    parts_by_key: dict[Any, list[tuple[Sequence[int], Any]]] = {}
    for rows, columns in pieces:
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


def _one(batch: Any, position: int) -> Any:
    """One env's value. Columns come here only where other envs have something that is no dict."""
    if not isinstance(batch, dict):
        return batch[position]
    return {
        key: _one(values, position if positions is None else positions.index(position))
        for key, (positions, values) in batch.items()
        if positions is None or position in positions
    }
