"""Keeps one absurd reward or observation from ending learning.

A running variance never forgets. After one reward of a million, every ordinary reward is scaled to nothing, and
after one such observation so is that feature.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from corral.data.shared import Arrays

PREFIX = "outliers."
RATIO = 3000.0
"""A value this many times the ordinary size is an outlier. That leaves room for a goal's reward among tiny costs."""
LIMITED_RATIO = 100.0
"""An outlier counts as this many times the ordinary size."""

_DROWNING_RATIO = 10.0
"""A reward is an outlier too if it alone would raise the returns' deviation so many times."""
_ORDINARY_QUANTILE = 0.9
_RECURRENCES = 4.0
_MEMORY_STEPS = 20_000
_FASTEST_DECAY = 0.9


@dataclass(frozen=True)
class Outliers:
    """A view of a learner's state. The arrays are [P]."""

    ordinary_reward: np.ndarray
    """The largest size of a reward that was taken as it came, or 1."""
    recurrence: np.ndarray
    """How many recent fragments had an outlying reward."""
    reward: np.ndarray
    observation: np.ndarray
    """The latest outlier of each kind, or 0."""
    feature: np.ndarray
    """Which feature had that observation."""

    @classmethod
    def add_to(cls, state: Arrays, members: int) -> None:
        state.update({PREFIX + name: np.zeros(members) for name in cls.__annotations__})
        cls.within(state).ordinary_reward[:] = 1

    @classmethod
    def within(cls, state: Arrays) -> Self:
        return cls(**{name: state[PREFIX + name] for name in cls.__annotations__})

    def limit_rewards(
        self, rewards: np.ndarray, padding: np.ndarray | None = None, bearable: np.ndarray | float = math.inf
    ) -> np.ndarray:
        """The rewards [P, N, T] with rare outliers limited. Outliers that keep coming are part of the task.

        `bearable` [P] is the size of one reward that would double the variance by which rewards are scaled.
        """
        bearable = np.broadcast_to(bearable, len(rewards))
        sizes = np.abs(rewards).reshape(len(rewards), -1)
        largest = sizes.max(axis=1)
        self.recurrence[:] *= max(math.exp(-sizes.shape[1] / _MEMORY_STEPS), _FASTEST_DECAY)
        if (largest <= np.minimum(RATIO * self.ordinary_reward, _DROWNING_RATIO * bearable)).all():
            np.maximum(self.ordinary_reward, largest, out=self.ordinary_reward)
            return rewards

        limited = rewards.copy()
        for member, own in enumerate(limited):
            real = sizes[member] if padding is None else sizes[member, ~padding[member].ravel()]
            usual = np.quantile(real, 0.5, method="lower") if len(real) else 0
            ordinary = max(self.ordinary_reward[member], usual)
            borne = max(bearable[member], _DROWNING_RATIO * usual)
            outlying = np.abs(own) > min(RATIO * ordinary, _DROWNING_RATIO * borne)
            self.recurrence[member] += outlying.any()
            outlying &= self.recurrence[member] < _RECURRENCES
            self.ordinary_reward[member] = max(ordinary, np.abs(own[~outlying]).max())
            if outlying.any():
                self.reward[member] = own[outlying][0]
                own[outlying] = np.sign(own[outlying]) * min(LIMITED_RATIO * ordinary, borne)
        return limited

    def limit_relabelled(self, rewards: np.ndarray, members: np.ndarray) -> np.ndarray:
        """The rewards [n] that hindsight has made up for these members [n], with outliers limited.

        Only real steps say what is ordinary or recurs, since replay brings up one absurd goal again and again.
        """
        ordinary = self.ordinary_reward[members]
        outlying = np.abs(rewards) > RATIO * ordinary
        self.reward[members[outlying]] = rewards[outlying]
        return np.where(outlying, _limited(rewards, ordinary), rewards)

    def limit_features(self, batch: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """A batch [P, n, F] as the normaliser should count it. `variance` [P, F] is the running one."""
        centre = np.median(batch, axis=1, keepdims=True)
        distance = np.abs(batch - centre)
        usual = np.quantile(distance, _ORDINARY_QUANTILE, axis=1, method="lower", keepdims=True)
        ordinary = np.maximum(np.maximum(usual, np.sqrt(variance)[:, None]), 1)
        outlying = distance > RATIO * ordinary
        for member, sample, feature in zip(*np.nonzero(outlying), strict=True):
            self.observation[member] = batch[member, sample, feature]
            self.feature[member] = feature
        return np.where(outlying, centre + _limited(batch - centre, ordinary), batch)


def _limited(outliers: np.ndarray, ordinary: Any) -> np.ndarray:
    return np.asarray(np.sign(outliers) * LIMITED_RATIO * ordinary)


def may_hold_outliers(size: int, batch_variance: np.ndarray, running_variance: np.ndarray) -> bool:
    """A quick test by the variance [P, F] of `size` values: one outlier would raise it at least this far."""
    return bool((batch_variance * (2 * size) > RATIO**2 * np.maximum(running_variance, 1)).any())
