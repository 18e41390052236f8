"""Keeps the numbers of every step's info where they are, and fetches those of the episodes that ended."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from corral.data.shared import Arrays
from corral.data.tensors import is_tensor, library_of, to_numpy
from corral.host.infos import info_numbers


class _Kind(NamedTuple):
    """Numbers of one kind can be stacked."""

    device: Any
    dtype: Any
    shape: tuple[int, ...]


class InfoNumbers:
    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._tables: dict[tuple[tuple[str, ...], Any], dict[int, Any]] = collections.defaultdict(dict)
        """For some keys: by step, their values as [rows, keys], or [1, keys] for those about the whole simulator."""

    def add(self, step: int, info: Mapping[str, Any], ended: Any = None) -> None:
        """Keep a copy of the numbers in a step's info, since the simulator may overwrite them.

        Give the rows that the simulator has `ended` if the host may end others, which are in no `final_info`.
        """
        final_info, shape = info_numbers.final_info_of(info), (self._rows,)
        if final_info is not None and ended is not None:
            numbers = info_numbers.of_step(info, ended, shape)
        else:
            rest = dict(info if final_info is None else final_info)
            for names, table in rest.pop(info_numbers.TABLES, {}).items():
                mark = info_numbers.FLAG if table.dtype == torch.bool else ""
                self._tables[tuple(mark + name for name in names), None][step] = table
            numbers = info_numbers.of_batch(rest, shape)
        by_kind: dict[_Kind, dict[str, Any]] = collections.defaultdict(dict)
        for key, values in info_numbers.marked(numbers).items():
            device = values.device if is_tensor(values) else None
            by_kind[_Kind(device, values.dtype, tuple(values.shape))][key] = values
        for kind, columns in by_kind.items():
            alike = list(columns.values())
            self._tables[tuple(columns), kind][step] = (
                library_of(alike[0]).stack(alike, -1).reshape(-1, len(alike))
            )

    def at(self, rows: np.ndarray, steps: np.ndarray) -> Arrays:
        """By key, its number at each of these places. NaN where it has none."""
        picks = []
        for (keys, _), by_step in self._tables.items():
            wanted = np.isin(steps, list(by_step))
            if not wanted.any():
                continue
            tables = list(by_step.values())
            stacked = library_of(tables[0]).stack(tables)
            has_rows = stacked.shape[1] > 1
            places = np.stack([np.searchsorted(list(by_step), steps[wanted]), rows[wanted] * has_rows])
            table, row = info_numbers.beside(stacked, places)
            picks.append((keys, wanted, stacked[table, row]))
        found: Arrays = {}
        for (keys, wanted, _), numbers in zip(picks, _fetched([pick[2] for pick in picks]), strict=True):
            for key, values in zip(keys, numbers.T, strict=True):
                found.setdefault(key, np.full(len(rows), np.nan))[wanted] = values
        return found


def _fetched(tables: list[Any]) -> list[np.ndarray]:
    """The tables as arrays, for one wait."""
    on_gpu = {index: table for index, table in enumerate(tables) if is_tensor(table) and table.is_cuda}
    if on_gpu:
        joined = torch.cat([table.double().flatten() for table in on_gpu.values()]).cpu()
        parts = joined.split([table.numel() for table in on_gpu.values()])
        on_gpu = {index: part.view(tables[index].shape) for index, part in zip(on_gpu, parts, strict=True)}
    return [to_numpy(on_gpu.get(index, table)) for index, table in enumerate(tables)]
