"""Checks that the envs of one pool agree on their spaces."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from corral.data.masks import carries_mask
from corral.data.spaces import Description, leaves
from corral.errors import ConfigError, also, warn
from corral.terminal import printable


class SpaceRange(NamedTuple):
    """Consecutive envs that have the same space."""

    first_env: int
    space: Description


def check(
    observations: Sequence[SpaceRange], actions: Sequence[SpaceRange], observation_mode: str | None
) -> None:
    """Actions must be the same throughout. `observation_mode` says whether observations' bounds may differ."""
    require_same_arrays("observation_space", observations)
    require_same_arrays("action_space", actions)
    if difference := _first_difference("action_space", actions, with_bounds=True):
        _refuse("action_space", difference, "Wrap the envs so that they match, as RescaleAction does.")
    if observation_mode != "different" and (
        difference := _first_difference("observation_space", observations, with_bounds=True)
    ):
        fix = "Give all the widest bounds, or pass observation_mode='different' to corral.make_vec."
        if observation_mode == "same":
            _refuse("observation_space", difference, fix)
        warn(f"The envs' observations differ: {difference}. Env 0's space stands for all. {fix}")


def require_same_arrays(name: str, runs: Sequence[SpaceRange]) -> None:
    """Envs share arrays, so the keys, kinds, shapes and dtypes of their spaces must be equal."""
    by_mask = {carries_mask(run.space): run.first_env for run in reversed(runs)}
    if len(by_mask) > 1:
        raise ConfigError(
            f"Env {by_mask[True]} has an action mask, but env {by_mask[False]} has none. Give every env a mask, "
            "or train without masks: turn action_mask off, as with --no-action-mask."
        )
    if difference := _first_difference(name, runs, with_bounds=False):
        _refuse(name, difference, "Wrap the envs so that they match, or run each kind by itself.")


def _refuse(name: str, difference: str, fix: str) -> NoReturn:
    raise also(
        ConfigError(printable(f"Every env needs the same {name}, but {difference}. {fix}")), RuntimeError
    )


def _first_difference(name: str, runs: Sequence[SpaceRange], with_bounds: bool) -> str | None:
    first, *others = runs
    expected = leaves(first.space)
    for other in others:
        found = leaves(other.space)
        if [leaf.path for leaf in found] != [leaf.path for leaf in expected]:
            ours, theirs = (", ".join(leaf.label(name) for leaf in side) for side in (expected, found))
            return f"env {first.first_env} has {ours} and env {other.first_env} has {theirs}"
        for one, another in zip(expected, found, strict=True):
            fields = one.space.keys() if with_bounds else ("kind", "shape", "dtype")
            if not all(_equal(one.space.get(field), another.space.get(field)) for field in fields):
                return (
                    f"{one.label(name)} is {_shown(one.space, another.space)} in env {first.first_env} "
                    f"and {_shown(another.space, one.space)} in env {other.first_env}"
                )
    return None


def _equal(one: Any, another: Any) -> bool:
    if isinstance(one, np.ndarray):
        return np.array_equal(one, another)
    if isinstance(one, dict):
        return one.keys() == another.keys() and all(_equal(one[key], another[key]) for key in one)
    if isinstance(one, list):
        return len(one) == len(another) and all(map(_equal, one, another))
    # A custom space that defines no equality cannot be compared. From another Python it is its `repr`.
    if one is not None and not any("__eq__" in vars(base) for base in type(one).__mro__[:-1]):
        return type(one).__qualname__ == type(another).__qualname__
    if isinstance(one, str) and " object at 0x" in one:
        return one.partition(" at 0x")[0] == str(another).partition(" at 0x")[0]
    return bool(one == another)


def _shown(space: Description, other: Description) -> str:
    """The space in a line. Of a long array it shows the first place that differs from the other space's."""
    parts = []
    for field, value in space.items():
        if field == "dtype":
            parts.append(f"dtype={np.dtype(value)}")
        elif isinstance(value, np.ndarray):
            parts.append(_shown_array(field, value, other.get(field)))
        elif field != "kind":
            parts.append(f"{field}={value}")
    return f"{space['kind']}({', '.join(parts)})"


def _shown_array(field: str, values: np.ndarray, others: Any) -> str:
    if values.size and values.min() == values.max():
        return f"{field}={values.flat[0]}"
    if values.size > 8 and np.shape(others) == values.shape and (values != others).any():
        place = np.argwhere(values != others)[0].tolist()
        return f"{field}{place}={values[tuple(place)]}"
    return f"{field}={np.array2string(values.ravel(), threshold=8, edgeitems=2)}"
