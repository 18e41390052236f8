"""SAC for a population, on either engine."""

import dataclasses
from typing import Any

import numpy as np

from corral.algorithms.sac.columns import Settings, Totals
from corral.algorithms.sac.settings import SACConfig
from corral.errors import ConfigError
from corral.host.data.shared import Arrays
from corral.host.data.tensors import contiguous
from corral.learning.engines import FusedEngine
from corral.learning.learner import Metrics, initial_parameters
from corral.learning.off_policy import OffPolicy
from corral.learning.replay import Outcomes
from corral.policy import noise
from corral.policy.parameters import Mlp
from corral.policy.spec import PolicySpec

_SMALL_UPDATE = 500_000
"""In parameters times samples. Such an update gains less from a second thread than the actor beside it loses."""
_SMALLEST_TEMPERATURE = 1e-30
"""Stands for 0, whose logarithm would look like divergence."""


class SAC(OffPolicy):
    own: SACConfig

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._followed = self.parts.columns("critic", "trunk")
        """What has a target network."""
        self._add_trained(targets=self.state["parameters"][:, self._followed].copy())
        self._noise_keys = self.engine.noise_keys(self._keys(noise.Stream.UPDATE_NOISE))
        if not isinstance(self.engine, FusedEngine):
            from corral.algorithms.sac.losses import Update

            self._step = Update(self.architecture, self.config.extra_loss, self.members, self.team)

    def sample(self, updates: range) -> dict[str, Any]:
        """With the `noise` and `next_noise` from which the actor draws."""
        batches = super().sample(updates)
        shape = (self.members, len(updates), self.batch, self.actions.width)
        unit = noise.normal(
            self._noise_keys, updates.start, len(updates), 2 * self.batch * self.actions.width
        )
        halves = unit.reshape(*shape[:2], 2, *shape[2:])
        batches["noise"] = self.engine.upload(contiguous(halves[:, :, 0]))
        batches["next_noise"] = self.engine.upload(contiguous(halves[:, :, 1]))
        return batches

    def start_from(self, changes: Arrays) -> None:
        super().start_from(changes | {"targets": changes["parameters"][..., self._followed]})

    def _specify(self, common: PolicySpec) -> PolicySpec:
        actions = common.actions()
        if actions.categories:
            raise ConfigError(
                f"SAC needs Box actions, but this env's are {common.action_space['kind']}. Set algo to ppo."
            )
        if not actions.bounded.all():
            entry = np.flatnonzero(~actions.bounded)[0]
            raise ConfigError(
                f"SAC needs finite action bounds, and action[{entry}] lacks one. Set action_bound, or set algo to ppo."
            )
        return dataclasses.replace(
            common,
            distribution="squashed",
            hidden=self.own.hidden,
            critic_hidden=self.own.hidden if self.own.critic_hidden is None else self.own.critic_hidden,
            activation=self.own.activation,
            critics=2,
            critics_read_action=True,
            narrow_pictures=True,
            scalars=("log_temperature",),
        )

    def _initial_parts(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        actor = initial_parameters(self.architecture.actor, generator, None)
        critics = [
            initial_parameters(self.architecture.critic, generator, None) for _ in range(self.policy.critics)
        ]
        return {"actor": actor, "critic": np.concatenate(critics)}

    def _run_updates(self, chunks: list[range], number: int) -> Metrics:
        if self.own.temperature is not None:
            self._fix_temperature()
        engine = self.engine
        settings = engine.upload(np.stack(self._settings(), axis=1, dtype=np.float32))
        totals = engine.zeros((self.members, len(Totals._fields)), "f8")
        valid_updates = engine.zeros((self.members,), "f8")
        for updates in chunks:
            batches = self.sample(updates)
            if isinstance(engine, FusedEngine):
                totals += self._optimise_fused(engine, batches, settings)
            else:
                totals += self._optimise_on_torch(batches, settings, updates.start)
            valid_updates += batches["outcomes"][..., Outcomes._fields.index("valid")].mean(-1).sum(-1)
        if not isinstance(engine, FusedEngine):
            totals = self._finish_on_torch(totals)
            valid_updates = engine.download(self.team.mean(valid_updates))

        metrics = Totals(*totals.T / valid_updates)._asdict()
        if not self.has_own_losses:
            del metrics["extra_loss"]
        return metrics | {"temperature": np.exp(self.part("log_temperature")[:, 0])}

    def _fix_temperature(self) -> None:
        wanted = np.log(np.maximum(self.setting("temperature"), _SMALLEST_TEMPERATURE)).astype(np.float32)
        if not np.array_equal(wanted, self.part("log_temperature")[:, 0]):
            parameters = self.state["parameters"].copy()
            parameters[:, self.parts.columns("log_temperature")] = wanted[:, None]
            self.write_state({"parameters": parameters})

    def _settings(self) -> Settings:
        learns = ~self._too_empty()
        critic_rate = self.setting("critic_learning_rate") * learns
        return Settings(
            actor_rate=self.setting("actor_learning_rate") * learns,
            critic_rate=critic_rate,
            temperature_rate=critic_rate * (self.own.temperature is None),
            gamma=self.setting("gamma"),
            tau=self.setting("tau"),
            reward_scale=self.setting("reward_scale"),
            target_entropy=self.setting("target_entropy").astype(np.float32) * self.actions.width,
        )

    def _optimise_fused(self, engine: FusedEngine, batches: Arrays, settings: np.ndarray) -> np.ndarray:
        """One update of critics, actor and temperature per batch. Returns the `Totals` as a table."""
        actor, critic = self.architecture.actor, self.architecture.critic
        assert isinstance(actor, Mlp) and isinstance(critic, Mlp)
        is_small = self.members * self.batch * critic.size < _SMALL_UPDATE
        totals = np.zeros((self.members, len(Totals._fields)), np.float32)
        engine.core.sac(
            actor=actor.sizes,
            critic=critic.sizes,
            activation=actor.activation,
            **self.trained,
            **batches,
            settings=settings,
            totals=totals,
            threads=max(engine.threads - 1, 1) if is_small else engine.threads,
        )
        return totals

    def _optimise_on_torch(self, batches: dict[str, Any], settings: Any, first_update: int) -> Any:
        """The same on the torch engine."""
        from corral.learning.batches import single_batches

        each = (batch | {"settings": settings} for batch in single_batches(batches))
        return self._run_on_torch(self._step, each, first_update)
