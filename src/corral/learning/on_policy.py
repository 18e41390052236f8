"""Learning from fragments: the batch of advantages and targets that a fragment becomes."""

import abc
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from corral.config.algorithms import MOST_EPOCHS, OnPolicyConfig
from corral.config.run import RunSettings
from corral.devices.machine import require_memory
from corral.host.data.shared import Arrays
from corral.host.data.spaces import Description
from corral.host.data.tensors import contiguous, copied, like
from corral.learning import returns
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment
from corral.learning.learner import Learner
from corral.policy import noise
from corral.policy.normaliser import LIMIT, Moments, normalise


class Samples(NamedTuple):
    """The columns of a batch's `samples` table, in the order that the kernels read them."""

    log_probability: Any
    """Of the action, under the weights that the update starts from."""
    advantage: Any
    target: Any
    """What the critic should say."""
    valid: Any
    """1, or 0 for a step that was no transition."""
    value: Any
    """What the critic said before the update."""


@dataclass(frozen=True)
class Batch:
    tables: Arrays
    """Each member's n samples, env after env, as [P, n, ...]: normalised `features`, `actions` and `samples`.

    A trunk adds the leaves `raw.<i>` in their own dtype, the `memory` before each step, and where an episode `starts`.
    The user's own losses add each step's `reward`, whether it is `continuing`, and the `next_inputs` that it led to.
    """
    explained_variance: np.ndarray
    """[P] the share of the targets' variance that the critic explained."""


