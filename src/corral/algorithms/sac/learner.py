"""SAC for a population: stores a fragment, then runs the updates that are due."""

import dataclasses
import functools
from typing import Any

import numpy as np

from corral.config.run import Config
from corral.errors import ConfigError
from corral.host.data.spaces import Description
from corral.learning import initial
from corral.learning.engines import Engine, FusedEngine
from corral.learning.fragment import Fragment
from corral.learning.learner import Learner, Metrics
from corral.learning.replay import Replay
from corral.policy import noise
from corral.policy.normaliser import normalise
from corral.policy.parameters import Mlp

SETTINGS = ("actor_learning_rate", "critic_learning_rate", "gamma", "tau", "reward_scale", "target_entropy")
METRICS = ("critic_loss", "actor_loss", "entropy", "value")
"""The columns of the engines' settings and metrics."""

_SMALL_UPDATE = 500_000
_CHUNK_BYTES = 8 << 20
"""Batches are sampled for many updates at once, but at most this much, which fits in the processor's cache."""


class SAC(Learner):
    """A member's parameters are its actor, its two critics, its trunk, then its log temperature."""

    overlaps = True
    replay: Replay

    def __init__(
        self, config: Config, observation_space: Description, action_space: Description, engine: Engine
    ) -> None:
        super().__init__(config, observation_space, action_space, engine)
        own, envs = config.sac, config.envs_per_member
        if self.actions.categories:
            raise ConfigError(
                f"SAC needs Box actions, but this env's are {action_space['kind']}. Set algo to ppo."
            )
        if not self.actions.bounded.all():
            raise ConfigError(
                "SAC needs finite action bounds, and this env has none. Bound them, or set algo to ppo."
            )
        self.fragment_steps = own.fragment_steps or max(1, 32 // envs)
        self._updates_per_step = own.updates_per_step or min(1, 8 / envs)
        inputs, width = self.inputs, self.actions.width
        # One fragment must fit even if each of its steps ends an episode.
        slots = max(-(-own.replay_steps // envs), 2 * self.fragment_steps) + 1
        # No run can fill more than two slots per step, so a short one needs no large store.
        slots = min(slots, 2 * (config.steps // envs + self.fragment_steps) + 1)
        raw = [one.leaf for one in self.features.raw]
        self.replay = Replay(
            engine, self.members, envs, slots, self.features.size, width, raw, self.feature_dtype.str
        )
        self.actor = Mlp((self.actor_inputs, *own.hidden, 2 * width), own.activation)
        self.critic = Mlp((inputs + width, *own.hidden, 1), own.activation)
        self._specify(self.actor, self.actor.size + 2 * self.critic.size)
        self._create(
            self._trunk_columns.stop + 1,
            lambda generator: (
                *(initial.uniform(mlp, generator) for mlp in (self.actor, self.critic, self.critic)),
                self._initial_trunk(generator),
                np.zeros(1),
            ),
            own.normalise_observations,
        )
        self.state["targets"] = self._trained["targets"] = self.state["parameters"][
            :, self.actor.size : -1
        ].copy()
        self._batch_keys, self._noise_keys = (
            self._keys(noise.Stream.BATCHES),
            self._keys(noise.Stream.UPDATE_NOISE),
        )
        sample_bytes = 4 * (2 * self.features.size + 3 * width + 16) + 2 * self.features.raw_bytes
        self._chunk_updates = max(1, _CHUNK_BYTES // (self.members * own.batch * sample_bytes))

    def update(self, fragment: Fragment, number: int) -> Metrics:
        features, timed_out = (
            self.features.encode(fragment.observations, self.feature_dtype),
            fragment.timed_out,
        )
        finals = [leaf[timed_out] for leaf in fragment.final_observations]
        self.replay.add(
            dataclasses.replace(fragment, reward=self._rewards(fragment)),
            [features, *self._raw(fragment.observations)],
            [self.features.encode(finals, self.feature_dtype), *self._raw(finals)],
        )
        self._observe(features[:, :, :-1])
        first, stop = self._updates_before(number), self._updates_before(number + 1)
        if first == stop:
            return {}
        settings = np.stack([self.setting(name) for name in SETTINGS], axis=1, dtype=np.float32)
        settings[:, -1] *= self.actions.width
        if (
            "env.replay_start" in self.state
        ):  # Many updates on a replay that was just emptied would overfit it.
            stored = (self.replay.written - self.replay.start).sum(axis=1)
            settings[stored < self.config.sac.batch, :2] = 0
        totals, weight = np.zeros((self.members, len(METRICS))), np.zeros(self.members)
        for start in range(first, stop, self._chunk_updates):
            batches = self.sample(start, min(self._chunk_updates, stop - start))
            totals += self.optimise(batches, settings)
            weight += self.engine.download(
                batches["outcomes"][..., 2].mean(-1).sum(-1)
            )  # The valid samples' share.
        temperature = np.exp(self.state["parameters"][:, -1])
        return {
            **dict(zip(METRICS, totals.T / weight, strict=True)),
            "temperature": temperature,
        }

    def sample(self, first_update: int, updates: int) -> dict[str, Any]:
        """The batches of some updates, each table [P, updates, batch, ...] on the engine's device."""
        shape = (self.members, updates, self.config.sac.batch)
        batches = self.replay.sample(
            noise.bits(self._batch_keys, first_update * shape[2], updates * shape[2]).reshape(shape)
        )
        if frozen := self._normaliser():
            mean, scale = (self.engine.upload(frozen[name][:, None, None]) for name in ("mean", "scale"))
            for name in ("features", "next_features"):
                batches[name] = normalise(batches[name], mean, scale)
        unit = noise.normal(self._noise_keys, first_update, updates, 2 * shape[2] * self.actions.width)
        for name, part in zip(("noise", "next_noise"), np.split(unit, 2, axis=-1), strict=True):
            batches[name] = self.engine.upload(np.ascontiguousarray(part).reshape(*shape, -1))
        return batches

    def optimise(self, batches: dict[str, Any], settings: np.ndarray) -> np.ndarray:
        """One update of critics, actor and temperature per batch. Returns the summed metrics."""
        if not isinstance(self.engine, FusedEngine):
            from corral.algorithms.sac import losses

            each = losses.single_batches(batches, self.engine.upload(settings))
            return self._run_on_torch(
                functools.partial(losses.step, self.actor, self.critic, trunk=self.trunk), each
            )
        metrics = np.zeros((self.members, len(METRICS)), np.float32)
        networks = (self.actor.sizes, self.critic.sizes, self.actor.activation == "relu")
        # A second thread gains a small update less than the actor, which runs meanwhile, loses by it.
        is_small = self.members * self.config.sac.batch * self.critic.size < _SMALL_UPDATE
        threads = max(self.engine.threads - is_small, 1)
        self.engine.core.sac(
            *networks, *self._trained.values(), *batches.values(), settings, metrics, threads
        )
        return metrics

    def _distribution(self) -> str:
        return "squashed"

    def _acting_parameters(self, number: int) -> np.ndarray:
        warming_up = np.full((self.members, 1), self._steps_before(number) < self.config.sac.warm_up_steps)
        return np.concatenate([self.state["parameters"][:, : self.actor.size], warming_up], axis=1)

    def _steps_before(self, number: int) -> int:
        return number * self.fragment_steps * self.config.envs_per_member

    def _updates_before(self, number: int) -> int:
        return int(
            max(self._steps_before(number) - self.config.sac.warm_up_steps, 0) * self._updates_per_step
        )
