"""Maps a policy's samples onto an env's action space."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from corral.data.spaces import CHOICE_KINDS, UNBOUNDED, Description, Leaf, assemble, categories, leaves
from corral.data.tensors import like
from corral.errors import ConfigError

_RADIUS_PER_BOUND = 1e-3
"""Beside a large one-sided bound, steps of 1 would be lost in float32."""


class _Ranges(NamedTuple):
    """One leaf's bounds and scale, [width] each. An action is `centre + radius * sample`, clipped."""

    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray
    radius: np.ndarray
    bounded: np.ndarray
    rounded: np.ndarray


class Actions:
    """Converts between an env's actions and the flat samples that a policy gives.

    A sample is a float32 vector: first each choice, then each continuous value, whose bounds are at -1 and 1.
    """

    def __init__(self, space: Description, scales_open: bool = True, clip: float | None = None) -> None:
        """Without `scales_open`, a value that lacks a bound is the sample itself. None passes -`clip` or `clip`."""
        self.space = space
        self.leaves = leaves(space)
        self._scales_open = scales_open
        _require_trainable(self.leaves)
        self._choice_leaves = [leaf for leaf in self.leaves if leaf.space["kind"] in CHOICE_KINDS]
        self._box_leaves = [leaf for leaf in self.leaves if leaf.space["kind"] == "Box"]
        by_path = {leaf.path: _choice_ranges(leaf) for leaf in self._choice_leaves}
        by_path |= {leaf.path: _box_ranges(leaf, scales_open) for leaf in self._box_leaves}
        ranges = _Ranges(*map(np.concatenate, zip(*by_path.values(), strict=True)))

        self.categories = tuple(size for leaf in self._choice_leaves for size in categories(leaf)[0].tolist())
        """The size of each discrete choice."""
        self.options = sum(self.categories)
        """Of all choices together. A mask has so many entries."""
        self.width = len(ranges.centre)
        self.continuous = self.width - len(self.categories)
        """How many of a sample's values are no choices."""
        reach = np.repeat([np.inf, clip or np.inf], [len(self.categories), self.continuous])
        self.low = ranges.low.clip(-reach, reach)
        self.high = ranges.high.clip(-reach, reach)
        self.centre = ranges.centre
        self.radius = ranges.radius
        self.rounded = ranges.rounded
        """[width] the values of a Box of whole numbers."""
        self.bounded = ranges.bounded[len(self.categories) :]
        """[continuous] which values have both bounds."""
        self.is_tree = space["kind"] in ("Dict", "Tuple")
        self.shape = (self.width,) if self.is_tree else self.leaves[0].shape
        """Of a whole action as one array."""

        edges = itertools.accumulate((len(own.centre) for own in by_path.values()), initial=0)
        columns = dict(zip(by_path, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        self.columns = [columns[leaf.path] for leaf in self.leaves]
        """Where in a sample each leaf lies."""
        self._has_rounded = bool(self.rounded.any())

    @property
    def is_mixed(self) -> bool:
        return bool(self.categories and self.continuous)

    @functools.cached_property
    def only_choices(self) -> "Actions":
        return self._of(self._choice_leaves)

    @functools.cached_property
    def only_continuous(self) -> "Actions":
        return self._of(self._box_leaves)

    def for_env(self, samples: np.ndarray) -> np.ndarray:
        """[rows, width] samples in the env's units and within its bounds, NaN or not. They are float64."""
        if samples.dtype.kind == "i" and not self.continuous:  # Choices, which need no clipping.
            return samples + self.centre
        actions = samples * self.radius
        actions += self.centre
        np.fmin(np.fmax(actions, self.low, out=actions), self.high, out=actions)
        return np.where(self.rounded, actions.round(), actions) if self._has_rounded else actions

    def as_samples(self, actions: Any) -> Any:
        """The inverse of `for_env`, for an array or a tensor [..., width]. It does not clip."""
        return (actions - like(actions, self.centre)) / like(
            actions, np.where(self.radius > 0, self.radius, 1)
        )

    def as_leaves(self, flat: Any) -> list[Any]:
        """An array or a tensor [..., width] as one [..., *shape] for each leaf."""
        if not self.is_tree:
            return [flat.reshape((*flat.shape[:-1], *self.shape))]
        return [
            flat[..., columns].reshape((*flat.shape[:-1], *leaf.shape))
            for leaf, columns in zip(self.leaves, self.columns, strict=True)
        ]

    def as_tree(self, values: Sequence[Any]) -> Any:
        """The action that has these leaves."""
        return assemble(self.space, iter(values))

    def _of(self, some: Sequence[Leaf]) -> "Actions":
        """The `Actions` of some of the leaves alone."""
        return Actions({"kind": "Tuple", "parts": [leaf.space for leaf in some]}, self._scales_open)


def _require_trainable(action_leaves: Sequence[Leaf]) -> None:
    if not action_leaves:
        raise ConfigError("The action space is empty. Give the env an action to choose.")
    for leaf in action_leaves:
        if leaf.space["kind"] not in ("Box", *CHOICE_KINDS):
            raise ConfigError(
                f"The {leaf.label('action')} space is a {leaf.space['kind']}. Training needs Box, Discrete, "
                "MultiDiscrete or MultiBinary, or a Dict or Tuple of those: convert it with a wrapper, such as "
                "Gymnasium's TransformAction."
            )


def _choice_ranges(leaf: Leaf) -> _Ranges:
    sizes, starts = categories(leaf)
    return _Ranges(
        low=starts.astype(float),
        high=starts + sizes - 1.0,
        centre=starts.astype(float),
        radius=np.ones(len(sizes)),
        bounded=np.ones(len(sizes), bool),
        rounded=np.zeros(len(sizes), bool),
    )


def _box_ranges(leaf: Leaf, scales_open: bool) -> _Ranges:
    low = np.broadcast_to(leaf.space["low"], leaf.shape).ravel().astype(float)
    high = np.broadcast_to(leaf.space["high"], leaf.shape).ravel().astype(float)
    # An open side is still clipped, far out, so that actions are always finite.
    far_below = -UNBOUNDED * np.maximum(-high, 1)
    far_above = UNBOUNDED * np.maximum(low, 1)
    if not scales_open:
        far_below, far_above = np.full_like(low, -UNBOUNDED), np.full_like(high, UNBOUNDED)
    bounded = (low > far_below) & (high < far_above)
    is_whole = np.dtype(leaf.dtype).kind != "f"
    largest = np.inf if is_whole else float(np.finfo(leaf.dtype).max)
    low = np.maximum(np.maximum(low, far_below), -largest)
    high = np.minimum(np.minimum(high, far_above), largest)

    open_radius = np.maximum(_RADIUS_PER_BOUND * np.abs(np.clip(0, low, high)), 1)
    # On or beyond a bound most samples would be clipped to it, and then nothing tells them apart.
    open_centre = np.clip(0, low + open_radius, high - open_radius)
    if not scales_open:
        open_centre, open_radius = np.zeros_like(low), np.ones_like(low)
    return _Ranges(
        low=low,
        high=high,
        centre=np.where(bounded, (low + high) / 2, open_centre),
        radius=np.where(bounded, (high - low) / 2, open_radius),
        bounded=bounded,
        rounded=np.full(len(low), is_whole),
    )
