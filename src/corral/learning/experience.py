"""What fragments and replay share as ways of preparing data: the normalisers, and the reading of observations."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.data.shared import Arrays, layout_bytes
from corral.data.tensors import contiguous, to_numpy
from corral.devices.memory_account import MemoryAccount, Need
from corral.learning import outliers
from corral.learning.fragment import Fragment
from corral.learning.hindsight import Hindsight
from corral.learning.learner import SETTING, Learner
from corral.learning.outliers import Outliers
from corral.learning.priorities import Priorities
from corral.learning.replay import Replay
from corral.learning.requests import Requests
from corral.learning.return_statistics import ReturnStatistics
from corral.learning.sharing import AllMembers
from corral.learning.symmetry import mirrors_of
from corral.policy import noise
from corral.policy.acting import Weights, extras_layout
from corral.policy.held_inputs import VARIATION, is_watching
from corral.policy.normaliser import Moments, observation_weights, summarise

TRANSITION_FIELDS = ("critic_observation", "action", "reward", "continuing", "next_critic_observation")
"""The fields that every `Batch` is made from."""


class Experience(abc.ABC):
    """Makes a learner's fragments into batches. It keeps its statistics in that learner's state."""

    fragment_steps: int
    sequence_steps = 1
    """With memory: how many consecutive steps a gradient reaches through."""
    holds_normaliser = False
    """Whether the observations' statistics stay as they are for now."""
    replay: Replay | None = None
    hindsight: Hindsight | None = None
    priorities: Priorities | None = None

    def __init__(self, learner: Learner) -> None:
        # It does not keep the learner, since in a cycle its replay would outlive the run.
        self.config = learner.config
        self.engine = learner.engine
        self.state = learner.state
        self.shard = learner.shard
        self.members, self.envs = learner.shard.shape
        self.process_group = AllMembers(self.members) if self.config.share_replay else learner.process_group
        """Those whose steps its statistics are of."""
        self.architecture = learner.architecture
        self.policy = learner.policy
        self.features = learner.features
        self.actions = learner.actions
        self.requests = Requests(self.policy.observation_space)
        self.mirrors = mirrors_of(self.config, self.policy, self.engine.device)
        self._returns = ReturnStatistics(self.state, self.process_group)
        self._normalises = (
            self.config.algorithm.normalise_observations is not False and self.features.size > 0
        )
        self.feature_dtype = self.features.exact_dtype if self._normalises else np.dtype("f4")
        """In which features are held until they are normalised."""

    @abc.abstractmethod
    def need(self) -> Need:
        """The memory that it will hold, beside the fragments."""

    def allocate(self) -> None:
        """Make its arrays, once there is known to be room for them."""
        if self.config.limit_outliers:
            Outliers.add_to(self.state, self.members)
        if self._normalises:
            Moments.add_to(self.state, "observation", self.members, self.features.size)
        may_leave_raw = self.features.continuous.any() and not self.config.algorithm.normalise_observations
        if may_leave_raw and self.policy.ignores_constants:
            Moments.add_to(self.state, VARIATION, self.members, self.features.size)

    def serve_requests(self, account: MemoryAccount) -> None:
        """Once the user's code has been tried: make room for what it reads."""
        self.requests.is_open = False

    def acting_weights(self, number: int) -> Weights:
        """What the `number`th fragment acts with, beside the networks' parameters."""
        public = self.features.size - self.features.privileged
        return {name: contiguous(one[:, :public]) for name, one in self._normaliser().items()}

    def forget_episodes(self) -> None:
        """The running episodes will not go on."""
        self._returns.forget_episodes()

    def keys(self, stream: noise.Stream) -> np.ndarray:
        """[P] each member's random key in a stream. Each process of a process group has its own."""
        group = self.shard.process_group
        keys = noise.stream_keys(self.config.seed, stream, self.config.population, group.size)
        return keys[self.shard.members, group.rank]

    def fragment_bytes(self) -> int:
        """The size of one fragment. Each step has room for a final observation too."""
        if self.features.raw and self.engine.device != "cpu":
            return 0  # Pictures may stay on the GPU. Their source knows, and checks for room there.
        observation_bytes = sum(
            math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in self.features.leaves
        )
        observation_bytes += self.actions.options * self.policy.masked
        rows = self.members * self.envs
        steps = rows * self.fragment_steps
        return (2 * steps + rows) * observation_bytes + layout_bytes(extras_layout(self.policy), steps)

    @property
    def outliers(self) -> Outliers | None:
        return Outliers.within(self.state) if self.config.limit_outliers else None

    def _setting(self, name: str) -> np.ndarray:
        return self.state[SETTING + name]

    def _normaliser(self) -> Arrays:
        return observation_weights(self.state, self.policy, self.features)

    def _observe(self, features: np.ndarray) -> None:
        """Add raw features [P, ..., F] to the normaliser, and note which have varied."""
        normalises = "observation.mean" in self.state and not self.holds_normaliser
        watches = is_watching(self.state, self.features)
        if not (normalises or watches):
            return
        batch = features.reshape(self.members, -1, self.features.size)
        mean, variance = summarise(batch)
        if watches:
            summary = self.process_group.pooled(batch.shape[1], mean, variance)
            Moments.within(self.state, VARIATION).merge_summary(*summary)
        if not normalises:
            return
        moments = Moments.within(self.state, "observation")
        if self.outliers and outliers.may_hold_outliers(batch.shape[1], variance, moments.variance):
            mean, variance = summarise(self.outliers.limit_features(to_numpy(batch), moments.variance))
        moments.merge_summary(*self.process_group.pooled(batch.shape[1], mean, variance))

    def _rewards(self, fragment: Fragment) -> np.ndarray:
        """The rewards [P, N, T] with outliers limited, before any scaling. Call it once per fragment."""
        if not self.outliers:
            return fragment.reward
        return self.outliers.limit_rewards(fragment.reward, fragment.padding, self._returns.bearable_reward)

    def _raw_tables(self, observations: Sequence[Any]) -> dict[str, Any]:
        """The leaves that the encoder reads, by their names in a batch."""
        trunk = self.architecture.trunk if self.features.raw else None
        picked = trunk.pick(observations) if trunk else []
        return {f"raw.{index}": leaf for index, leaf in enumerate(picked)}
