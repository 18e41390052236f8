"""Sees what a call does to an env, so that a worker's replacement can be given the calls that matter."""

from __future__ import annotations

import collections
import itertools
import types
from typing import Any, Dict, Iterable, List, Sequence, Tuple

import numpy as np

READ = "read"
"""An attribute was read, or a method that only reads by the env's interface was called."""
ANSWERED = "answered"
"""The method returned a value and changed nothing that Python can see. Most likely it only reads."""
UNSEEN = "unseen"
"""The method returned None and changed nothing that Python can see, so its effect may be in native code."""
CHANGED = "changed"
ASSIGNED = "assigned"
"""All that changed is that some attributes now hold the call's arguments. Their names follow this word."""

READING_METHODS = ("render", "action_masks")

_MOST_VALUES = 256
"""Of all that one attribute leads to, so many values are looked at."""
_MOST_ARRAY_BYTES = 1 << 16
_PLAIN = (bool, int, float, str, bytes, type(None))

_State = Dict[Tuple[int, str], List[Any]]
"""By a layer's position and an attribute's name: its value, and then the values within that."""


class CallWatch:
    """Made before a call, on the env's layers."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._before = _state_of(layers)

    def effect(self, arguments: Iterable[Any], has_result: bool) -> str:
        before, after = self._before, _state_of(self._layers)
        changed = [place for place in after if not _are_same(before.get(place, []), after[place])]
        if before.keys() - after.keys():
            return CHANGED
        if not changed:
            return ANSWERED if has_result else UNSEEN
        given = set(map(id, arguments))
        if all(id(after[place][0]) in given for place in changed):
            return " ".join([ASSIGNED, *sorted({name for _, name in changed})])
        return CHANGED


def joint_effect(effects: Iterable[str]) -> str:
    """The effect of one call on several envs."""
    found = set(effects)
    visible = found - {READ, ANSWERED, UNSEEN}
    if visible:
        return visible.pop() if len(visible) == 1 else CHANGED
    return next((effect for effect in (UNSEEN, ANSWERED) if effect in found), READ)


def _state_of(layers: Sequence[Any]) -> _State:
    seen = set(map(id, layers))
    return {
        (position, name): [value] if type(value) in _PLAIN else _values_within(value, seen)
        for position, layer in enumerate(layers)
        for name, value in list(vars(layer).items())
    }


def _values_within(root: Any, seen: set[int]) -> list[Any]:
    """The value and its parts, nearest first."""
    values = [root]
    for value in values:
        if len(values) < _MOST_VALUES and type(value) not in _PLAIN and id(value) not in seen:
            seen.add(id(value))
            values += _parts_of(value)
    return values


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return [value.flat[: _MOST_ARRAY_BYTES // max(value.itemsize, 1)].tobytes()]
    if isinstance(value, (dict, list, tuple, set, collections.deque)):
        parts = value.values() if isinstance(value, dict) else value
        return [len(value), *itertools.islice(parts, _MOST_VALUES)]
    # Gymnasium's spaces and specs are many, and are replaced rather than changed.
    is_code = callable(value) or isinstance(value, types.ModuleType)
    if is_code or str(type(value).__module__).startswith(
        ("gymnasium.spaces.", "gymnasium.envs.registration")
    ):
        return []
    return list(getattr(value, "__dict__", {}).values())


def _are_same(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(
        old is new or (type(old) is type(new) and type(old) in _PLAIN and old == new)
        for old, new in zip(before, after)
    )
