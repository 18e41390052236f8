"""Keeps the numbers of every step's info where they are, and fetches those of the episodes that ended."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from corral.data.shared import Arrays
from corral.data.tensors import is_tensor, library_of, like, to_numpy
from corral.host.infos import info_numbers


class _Kind(NamedTuple):
    """Numbers of one kind can be stacked."""

    device: Any
    shape: tuple[int, ...]


class InfoNumbers:
    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._tables: dict[tuple[tuple[str, ...], _Kind], dict[int, Any]] = collections.defaultdict(dict)
        """For some keys: by step, their values as [keys, rows], or [keys, 1] for those about the whole simulator."""

    def add(self, step: int, info: Mapping[str, Any], ended: Any = None) -> None:
        """Keep a copy of the numbers in a step's info, since the simulator may overwrite them.

        Give the rows that the simulator has `ended` if the host may end others, which are in no `final_info`.
        """
        final_info, shape = info_numbers.final_info_of(info), (self._rows,)
        if final_info is not None and ended is not None:
            numbers = info_numbers.of_step(info, ended, shape)
        else:
            numbers = info_numbers.of_batch(info if final_info is None else final_info, shape)
        by_kind: dict[_Kind, dict[str, Any]] = collections.defaultdict(dict)
        for key, values in info_numbers.marked(numbers).items():
            by_kind[_Kind(values.device if is_tensor(values) else None, tuple(values.shape))][key] = values
        for kind, columns in by_kind.items():
            alike = list(columns.values())
            self._tables[tuple(columns), kind][step] = (
                library_of(alike[0]).stack(alike).reshape(len(alike), -1)
            )

    def at(self, rows: np.ndarray, steps: np.ndarray) -> Arrays:
        """By key, its number at each of these places. NaN where it has none."""
        found: Arrays = {}
        for (keys, kind), by_step in self._tables.items():
            wanted = np.isin(steps, list(by_step))
            if not wanted.any():
                continue
            tables = list(by_step.values())
            stacked = library_of(tables[0]).stack(tables)
            places = np.stack(
                [np.searchsorted(list(by_step), steps[wanted]), rows[wanted] * bool(kind.shape)]
            )
            table, column = like(stacked, places)
            for key, values in zip(keys, to_numpy(stacked[table, :, column]).T, strict=True):
                found.setdefault(key, np.full(len(rows), np.nan))[wanted] = values
        return found
