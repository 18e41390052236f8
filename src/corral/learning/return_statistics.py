"""The running statistics of each member's discounted return, by which its rewards are scaled."""

from dataclasses import dataclass

import numpy as np

from corral.host.data.shared import Arrays
from corral.learning.returns import decayed_sums
from corral.learning.share import Team
from corral.policy.normaliser import LARGEST_RETURN, Moments, reward_scale, summarise

_RUNNING = "env.discounted_return"


@dataclass(frozen=True)
class ReturnStatistics:
    """A view of some arrays of a learner's state."""

    state: Arrays
    team: Team

    def add_arrays(self, members: int, envs: int, keeps_largest: bool = False) -> None:
        """With `keeps_largest`, the scale also keeps every return so far within `VALUE_LIMIT`."""
        Moments.add_to(self.state, "return", members, 1)
        self.state[_RUNNING] = np.zeros((members, envs))
        if keeps_largest:
            self.state[LARGEST_RETURN] = np.zeros((members, 1))

    def observe(self, rewards: np.ndarray, ended: np.ndarray, gamma: np.ndarray) -> None:
        """Take in a fragment's `rewards` and episode ends [P, N, T]. `gamma` is [P]."""
        running = self.state[_RUNNING]
        continuing = ~ended
        carries = np.concatenate([np.ones_like(continuing[..., :1]), continuing[..., :-1]], axis=-1)
        discounted = decayed_sums(rewards, gamma[:, None, None] * carries, running)
        running[:] = discounted[..., -1] * continuing[..., -1]
        flat = discounted.reshape(len(rewards), -1, 1)
        Moments.within(self.state, "return").merge_summary(*self.team.pooled(flat.shape[1], *summarise(flat)))
        if LARGEST_RETURN in self.state:
            largest = self.state[LARGEST_RETURN]
            np.maximum(largest, self.team.mean(np.abs(flat).max(axis=1)), out=largest)

    @property
    def scale(self) -> np.ndarray:
        """[P] what rewards are multiplied by."""
        return reward_scale(self.state)

    def forget_episodes(self) -> None:
        self.state[_RUNNING][:] = 0
