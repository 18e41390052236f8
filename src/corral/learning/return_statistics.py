"""The running statistics of each member's discounted return, by which its rewards are scaled."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.data.shared import Arrays
from corral.learning.fragment import Fragment
from corral.learning.returns import decayed_sums
from corral.learning.shards import ProcessGroup
from corral.policy.normaliser import LARGEST_RETURN, Moments, reward_scale, summarise

_RUNNING = "env.discounted_return"
_COVERED = "env.covered_share"
"""1 - gamma ** steps: how much of an endless episode's return the steps so far stand for."""
_NO_VARIANCE = 1e-12


@dataclass(frozen=True)
class ReturnStatistics:
    """A view of some arrays of a learner's state."""

    state: Arrays
    process_group: ProcessGroup

    def add_arrays(self, members: int, envs: int, keeps_largest: bool = False) -> None:
        """With `keeps_largest`, the scale also keeps every return so far within `VALUE_LIMIT`."""
        Moments.add_to(self.state, "return", members, 1)
        self.state[_RUNNING] = np.zeros((members, envs))
        if keeps_largest:
            self.state[LARGEST_RETURN] = np.zeros((members, 1))
            self.state[_COVERED] = np.zeros((members, envs))

    def observe(self, rewards: np.ndarray, fragment: Fragment, gamma: np.ndarray) -> None:
        """Take in a fragment, whose `rewards` [P, N, T] are as they are learned from. `gamma` is [P]."""
        gamma = gamma[:, None, None]
        discounted = self._episode_sums(_RUNNING, rewards, fragment, gamma)
        Moments.within(self.state, "return").merge_summary(*self._summary(discounted, fragment.padding))
        if LARGEST_RETURN in self.state:
            sizes = np.abs(discounted)
            latest = np.maximum(sizes.max(axis=(1, 2)), self._beyond_time_limit(sizes, fragment, gamma))
            self.make_room_for(latest)

    def make_room_for(self, sizes: np.ndarray) -> None:
        """From now on, the scale keeps returns of these sizes [P] within `VALUE_LIMIT`."""
        largest = self.state[LARGEST_RETURN]
        np.maximum(largest, self.process_group.mean(sizes[:, None]), out=largest)

    def make_room_for_all(self) -> None:
        """Each member's scale allows for the largest return of any."""
        self.state[LARGEST_RETURN][:] = self.state[LARGEST_RETURN].max()

    def _summary(self, returns: np.ndarray, padding: np.ndarray | None) -> tuple[Any, np.ndarray, np.ndarray]:
        """The number, mean and variance [P, 1] of each member's returns [P, N, T], apart from the padding."""
        flat = returns.reshape(len(returns), -1, 1)
        if padding is None:
            return self.process_group.pooled(flat.shape[1], *summarise(flat))
        is_real = ~padding.reshape(flat.shape)
        size = np.maximum(is_real.sum(axis=1), 1)
        mean = flat.sum(axis=1, where=is_real) / size
        return size, mean, np.square(flat - mean[:, None]).sum(axis=1, where=is_real) / size

    def _beyond_time_limit(self, sizes: np.ndarray, fragment: Fragment, gamma: np.ndarray) -> np.ndarray:
        """[P] how large the returns of the episodes that timed out would be had they gone on, as a critic assumes."""
        covered = self._episode_sums(_COVERED, np.ones(sizes.shape) - gamma, fragment, gamma)
        size, share = (np.sum(one, axis=(1, 2), where=fragment.timed_out) for one in (sizes, covered))
        return np.divide(size, share, out=np.zeros(len(share)), where=share > 0)

    def _episode_sums(
        self, name: str, terms: np.ndarray, fragment: Fragment, gamma: np.ndarray
    ) -> np.ndarray:
        """[P, N, T] each episode's discounted sum of `terms` so far. The array `name` carries the unfinished ones."""
        running = self.state[name]
        continuing = ~fragment.ended
        carries = np.concatenate([np.ones_like(continuing[..., :1]), continuing[..., :-1]], axis=-1)
        discounts = gamma if fragment.padding is None else np.where(fragment.padding, 1, gamma)
        sums = decayed_sums(terms, discounts * carries, running)
        running[:] = sums[..., -1] * continuing[..., -1]
        return sums

    @property
    def scale(self) -> np.ndarray:
        """[P] what rewards are multiplied by."""
        return reward_scale(self.state)

    @property
    def bearable_reward(self) -> np.ndarray | float:
        """[P] the size of one reward that would double the variance. There is no limit until returns have varied."""
        if "return.mean" not in self.state:
            return math.inf
        moments = Moments.within(self.state, "return")
        has_varied = (moments.count > 0) & (moments.variance > _NO_VARIANCE)
        return np.where(has_varied, np.sqrt(moments.count * moments.variance), np.inf)[:, 0]

    def forget_episodes(self) -> None:
        for name in self.state.keys() & {_RUNNING, _COVERED}:
            self.state[name][:] = 0
