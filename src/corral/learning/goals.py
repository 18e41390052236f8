"""Finds the goals in an observation, and puts other goals in their place in a batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.data.spaces import Leaf, summary
from corral.data.tensors import to_numpy
from corral.errors import ConfigError
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment
from corral.learning.requests import OBSERVED
from corral.policy.features import Features
from corral.policy.spec import PolicySpec

_KEYS = ("achieved_goal", "desired_goal")


class Goals:
    """The leaves `achieved_goal` and `desired_goal` of a policy's observation."""

    def __init__(self, spec: PolicySpec, feature_dtype: np.dtype) -> None:
        self._feature_dtype = feature_dtype
        features = spec.features(with_privileged=True)
        self._achieved, self._desired = _positions(features.leaves)
        self.leaf = features.leaves[self._achieved]
        self._table, self._columns = _place_in_batch(features, self._desired)
        self._encoder = None
        if self._table == "features":
            reading = dataclasses.replace(spec.readings[self._desired], privileged=False)
            self._encoder = Features(features.leaves[self._desired].space, [reading], False)
        self._desired_dtype = features.leaves[self._desired].dtype

    @property
    def are_features(self) -> bool:
        """Whether the networks read the desired goal as features, and not through an encoder."""
        return self._encoder is not None

    def reached(self, fragment: Fragment) -> np.ndarray:
        """[P, N, T, ...] what each step achieved, even if it ended its episode."""
        reached = to_numpy(fragment.observations[self._achieved][:, :, 1:]).copy()
        ended = fragment.ended
        reached[ended] = to_numpy(fragment.final_observations[self._achieved])[ended]
        return reached

    def among(self, observations: Sequence[Any]) -> tuple[Any, Any]:
        """The achieved and the desired goals among an observation's leaves."""
        return observations[self._achieved], observations[self._desired]

    def as_desired(self, achieved: np.ndarray) -> np.ndarray:
        return achieved.astype(self._desired_dtype, copy=False)

    def in_features(self, features: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """A copy of features [..., F] that aim at these goals [..., *shape]."""
        assert self._encoder is not None
        changed = features.copy()
        changed[..., self._columns] = self._encoder.encode([goals], self._feature_dtype)
        return changed

    def put_in(self, batches: dict[str, Any], samples: np.ndarray, goals: np.ndarray, engine: Engine) -> None:
        """Make goals [n, ...] those of some samples [n] of tables [P, updates, B, ...], before and after their step."""
        rows = engine.upload(samples)
        values = engine.upload(self._encoder.encode([goals], self._feature_dtype) if self._encoder else goals)
        for name in (self._table, f"next_{self._table}"):
            table = batches[name].reshape(-1, *batches[name].shape[3:])
            engine.put(table[:, self._columns] if self._encoder else table, rows, values)
        if (raw := batches.get(f"{OBSERVED}{self._desired}")) is not None:
            engine.put(raw.flatten(0, 2), rows, engine.upload(goals).to(raw.dtype))


def _positions(leaves: list[Leaf]) -> tuple[int, int]:
    paths = [leaf.path for leaf in leaves]
    keys = list(dict.fromkeys(path[0] for path in paths if path))
    if missing := [key for key in _KEYS if key not in keys]:
        found = f"It has: {', '.join(map(str, keys))}" if keys else f"It is a {leaves[0].space['kind']}"
        raise ConfigError(
            f"hindsight needs a Dict observation with the keys {' and '.join(_KEYS)}, and this env's lacks "
            f"{' and '.join(missing)}. {found}. Add what is missing, or leave hindsight out."
        )
    if nested := [key for key in _KEYS if (key,) not in paths]:
        raise ConfigError(f"hindsight needs each goal as one array, but {nested[0]} has parts. Flatten it.")
    achieved, desired = (paths.index((key,)) for key in _KEYS)
    forms = [(leaves[one].space["kind"], leaves[one].shape) for one in (achieved, desired)]
    if forms[0] != forms[1]:
        raise ConfigError(
            f"hindsight puts achieved goals in the place of desired ones, but achieved_goal is a "
            f"{summary(leaves[achieved].space)} and desired_goal a {summary(leaves[desired].space)}. Make them alike."
        )
    return achieved, desired


def _place_in_batch(features: Features, position: int) -> tuple[str, slice]:
    """The name of the table that holds a leaf, and its columns there."""
    start = 0
    for part in features.flat:
        if part.position == position:
            return "features", slice(start, start + part.width)
        start += part.width
    for index, raw in enumerate(features.raw):
        if raw.position != position:
            continue
        if raw.picture and raw.picture.shrink_factor > 1:
            raise ConfigError(
                "hindsight cannot use a desired_goal that is so large a picture that Corral shrinks it. "
                "Shrink both goals in a wrapper."
            )
        return f"raw.{index}", slice(None)
    raise ConfigError(
        "read_as ignores desired_goal, so hindsight would teach nothing. Let the policy read it."
    )
