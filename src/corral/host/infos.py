"""Packs a worker's infos for the way its reader wants them."""

from __future__ import annotations

import itertools
import numbers
from typing import Any, Dict, Sequence

import numpy as np

Info = Dict[Any, Any]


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
    return {str(key): float(value) for key, value in info.items() if isinstance(value, kinds)}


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
