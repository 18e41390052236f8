"""Normalises only the features that a network could not learn from as they are: the default with replay.

All others reach the networks unchanged and unclipped.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.data.shared import Arrays
from corral.data.tensors import is_tensor, library_of, like, to_numpy
from corral.learning.shards import ProcessGroup
from corral.policy.features import Features
from corral.policy.normaliser import IS_SCALED, ROUNDING, Moments, observation_weights
from corral.policy.spec import PolicySpec

ORIGIN = "replay_origin"
"""[P, F] what replay takes off the features, so that float32 keeps the last digits of a float64 far from 0."""
_REACH = "observation.reach"
"""[P, F] how far from its mean each feature has been."""

_FEWEST_TRIAL_STEPS = 1000
_SMALLEST_REACH = 0.1
_LARGEST_SIZE = 15.0
_LARGEST_LATER_SIZE = 100.0
_LARGEST_FREE_MEAN = 1.5
_MOST_DEVIATIONS_OFF_CENTRE = 3.0
_FAR_RATIO = 1000.0


@dataclass(frozen=True)
class FeatureScales:
    """A view of a learner's state, which chooses the features that are normalised.

    The warm-up decides. After it a change would upset the networks, so only a feature that grows huge is added.
    """

    state: Arrays
    process_group: ProcessGroup
    continuous: np.ndarray
    """[F] the features that may be chosen."""
    warm_up_steps: int
    chooses_all: bool = False

    def add_arrays(self) -> None:
        """The state must have the observation's `Moments`."""
        shape = self._moments.mean.shape
        self.state.update(
            {IS_SCALED: np.zeros(shape, bool), _REACH: np.zeros(shape), ORIGIN: np.zeros(shape)}
        )

    def choose(self, features: Any) -> None:
        """Choose again, once the moments have taken in these features [P, N, T, F]."""
        moments, is_scaled, reach = self._moments, self.state[IS_SCALED], self.state[_REACH]
        if self.chooses_all:
            is_scaled[:] = self.continuous
            return
        latest = self.process_group.size * features.shape[1] * features.shape[2]
        is_on_trial = moments.count - latest < max(self.warm_up_steps, _FEWEST_TRIAL_STEPS)
        if is_on_trial.any():
            distances = abs(features - like(features, moments.mean[:, None, None]))
            farthest = to_numpy(library_of(distances).amax(distances, (1, 2)))
            np.maximum(reach, self.process_group.mean(farthest), out=reach)
            np.copyto(is_scaled, _is_badly_scaled(moments, reach), where=is_on_trial)
        is_scaled |= _size(moments) > _LARGEST_LATER_SIZE
        is_scaled &= self.continuous

    def place_origin(self, first: Any) -> None:
        """Before anything is stored: take the origin from the first features [P, N, T, F]."""
        if first.dtype == library_of(first).float64:
            first = to_numpy(first)
            centre = self.process_group.mean(np.median(first, axis=(1, 2)))
            spread = self.process_group.mean(np.ptp(first, axis=(1, 2)))
            is_far = np.abs(centre) > _FAR_RATIO * np.minimum(spread, 1)
            self.state[ORIGIN][:] = np.where(is_far & self.continuous, centre, 0)

    def for_replay(self, features: Any, members: np.ndarray) -> Any:
        """Features [n, ..., F] of these members [n], in float32 and from the origin."""
        if self.state[ORIGIN].any():
            origin = np.expand_dims(self.state[ORIGIN][members], tuple(range(1, features.ndim - 1)))
            features = features - like(features, origin)
        return features.float() if is_tensor(features) else features.astype(np.float32, copy=False)

    def from_replay(self, normaliser: Arrays) -> Arrays:
        """The normaliser for features as replay holds them. It is empty if it would change none."""
        origin = self.state[ORIGIN]
        if not (origin.any() or self.state[IS_SCALED].any()):
            return {}
        return normaliser | {"mean": (normaliser["mean"] - origin).astype(np.float32)}

    @property
    def _moments(self) -> Moments:
        return Moments.within(self.state, "observation")


def as_chosen(statistics: Arrays, spec: PolicySpec, features: Features) -> Arrays:
    """Statistics that normalise all features, as a choice of them that gives the networks the same inputs."""
    scale = observation_weights(statistics, spec, features)["scale"].astype(float)
    variance = np.divide(1, scale**2, out=np.zeros_like(scale), where=scale > 0)
    return statistics | {IS_SCALED: features.continuous[None], "observation.variance": variance}


def _is_badly_scaled(moments: Moments, reach: np.ndarray) -> np.ndarray:
    """[P, F] which features are huge, hardly move, or lie far from 0 for how much they move.

    Small movement goes by the reach, since a contact that is rarely made has a small deviation at any scale.
    """
    offset, deviation = np.abs(moments.mean), np.sqrt(moments.variance)
    is_off_centre = offset > np.maximum(_LARGEST_FREE_MEAN, _MOST_DEVIATIONS_OFF_CENTRE * deviation)
    is_faint = (reach > ROUNDING) & (reach < _SMALLEST_REACH)
    return np.asarray((_size(moments) > _LARGEST_SIZE) | is_off_centre | is_faint)


def _size(moments: Moments) -> np.ndarray:
    """The root of the mean square."""
    return np.asarray(np.sqrt(moments.mean**2 + moments.variance))
