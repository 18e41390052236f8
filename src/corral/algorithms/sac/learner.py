"""SAC for a population, on either engine."""

import dataclasses
from typing import Any

import numpy as np

from corral.algorithms.sac.columns import Settings, Totals
from corral.algorithms.sac.settings import SACConfig
from corral.data.shared import Arrays
from corral.data.spaces import leaves
from corral.data.tensors import contiguous
from corral.errors import ConfigError, warn
from corral.learning.engines import FusedEngine
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.learning.off_policy import FromReplay
from corral.learning.policy_learner import PolicyLearner, initial_parameters
from corral.learning.replay import Outcomes
from corral.policy import noise
from corral.policy.normaliser import VALUE_LIMIT
from corral.policy.parameters import Mlp
from corral.policy.spec import PolicySpec

_SMALLEST_TEMPERATURE = 1e-30
"""Stands for 0, whose logarithm would look like divergence."""


class SAC(PolicyLearner):
    algorithm: SACConfig
    experience: FromReplay

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._followed = self.parts.columns("critic", "trunk")
        """What has a target network."""
        self._add_trained(targets=self.state["parameters"][:, self._followed].copy())
        self._noise_keys = self.engine.noise_keys(self.experience.keys(noise.Stream.UPDATE_NOISE))
        if not isinstance(self.engine, FusedEngine):
            from corral.algorithms.sac.losses import Update

            self._step = Update(
                self.architecture,
                self.config.extra_loss,
                self.members,
                self.process_group,
                self.algorithm.policy_delay,
            )

    def update(self, fragment: Fragment, number: int) -> Metrics:
        self.experience.store(fragment)
        chunks = self.experience.due(number)
        return self._run_updates(chunks) if chunks else {}

    def step_work(self) -> int:
        return self.members * self.experience.batch * self.parts.size

    def sample(self, updates: range) -> dict[str, Any]:
        """The batches of some updates, with the `noise` and `next_noise` from which the actor draws."""
        batches = self.experience.sample(updates)
        shape = (self.members, len(updates), self.experience.batch, self.actions.width)
        unit = noise.normal(
            self._noise_keys, updates.start, len(updates), 2 * self.experience.batch * self.actions.width
        )
        halves = unit.reshape(*shape[:2], 2, *shape[2:])
        batches["noise"] = self.engine.upload(contiguous(halves[:, :, 0]))
        batches["next_noise"] = self.engine.upload(contiguous(halves[:, :, 1]))
        return batches

    def start_from(self, changes: Arrays) -> None:
        super().start_from(changes | {"targets": changes["parameters"][..., self._followed]})

    def _specify(self, common: PolicySpec) -> PolicySpec:
        self.algorithm.require_returns_within_atoms()
        actions = common.actions()
        if actions.categories:
            choice = next(leaf for leaf in leaves(common.action_space) if leaf.space["kind"] != "Box")
            subject = f"{choice.label('action')} is" if choice.path else "this env's are"
            raise ConfigError(
                f"SAC needs Box actions, but {subject} {choice.space['kind']}. Set algo to ppo."
            )
        if not actions.bounded.all():
            entry = np.flatnonzero(~actions.bounded)[0]
            raise ConfigError(
                f"SAC needs finite action bounds, and action[{entry}] lacks one. Set action_bound, or set algo to ppo."
            )
        critic_hidden = self.algorithm.critic_hidden
        return dataclasses.replace(
            common,
            distribution="squashed",
            hidden=self.algorithm.hidden,
            critic_hidden=self.algorithm.hidden if critic_hidden is None else critic_hidden,
            activation=self.algorithm.activation,
            normalises_layers=self.algorithm.normalise_layers,
            critics=2,
            critic_outputs=self.algorithm.critic_atoms,
            critics_read_action=True,
            narrow_pictures=True,
            scalars=("log_temperature",),
        )

    def _initial_parts(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        actor = initial_parameters(self.architecture.actor, generator, None)
        critics = [
            initial_parameters(self.architecture.critic, generator, None) for _ in range(self.policy.critics)
        ]
        log_temperature = np.log([self.algorithm.initial_temperature])
        return {"actor": actor, "critic": np.concatenate(critics), "log_temperature": log_temperature}

    def _run_updates(self, chunks: list[range]) -> Metrics:
        if self.algorithm.temperature is not None:
            self._fix_temperature()
        engine = self.engine
        delay = self.algorithm.policy_delay
        settings = engine.upload(np.stack(self._settings(), axis=1, dtype=np.float32))
        totals = engine.zeros((self.members, len(Totals._fields)), "f8")
        # One table, so that it leaves the device at once. An update counts by its share of valid samples.
        valid_updates = engine.zeros((self.members, 2), "f8")
        critic_updates, actor_updates = valid_updates.T
        for updates in chunks:
            batches = self.sample(updates)
            if isinstance(engine, FusedEngine):
                totals += self._optimise_fused(engine, batches, settings, updates.start)
            else:
                totals += self._optimise_on_torch(batches, settings, updates.start)
            valid = Outcomes.of(batches["outcomes"]).valid.mean(-1)
            critic_updates += valid.sum(-1)
            actor_updates += valid[:, -updates.start % delay :: delay].sum(-1)
        if not isinstance(engine, FusedEngine):
            totals = self._finish_on_torch(totals)
            critic_updates, actor_updates = engine.download(self.process_group.mean(valid_updates)).T
        sums = Totals(*totals.T)._asdict()
        if not self.has_own_losses:
            del sums["extra_loss"]
        metrics = {"critic_loss": sums.pop("critic_loss") / critic_updates}
        if actor_updates.any():
            metrics |= {name: total / actor_updates for name, total in sums.items()}
        return metrics | {"temperature": np.exp(self.part("log_temperature")[:, 0])}

    def _fix_temperature(self) -> None:
        wanted = np.log(np.maximum(self.setting("temperature"), _SMALLEST_TEMPERATURE)).astype(np.float32)
        if not np.array_equal(wanted, self.part("log_temperature")[:, 0]):
            parameters = self.state["parameters"].copy()
            parameters[:, self.parts.columns("log_temperature")] = wanted[:, None]
            self.write_state({"parameters": parameters})

    def _settings(self) -> Settings:
        learns = ~self.experience.too_empty()
        critic_rate = self.setting("critic_learning_rate") * learns
        is_scaled_up = (self.setting("reward_scale") > 1).any()  # As PBT may make it.
        if is_scaled_up and self.algorithm.critic_atoms > 1:
            warn(
                "sac.reward_scale is now over 1, so critics with sac.critic_atoms clip the largest returns. Lower it."
            )
        return Settings(
            actor_rate=self.setting("actor_learning_rate") * learns,
            critic_rate=critic_rate,
            temperature_rate=critic_rate * (self.algorithm.temperature is None),
            gamma=self.setting("gamma"),
            tau=self.setting("tau"),
            reward_scale=self.setting("reward_scale") * self.experience.return_scale,
            target_entropy=self.setting("target_entropy").astype(np.float32) * self.actions.width,
        )

    def _optimise_fused(
        self, engine: FusedEngine, batches: Arrays, settings: np.ndarray, first_update: int
    ) -> np.ndarray:
        """One update of critics, actor and temperature per batch. Returns the `Totals` as a table."""
        actor, critic = self.architecture.actor, self.architecture.critic
        assert isinstance(actor, Mlp) and isinstance(critic, Mlp)
        totals = np.zeros((self.members, len(Totals._fields)), np.float32)
        engine.core.sac(
            actor=actor.sizes,
            critic=critic.sizes,
            activation=actor.activation,
            normalises_layers=actor.normalises_layers,
            value_limit=VALUE_LIMIT,
            first_update=first_update,
            policy_delay=self.algorithm.policy_delay,
            **self.trained,
            **batches,
            settings=settings,
            totals=totals,
            threads=engine.threads_for(
                self.members, self.experience.batch, self.parts.size, beside_actors=True
            ),
        )
        return totals

    def _optimise_on_torch(self, batches: dict[str, Any], settings: Any, first_update: int) -> Any:
        """The same on the torch engine."""
        from corral.learning.batches import single_batches

        each = (
            batch | {"settings": settings, "trains_actor": number % self.algorithm.policy_delay == 0}
            for number, batch in enumerate(single_batches(batches), first_update)
        )
        return self._run_on_torch(self._step, each, first_update)
