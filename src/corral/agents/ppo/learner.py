"""PPO for a population: turns a fragment into a batch, and hands it to an engine."""

import functools
from dataclasses import dataclass

import numpy as np

from corral.acting import noise
from corral.acting.fragment import Fragment
from corral.acting.layout import Mlp
from corral.acting.normaliser import LIMIT, Moments, normalise
from corral.acting.policy import PolicySpec
from corral.agents import initial, returns
from corral.agents.engines import Engine, FusedEngine
from corral.agents.learner import Learner, Metrics
from corral.config.run import Config
from corral.devices.machine import require_memory
from corral.host.spaces import Description

SETTINGS = ("learning_rate", "clip", "value_weight", "entropy_weight", "max_gradient_norm", "epochs")
METRICS = ("policy_loss", "value_loss", "entropy", "approximate_kl", "clip_fraction", "gradient_norm")
"""The columns of the engines' settings and metrics."""


@dataclass(frozen=True)
class Batch:
    """Each member's n samples, in float32."""

    features: np.ndarray  # [P, n, F], normalised.
    actions: np.ndarray  # [P, n, width]
    samples: np.ndarray  # [P, n, 4]: old log-probability, advantage, value target, and 1 if valid.


class PPO(Learner):
    """A member's parameters are its actor, its log standard deviations (for a Box), then its critic."""

    def __init__(
        self, config: Config, observation_space: Description, action_space: Description, engine: Engine
    ) -> None:
        super().__init__(config, observation_space, action_space, engine)
        own, categories = config.ppo, self.actions.categories
        self.fragment_steps = own.fragment_steps
        self._samples = config.envs_per_member * own.fragment_steps
        require_memory(
            self.members * self._samples * (24 * self.features.size + 32 * self.setting("epochs").max()),
            "One update's batch",
            "Lower population, num_envs or ppo.fragment_steps.",
        )
        deviations = 0 if categories else self.actions.width
        self.actor = Mlp((self.features.size, *own.hidden, sum(categories) + deviations), own.activation)
        self.critic = Mlp((self.features.size, *own.hidden, 1), own.activation, self.actor.end + deviations)
        distribution = "categorical" if categories else "gaussian"
        self.policy = PolicySpec(*self.spaces, self.actor.sizes, own.activation, distribution)
        self._create(
            self.critic.end,
            lambda generator: (
                initial.orthogonal(self.actor, 0.01, generator),
                np.zeros(deviations),
                initial.orthogonal(self.critic, 1.0, generator),
            ),
            own.normalise_observations,
        )
        self._return_moments = Moments.add_to(self.state, "return", self.members, 1)
        self.state["env.discounted_return"] = np.zeros((self.members, config.envs_per_member))
        self._order_keys = self._keys(noise.Stream.BATCHES)

    def update(self, fragment: Fragment, number: int) -> Metrics:
        remaining = (
            1 - number * self._samples / self.config.steps if self.config.ppo.schedule == "linear" else 1
        )
        settings = np.stack([self.setting(name) for name in SETTINGS], axis=1)
        settings[:, 0] *= max(remaining, 0)
        epochs = self.setting("epochs")
        # Room for the most epochs allowed keeps a member's order independent of the others' settings.
        order = noise.permutations(self._order_keys, number * 1000, int(epochs.max()), self._samples)
        totals = self.optimise(self.prepare(fragment), order, settings.astype(np.float32))
        means = totals / (epochs * -(-self._samples // self.config.ppo.minibatch))[:, None]
        return {**dict(zip(METRICS, means.T, strict=True)), "learning_rate": settings[:, 0]}

    def prepare(self, fragment: Fragment) -> Batch:
        """Compute advantages with the normaliser that the actors used, then bring it up to date."""
        frozen = self._normaliser()
        features = self.features.encode(fragment.observations)
        self._observe(features[:, :, :-1])
        timed_out = np.nonzero(fragment.timed_out)
        finals = self.features.encode([leaf[timed_out] for leaf in fragment.final_observations])
        if frozen:
            normalise(features, frozen["mean"][:, None, None], frozen["scale"][:, None, None])
            normalise(finals, frozen["mean"][timed_out[0]], frozen["scale"][timed_out[0]])
        owners = np.repeat(np.arange(self.members), features[0, ..., 0].size)
        values = self._values(owners, features.reshape(len(owners), -1)).reshape(features.shape[:-1])
        next_values = values[..., 1:].copy()
        next_values[timed_out] = self._values(timed_out[0], finals)
        advantages = returns.advantages(
            self._scaled_rewards(fragment),
            values[..., :-1],
            next_values,
            fragment.terminated,
            fragment.truncated,
            fragment.valid,
            self.setting("gamma"),
            self.setting("gae_lambda"),
        )
        columns = (
            fragment.extras["log_probability"],
            _standardised(advantages, fragment.valid),
            advantages + values[..., :-1],
            fragment.valid,
        )
        tables = (
            features[:, :, :-1],
            fragment.extras["sample"],
            np.stack(columns, axis=-1, dtype=np.float32),
        )
        return Batch(
            *(np.ascontiguousarray(table).reshape(self.members, self._samples, -1) for table in tables)
        )

    def optimise(self, batch: Batch, order: np.ndarray, settings: np.ndarray) -> np.ndarray:
        """One gradient step per minibatch of `order` [P, epochs, n]. Returns the summed metrics."""
        minibatch, categories = self.config.ppo.minibatch, self.actions.categories
        if not isinstance(self.engine, FusedEngine):
            from corral.agents.ppo import losses

            tables = {name: self.engine.upload(table) for name, table in vars(batch).items()}
            upload = self.engine.upload
            batches = losses.minibatches(tables, upload(order.astype(int)), upload(settings), minibatch)
            return self._run_on_torch(
                functools.partial(losses.step, self.actor, self.critic, categories), batches
            )
        metrics = np.zeros((self.members, len(METRICS)), np.float32)
        networks = (self.actor.sizes, self.critic.sizes, self.actor.activation == "relu", categories)
        data = (*vars(batch).values(), order, minibatch, settings)
        self.engine.core.ppo(*networks, *self._trained.values(), *data, metrics, self.engine.threads)
        return metrics

    def _acting_parameters(self, number: int) -> np.ndarray:
        return self.state["parameters"][:, : self.critic.offset]

    def _values(self, members: np.ndarray, features: np.ndarray) -> np.ndarray:
        return self.engine.bind(self.critic, self.state["parameters"], members)(features)[:, 0]

    def _scaled_rewards(self, fragment: Fragment) -> np.ndarray:
        """Rewards over the running deviation of the discounted return."""
        if not self.config.ppo.normalise_rewards:
            return fragment.reward
        running, continuing = self.state["env.discounted_return"], ~fragment.ended
        carries = np.concatenate([np.ones_like(continuing[..., :1]), continuing[..., :-1]], axis=-1)
        discounted = returns.decayed_sums(
            fragment.reward, self.setting("gamma")[:, None, None] * carries, running
        )
        running[:] = discounted[..., -1] * continuing[..., -1]
        self._return_moments.merge(discounted.reshape(self.members, -1, 1))
        return np.clip(fragment.reward * self._return_moments.scale[:, None], -LIMIT, LIMIT)


def _standardised(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Per member, zero mean and unit deviation over its valid steps. The others are 0, before and after."""
    flat, counted = np.ascontiguousarray(values).reshape(len(values), -1), valid.reshape(len(values), -1)
    count = np.maximum(counted.sum(axis=1, keepdims=True), 1)
    centred = (flat - flat.sum(axis=1, keepdims=True) / count) * counted
    return (centred / (np.sqrt((centred**2).sum(axis=1, keepdims=True) / count) + 1e-8)).reshape(values.shape)
