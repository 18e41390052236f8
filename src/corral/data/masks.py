"""Action masks as data: the forms in which they are given, and the one in which they travel.

A mask travels as one more leaf of the observation, after the env's own. It has a boolean for each option of each
discrete choice, one choice after another, and is true where the option is legal.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .spaces import CHOICE_KINDS, OWN_OBSERVATION, Description, Leaf, categories, leaves
from .tensors import is_tensor, library_of, like, to_numpy

KEY = "action_mask"
"""Under which an env gives its mask, in its info or its observation."""


class BadMask(Exception):
    """A mask cannot be read. The text completes the words "a mask that"."""


def with_mask(observation_space: Description, options: int) -> Description:
    """The space of the observations that `carrying` makes."""
    mask = {"kind": "MultiBinary", "shape": (options,), "dtype": "|b1", "n": np.asarray(options)}
    return {"kind": "Dict", "keys": [OWN_OBSERVATION, KEY], "parts": [observation_space, mask]}


def carrying(observation: Any, mask: Any) -> dict[str, Any]:
    return {OWN_OBSERVATION: observation, KEY: mask}


def carries_mask(space: Description) -> bool:
    return OWN_OBSERVATION in space.get("keys", ())


def without_mask(space: Description) -> Description:
    """The env's own observation space. Its leaves keep their positions."""
    return space["parts"][0] if carries_mask(space) else space


def has_mask_key(observation_space: Description) -> bool:
    """Whether the env's own observation holds its mask."""
    return KEY in observation_space.get("keys", ())


class MaskForm:
    """Reads the masks for one action space, as arrays or tensors."""

    def __init__(self, action_space: Description) -> None:
        self.leaves = _choice_leaves(action_space)
        """Those of the action that are choices."""
        self.sizes = _sizes(action_space)
        """How many options each choice has."""
        self.options = sum(self.sizes)
        self._starts = np.cumsum([0, *self.sizes[:-1]])
        self._space = action_space
        self._usual_shape = (self.options,) if len(self.sizes) == 1 else None

    @property
    def order(self) -> str:
        """In words, how a flat mask lists the parts of the action. Empty if there is only one."""
        parts = [f"{sum(_sizes(leaf.space)):,} for {leaf.label('action')}" for leaf in self.leaves]
        return ", then ".join(parts) if len(parts) > 1 else ""

    def read(self, given: Any, batch: tuple[int, ...] = (), checks_values: bool = True) -> Any:
        """New booleans [*batch, options], from that shape or from the form that Gymnasium's `sample` takes."""
        if batch and _holds_objects(given):
            return np.stack([to_numpy(self.read(own, batch[1:], checks_values)) for own in given])
        if type(given) is list and given and np.isscalar(given[0]):  # A quick way for a usual form.
            given = _with_shape(given, batch, self.options)
        is_flat = (type(given) is np.ndarray or is_tensor(given)) and given.shape == (*batch, self.options)
        values = given if is_flat else _flat(self._space, (), given, batch)
        if is_tensor(values):
            legal = values != 0
        elif values.dtype.kind in "biuf":
            legal = values.astype(bool)
        else:
            raise BadMask("is no array of booleans")
        if checks_values and values.dtype != legal.dtype and library_of(legal).count_nonzero(legal != values):
            raise BadMask(f"holds {values[legal != values][0].item():g}, where only 0 and 1 can stand")
        return legal

    def read_usual(self, given: Any) -> np.ndarray | None:
        """A quick way for one env's sound mask of one choice, as an array of bytes. None for any other."""
        if type(given) is not np.ndarray or given.itemsize != 1 or given.shape != self._usual_shape:
            return None
        data = given.tobytes()
        is_sound = b"\1" in data and not data.translate(None, b"\0\1")
        return np.frombuffer(data, bool) if is_sound else None

    def has_legal(self, legal: Any) -> Any:
        """[...] whether masks [..., options] leave an option for every choice."""
        if len(self.sizes) == 1:
            return legal.any(-1)
        if is_tensor(legal):
            return library_of(legal).stack([own.any(-1) for own in legal.split(self.sizes, -1)], -1).all(-1)
        return np.logical_or.reduceat(legal, self._starts, axis=-1).all(-1)

    def best(self, scores: np.ndarray) -> dict[tuple, np.ndarray]:
        """By its path, each leaf [..., *shape] of the actions that have the highest scores [..., options]."""
        each = iter(np.split(scores, self._starts[1:], axis=-1))
        found = {}
        for leaf in self.leaves:
            values = np.stack([next(each).argmax(axis=-1) + start for start in categories(leaf)[1]], axis=-1)
            found[leaf.path] = values.reshape(*scores.shape[:-1], *leaf.shape)
        return found


def _flat(space: Description, path: tuple, given: Any, batch: tuple[int, ...]) -> Any:
    """[*batch, options] for the part of the action at this path."""
    if batch and _holds_objects(given):  # How a vector env batches lists, tuples and None.
        return np.stack([_flat(space, path, own, batch[1:]) for own in given])
    if "parts" not in space:
        return _of_leaf(leaves(space)[0], given, batch)
    is_by_part = isinstance(given, Mapping) or (isinstance(given, tuple) and not all(map(np.isscalar, given)))
    if not is_by_part:
        return _with_shape(given, batch, sum(_sizes(space)))
    found = []
    for key, part in zip(space.get("keys", range(len(space["parts"]))), space["parts"]):
        if not _sizes(part):
            continue
        try:
            own = given[key]
        except (LookupError, TypeError):
            raise BadMask(f"has nothing for {leaves(part, (*path, key))[0].label('action')}") from None
        found.append(_flat(part, (*path, key), own, batch))
    return _joined(found)


def _choice_leaves(space: Description) -> list[Leaf]:
    return [leaf for leaf in leaves(space) if leaf.space["kind"] in CHOICE_KINDS]


def _sizes(space: Description) -> list[int]:
    return [size for leaf in _choice_leaves(space) for size in categories(leaf)[0].tolist()]


def _of_leaf(leaf: Leaf, given: Any, batch: tuple[int, ...]) -> Any:
    sizes = _sizes(leaf.space)
    is_by_choice = isinstance(given, (tuple, list)) and leaf.shape == (len(given),) and np.ndim(given[0])
    if is_by_choice and (isinstance(given, tuple) or not batch):
        return _joined([_with_shape(own, batch, size) for own, size in zip(given, sizes)])
    if len(set(sizes)) == 1 and tuple(getattr(given, "shape", ())) == (*batch, *leaf.shape, sizes[0]):
        return given.reshape(*batch, math.prod(leaf.shape) * sizes[0])
    return _with_shape(given, batch, sum(sizes))


def _with_shape(given: Any, batch: tuple[int, ...], options: int) -> Any:
    """None stands for a mask that allows everything."""
    shape = (*batch, options)
    if given is None:
        return np.ones(shape, bool)
    try:
        values = given if is_tensor(given) else np.asarray(given)
    except ValueError:
        raise BadMask("is no array of booleans") from None
    if tuple(values.shape) != shape:
        raise BadMask(f"has shape {tuple(values.shape)}, not {shape}")
    return values


def _holds_objects(given: Any) -> bool:
    return isinstance(given, np.ndarray) and given.dtype == object and given.ndim == 1


def _joined(parts: list[Any]) -> Any:
    template = next(filter(is_tensor, parts), parts[0])
    return library_of(template).concatenate([like(template, part) for part in parts], -1)