class OnPolicy(Learner):
    corrects_lag = False
    """Whether targets are V-trace's, for fragments that older weights collected."""

    def __init__(
        self, config: RunSettings, observation_space: Description, action_space: Description, engine: Engine
    ) -> None:
        assert isinstance(config.algorithm, OnPolicyConfig)
        self.own = config.algorithm
        self.fragment_steps = self.own.fragment_steps
        super().__init__(config, observation_space, action_space, engine)
        Moments.add_to(self.state, "return", self.members, 1)
        self.state["env.discounted_return"] = np.zeros((self.members, config.envs_per_member))
        self._order_keys = self._keys(noise.Stream.BATCHES)

    @abc.abstractmethod
    def _values(self, inputs: np.ndarray, members: np.ndarray) -> np.ndarray:
        """[rows] from the critic's inputs [rows, width]. `members` [rows] is in rising order."""

    def _log_probability(self, inputs: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """[P, N, T] under the present weights, for a learner that `corrects_lag`. `inputs` has one step more."""
        raise NotImplementedError

    def _weigh(self, advantages: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """The advantages [P, N, T] as the policy's loss takes them."""
        return advantages

    def forget_episodes(self) -> None:
        self.state["env.discounted_return"][:] = 0

    def prepare(self, fragment: Fragment) -> Batch:
        """Compute advantages with the normaliser as it stands, then bring it up to date."""
        has_own_losses = self.has_own_losses
        # Only a time limit's final observation has a value, but the user's loss may look at any.
        ends = np.nonzero(fragment.ended & fragment.valid if has_own_losses else fragment.timed_out)
        tables, inputs, final_inputs = self._read(fragment, ends)

        owners = np.repeat(np.arange(self.members), inputs.shape[1] * inputs.shape[2])
        values = self._values(contiguous(inputs).reshape(len(owners), -1), owners).reshape(inputs.shape[:-1])
        next_values = values[..., 1:].copy()
        next_values[ends] = self._values(final_inputs, ends[0])
        values = values[..., :-1]

        log_probability = fragment.extras["log_probability"]
        ratio = None
        if self.corrects_lag:
            present = self._log_probability(inputs, fragment.extras["sample"])
            ratio = np.exp(present - log_probability)
            log_probability = present
        rewards = self._scaled_rewards(fragment)
        advantages = returns.advantages(
            reward=rewards,
            values=values,
            next_values=next_values,
            terminated=fragment.terminated,
            truncated=fragment.truncated,
            valid=fragment.valid,
            gamma=self.setting("gamma"),
            gae_lambda=self.setting("gae_lambda"),
            ratio=ratio,
        )
        samples = Samples(
            log_probability=log_probability,
            advantage=self._weigh(advantages, fragment.valid),
            target=advantages + values,
            valid=fragment.valid,
            value=values,
        )
        tables["actions"] = fragment.extras["sample"]
        tables["samples"] = np.stack(samples, axis=-1, dtype=np.float32)
        if has_own_losses:
            tables["next_inputs"] = copied(inputs[:, :, 1:])
            tables["next_inputs"][ends] = like(inputs, final_inputs)
            tables["reward"] = rewards.astype(np.float32)
            tables["continuing"] = (~fragment.terminated).astype(np.float32)
        explained = returns.explained_variance(samples.target, advantages, fragment.valid)
        return Batch({name: _by_sample(table) for name, table in tables.items()}, explained)

    def _read(
        self, fragment: Fragment, ends: tuple[np.ndarray, ...]
    ) -> tuple[Arrays, np.ndarray, np.ndarray]:
        """The tables of the observations [P, N, T, ...], and the networks' inputs.

        Those are [P, N, T + 1, width] for the fragment, and [K, width] for the final observations at the K `ends`.
        """
        normaliser = self._normaliser()
        features = self.features.encode(fragment.observations, self.feature_dtype)
        self._observe(features[:, :, :-1])
        final_leaves = [leaf[ends] for leaf in fragment.final_observations]
        final_features = self.features.encode(final_leaves, self.feature_dtype)
        if normaliser:
            mean, scale = normaliser["mean"], normaliser["scale"]
            features = normalise(features, mean[:, None, None], scale[:, None, None])
            final_features = normalise(final_features, mean[ends[0]], scale[ends[0]])
        if self.trunk is None:
            return {"features": features[:, :, :-1]}, features, final_features

        from corral.learning.unrolling import unroll_trunk

        observed = {"features": features, **self._raw_tables(fragment.observations)}
        starts = np.concatenate([np.zeros_like(fragment.ended[..., :1]), fragment.ended], axis=-1)
        memory = fragment.extras.get("memory", np.zeros((*fragment.ended.shape, 0), np.float32))
        inputs, final_inputs = unroll_trunk(
            self.trunk,
            self.engine,
            self.part("trunk"),
            observed=list(observed.values()),
            first_memory=memory[:, :, 0],
            starts=starts,
            finally_observed=[final_features, *self._raw_tables(final_leaves).values()],
            ends=ends,
        )
        tables = {name: table[:, :, :-1] for name, table in observed.items()}
        return tables | {"memory": memory, "starts": starts[..., :-1]}, inputs, final_inputs

    def _scaled_rewards(self, fragment: Fragment) -> np.ndarray:
        """Rewards over the running deviation of the discounted return."""
        rewards = self._rewards(fragment)
        if not self.own.normalise_rewards:
            return rewards
        running = self.state["env.discounted_return"]
        continuing = ~fragment.ended
        carries = np.concatenate([np.ones_like(continuing[..., :1]), continuing[..., :-1]], axis=-1)
        discounted = returns.decayed_sums(rewards, self.setting("gamma")[:, None, None] * carries, running)
        running[:] = discounted[..., -1] * continuing[..., -1]
        moments = Moments.within(self.state, "return")
        moments.merge(discounted.reshape(self.members, -1, 1))
        return np.clip(rewards * moments.scale[:, None], -LIMIT, LIMIT)

    def _remaining_share(self, steps_before: int) -> float:
        """What the schedule multiplies the learning rate by."""
        return (
            max(1 - steps_before / self.config.steps, 0) if self.own.learning_rate_schedule == "linear" else 1
        )

    def _shuffled(self, number: int, epochs: int, count: int) -> np.ndarray:
        """[P, epochs, count] each epoch's order of the `number`th fragment's samples, or of its sequences."""
        # Room for the most epochs allowed keeps a member's order independent of the others' settings.
        return noise.permutations(self._order_keys, number * MOST_EPOCHS, epochs, count)

    def _require_room_for_batch(self, epochs: float) -> None:
        sample_bytes = (
            24 * self.architecture.critic_inputs + 2 * self.features.raw_bytes + 12 * self.policy.memory_width
        )
        require_memory(
            self.members * self._steps_before(1) * (sample_bytes + 32 * epochs),
            "One update's batch",
            f"Lower population, num_envs or {self.own.prefix}fragment_steps.",
        )


def _by_sample(table: np.ndarray) -> np.ndarray:
    members, envs, steps, *shape = table.shape
    return contiguous(table).reshape(members, envs * steps, *shape)
