"""PPO and APPO for a population: epochs of minibatches over a fragment, on either engine."""

import functools

import numpy as np

from corral.config.algorithms import PPOConfig
from corral.config.run import Config
from corral.devices.machine import require_memory
from corral.errors import ConfigError
from corral.host.data.spaces import Description
from corral.learning.engines import Engine, FusedEngine
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.learning.on_policy import Batch, OnPolicy
from corral.policy import noise

SETTINGS = ("learning_rate", "clip", "value_weight", "entropy_weight", "max_gradient_norm", "epochs")
METRICS = ("policy_loss", "value_loss", "entropy", "approximate_kl", "clip_fraction", "gradient_norm")
"""The columns of the engines' settings and metrics."""


class PPO(OnPolicy):
    def __init__(
        self, config: Config, observation_space: Description, action_space: Description, engine: Engine
    ) -> None:
        super().__init__(config, observation_space, action_space, engine)
        own = config.algorithm
        assert isinstance(own, PPOConfig)
        self.fragment_steps = own.fragment_steps
        self._samples = config.envs_per_member * own.fragment_steps
        sample_bytes = 24 * self.inputs + 2 * self.features.raw_bytes + 12 * self.policy.memory_width
        require_memory(
            self.members * self._samples * (sample_bytes + 32 * self.setting("epochs").max()),
            "One update's batch",
            f"Lower population, num_envs or {own.prefix}fragment_steps.",
        )
        self._sequence_steps = min(own.sequence_steps, own.fragment_steps) if self.policy.memory_width else 1
        if own.fragment_steps % self._sequence_steps:
            raise ConfigError(
                f"{own.prefix}fragment_steps is {own.fragment_steps}, which sequences of {own.sequence_steps} "
                f"steps do not fill. Make it a multiple of {own.prefix}sequence_steps."
            )
        self._minibatch = max(own.minibatch // self._sequence_steps, 1) * self._sequence_steps
        self._order_keys = self._keys(noise.Stream.BATCHES)

    def update(self, fragment: Fragment, number: int) -> Metrics:
        settings = np.stack([self.setting(name) for name in SETTINGS], axis=1)
        settings[:, 0] = self._learning_rate(number * self._samples)
        epochs, length = self.setting("epochs"), self._sequence_steps
        # Room for the most epochs allowed keeps a member's order independent of the others' settings.
        order = noise.permutations(
            self._order_keys, number * 1000, int(epochs.max()), self._samples // length
        )
        if length > 1:
            order = (order[..., None] * length + np.arange(length)).reshape(*order.shape[:2], -1)
        totals = self.optimise(self.prepare(fragment), order, settings.astype(np.float32))
        means = totals / (epochs * -(-self._samples // self._minibatch))[:, None]
        return {**dict(zip(METRICS, means.T, strict=True)), "learning_rate": settings[:, 0]}

    def optimise(self, batch: Batch, order: np.ndarray, settings: np.ndarray) -> np.ndarray:
        """One gradient step per minibatch of `order` [P, epochs, n]. Returns the summed metrics."""
        if not isinstance(self.engine, FusedEngine):
            from corral.algorithms.ppo import losses

            upload = self.engine.upload
            tables = {name: upload(table) for name, table in batch.tables.items()}
            batches = losses.minibatches(tables, upload(order.astype(int)), upload(settings), self._minibatch)
            step = functools.partial(losses.step, self._networks(self._sequence_steps))
            return self._run_on_torch(step, batches)
        metrics = np.zeros((self.members, len(METRICS)), np.float32)
        networks = (
            self.actor.sizes,
            self.critic.sizes,
            self.actor.activation == "relu",
            self.actions.categories,
        )
        data = (*batch.tables.values(), order, self._minibatch, settings)
        # The two halves of a member's team wait for each other, which is slow while actors hold the cores.
        threads = min(self.engine.threads, self.members) if self.overlaps else self.engine.threads
        self.engine.core.ppo(*networks, *self._trained.values(), *data, metrics, threads)
        return metrics

    def _weigh(self, advantages: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Per member, zero mean and unit deviation over its valid steps. The others are 0, before and after."""
        flat, counted = (
            np.ascontiguousarray(advantages).reshape(self.members, -1),
            valid.reshape(self.members, -1),
        )
        count = np.maximum(counted.sum(axis=1, keepdims=True), 1)
        centred = (flat - flat.sum(axis=1, keepdims=True) / count) * counted
        deviation = np.sqrt((centred**2).sum(axis=1, keepdims=True) / count)
        return (centred / (deviation + 1e-8)).reshape(advantages.shape)


class APPO(PPO):
    """PPO on fragments collected during the update before.

    V-trace corrects the targets and advantages for the lag. The ratio is then clipped around the weights that
    the update starts from, and not the older ones that acted (Hilton et al. 2022), so the lag uses up none of it.
    """

    overlaps = corrects_lag = True

    def update(self, fragment: Fragment, number: int) -> Metrics:
        lag = np.full(self.members, number - fragment.version)
        return {**super().update(fragment, number), "policy_lag": lag}
