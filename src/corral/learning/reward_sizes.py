"""The running size of each member's rewards, by which DQN's are divided."""

from dataclasses import dataclass

import numpy as np

from corral.data.shared import Arrays
from corral.learning.shards import ProcessGroup
from corral.policy.normaliser import REWARD_SQUARE

_COUNT = "return.count"


@dataclass(frozen=True)
class RewardSizes:
    """A view of a learner's state: the count and the mean square [P, 1] of the rewards that were not 0.

    So a task that pays 0, 1 or -1 is learned as it is, however rarely it pays, and any multiple of it just the same.
    """

    state: Arrays
    process_group: ProcessGroup

    def add_arrays(self, members: int) -> None:
        self.state.update({_COUNT: np.zeros((members, 1)), REWARD_SQUARE: np.ones((members, 1))})

    def observe(self, rewards: np.ndarray) -> None:
        """Take in rewards [P, ...]."""
        squares = np.square(rewards.reshape(len(rewards), -1), dtype=float)
        own = np.stack([(squares > 0).sum(axis=1), squares.sum(axis=1)], axis=1)
        added, total = np.hsplit(self.process_group.mean(own) * self.process_group.size, 2)
        count, mean_square = self.state[_COUNT], self.state[REWARD_SQUARE]
        np.divide(count * mean_square + total, count + added, out=mean_square, where=added > 0)
        count += added
