"""What PPO, APPO and A3C share: an actor and a critic, and the batch that a fragment becomes."""

import abc
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from corral.config.algorithms import OnPolicyConfig
from corral.config.run import Config
from corral.host.data.shared import Arrays
from corral.host.data.spaces import Description
from corral.host.data.tensors import contiguous
from corral.learning import initial, returns
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment
from corral.learning.learner import Learner
from corral.policy.distributions import Categorical, Gaussian
from corral.policy.normaliser import LIMIT, Moments, normalise
from corral.policy.parameters import Mlp

if TYPE_CHECKING:
    from corral.learning.networks import ActorCritic


@dataclass(frozen=True)
class Batch:
    """Each member's n samples, env after env."""

    features: np.ndarray  # [P, n, F], normalised.
    actions: np.ndarray  # [P, n, width]
    samples: np.ndarray  # [P, n, 4]: old log-probability, advantage, value target, and 1 if valid.
    for_trunk: Arrays = field(default_factory=dict)
    """The leaves `raw.<i>` in their own dtype, the `memory` before each step, and where an episode `starts`."""

    @property
    def tables(self) -> Arrays:
        return {"features": self.features, "actions": self.actions, "samples": self.samples, **self.for_trunk}


class OnPolicy(Learner):
    """A member's parameters are its actor, its log standard deviations (for a Box), its critic, then its trunk."""

    corrects_lag = False
    """Whether targets are V-trace's, for fragments that older weights collected."""

    def __init__(
        self, config: Config, observation_space: Description, action_space: Description, engine: Engine
    ) -> None:
        super().__init__(config, observation_space, action_space, engine)
        assert isinstance(config.algorithm, OnPolicyConfig)
        self._own, categories = config.algorithm, self.actions.categories
        hidden, activation = self._own.hidden, self._own.activation
        deviations = 0 if categories else self.actions.width
        self.actor = Mlp((self.actor_inputs, *hidden, sum(categories) + deviations), activation)
        self.critic = Mlp((self.inputs, *hidden, 1), activation, self.actor.end + deviations)
        self._specify(self.actor, self.critic.end)
        self._create(
            self._trunk_columns.stop,
            lambda generator: (
                initial.orthogonal(self.actor, 0.01, generator),
                np.zeros(deviations),
                initial.orthogonal(self.critic, 1.0, generator),
                self._initial_trunk(generator),
            ),
            self._own.normalise_observations,
        )
        Moments.add_to(self.state, "return", self.members, 1)
        self.state["env.discounted_return"] = np.zeros((self.members, config.envs_per_member))

    def prepare(self, fragment: Fragment) -> Batch:
        """Compute advantages with the normaliser as it stands, then bring it up to date."""
        frozen = self._normaliser()
        features = self.features.encode(fragment.observations, self.feature_dtype)
        self._observe(features[:, :, :-1])
        timed_out = np.nonzero(fragment.timed_out)
        final_leaves = [leaf[timed_out] for leaf in fragment.final_observations]
        finals = self.features.encode(final_leaves, self.feature_dtype)
        if frozen:
            features = normalise(features, frozen["mean"][:, None, None], frozen["scale"][:, None, None])
            finals = normalise(finals, frozen["mean"][timed_out[0]], frozen["scale"][timed_out[0]])
        inputs, for_trunk = features, dict[str, np.ndarray]()
        if self.trunk:
            from corral.learning.networks import run_trunk

            raw, final_raw = (self._raw(own) for own in (fragment.observations, final_leaves))
            starts = np.concatenate([np.zeros_like(fragment.ended[..., :1]), fragment.ended], axis=-1)
            memory = fragment.extras.get("memory", np.zeros((*fragment.ended.shape, 0), np.float32))
            inputs, finals = run_trunk(
                self.trunk,
                self.engine,
                self.state["parameters"][:, self._trunk_columns],
                ([features, *raw], memory[:, :, 0], starts),
                ([finals, *final_raw], timed_out),
            )
            for_trunk = {f"raw.{index}": leaf[:, :, :-1] for index, leaf in enumerate(raw)}
            for_trunk |= {"memory": memory, "starts": starts[..., :-1]}
        values = self._outputs(self.critic, inputs)[..., 0]
        next_values = values[..., 1:].copy()
        next_values[timed_out] = self.engine.bind(self.critic, self.state["parameters"], timed_out[0])(
            finals
        )[:, 0]
        log_probability, ratio = fragment.extras["log_probability"], None
        if self.corrects_lag:
            current = self._log_probability(inputs, fragment.extras["sample"])
            log_probability, ratio = current, np.exp(current - log_probability)
        advantages = returns.advantages(
            self._scaled_rewards(fragment),
            values[..., :-1],
            next_values,
            fragment.terminated,
            fragment.truncated,
            fragment.valid,
            self.setting("gamma"),
            self.setting("gae_lambda"),
            ratio,
        )
        weights = self._weigh(advantages, fragment.valid)
        columns = (log_probability, weights, advantages + values[..., :-1], fragment.valid)
        tables = (
            features[:, :, :-1],
            fragment.extras["sample"],
            np.stack(columns, axis=-1, dtype=np.float32),
        )
        features, actions, samples = map(_by_sample, tables)
        return Batch(features, actions, samples, {name: _by_sample(one) for name, one in for_trunk.items()})

    @abc.abstractmethod
    def _weigh(self, advantages: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """The advantages [P, N, T] as the policy's loss takes them."""

    def _networks(self, sequence_steps: int) -> "ActorCritic":
        from corral.learning.networks import ActorCritic

        return ActorCritic(self.actor, self.critic, self.actions.categories, self.trunk, sequence_steps)

    def _learning_rate(self, steps_before: int) -> np.ndarray:
        remaining = (
            1 - steps_before / self.config.steps if self._own.learning_rate_schedule == "linear" else 1
        )
        return self.setting("learning_rate") * max(remaining, 0)

    def _distribution(self) -> str:
        return "categorical" if self.actions.categories else "gaussian"

    def _acting_parameters(self, number: int) -> np.ndarray:
        return self.state["parameters"][:, : self.critic.offset]

    def _outputs(self, mlp: Mlp, inputs: np.ndarray) -> np.ndarray:
        """[P, ..., outputs] from `inputs` [P, ..., width]."""
        owners = np.repeat(np.arange(self.members), math.prod(inputs.shape[1:-1]))
        network = self.engine.bind(mlp, self.state["parameters"], owners)
        return network(contiguous(inputs[..., : mlp.sizes[0]]).reshape(len(owners), -1)).reshape(
            *inputs.shape[:-1], -1
        )

    def _log_probability(self, inputs: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """[P, N, T] under the present weights. `inputs` has one step more."""
        outputs = self._outputs(self.actor, inputs)[:, :, :-1]
        if self.actions.categories:
            return Categorical.log_probability(self.actions, outputs, samples)
        log_std = self.state["parameters"][:, None, None, self.actor.end : self.critic.offset]
        return Gaussian.log_probability((samples - outputs) * np.exp(-log_std), log_std)

    def _scaled_rewards(self, fragment: Fragment) -> np.ndarray:
        """Rewards over the running deviation of the discounted return."""
        rewards = self._rewards(fragment)
        if not self._own.normalise_rewards:
            return rewards
        running, continuing = self.state["env.discounted_return"], ~fragment.ended
        carries = np.concatenate([np.ones_like(continuing[..., :1]), continuing[..., :-1]], axis=-1)
        discounted = returns.decayed_sums(rewards, self.setting("gamma")[:, None, None] * carries, running)
        running[:] = discounted[..., -1] * continuing[..., -1]
        moments = Moments.within(self.state, "return")
        moments.merge(discounted.reshape(self.members, -1, 1))
        return np.clip(rewards * moments.scale[:, None], -LIMIT, LIMIT)


def _by_sample(table: np.ndarray) -> np.ndarray:
    members, envs, steps, *shape = table.shape
    return contiguous(table).reshape(members, envs * steps, *shape)
