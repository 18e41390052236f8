"""PPO and APPO for a population: epochs of minibatches over a fragment, on either engine."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.algorithms.ppo.columns import Settings, Totals
from corral.algorithms.ppo.settings import PPOConfig, splits_into
from corral.data.shared import Arrays
from corral.errors import ConfigError
from corral.learning.actor_critic import ActorCritic
from corral.learning.engines import FusedEngine
from corral.learning.fragment import Fragment
from corral.learning.learner import SETTING, Metrics
from corral.policy.parameters import Mlp

_KL_TOLERANCE = 1.5
"""A minibatch's KL is noisy, so an update ends only at this many times `target_kl`."""
_MEANS_OVER_SAMPLES = ("policy_loss", "value_loss", "entropy", "approximate_kl", "clip_fraction")
"""The engines count padding as 0 in these."""


class PPO(ActorCritic):
    algorithm: PPOConfig

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        algorithm = self.algorithm
        self.experience.normalises_advantages = True
        self._require_even_minibatches()
        self._fit_to(self.experience.samples)

        self._options = {name for name in ("value_clip", "target_kl") if getattr(algorithm, name) is not None}
        if "target_kl" in self._options:
            self._add_trained(stopped=np.zeros(self.members, bool))
        if algorithm.learning_rate_schedule == "adaptive":
            self._options.add("desired_kl")
            self._add_trained(adapted_rate=self.setting("learning_rate").astype(np.float32))
        has_one_step = self._minibatch >= self.experience.samples and self.setting("epochs").max() == 1
        if has_one_step and self._options & {"target_kl", "desired_kl"}:
            raise ConfigError(
                "An update has only one gradient step, so there is no KL for target_kl or the adaptive schedule "
                f"to go by. Raise {algorithm.prefix}epochs or {algorithm.prefix}minibatches."
            )
        if not isinstance(self.engine, FusedEngine):
            from corral.algorithms.ppo import losses

            networks = self._torch_networks(self.experience.sequence_steps)
            self._step = functools.partial(losses.step, networks, self.process_group, tuple(self._options))

    def update(self, fragment: Fragment, number: int) -> Metrics:
        samples = math.prod(fragment.reward.shape[1:])
        self._fit_to(samples)
        settings = self._settings(number, fragment.filled)
        order = self.experience.shuffled(number, int(settings.epochs.max()), samples)
        batch = self.prepare(fragment)
        table = np.stack(settings, axis=1).astype(np.float32)
        if isinstance(self.engine, FusedEngine):
            totals = self._optimise_fused(self.engine, batch.tables, order, table)
        else:
            totals = self._optimise_on_torch(batch.tables, order, table, number)

        metrics = Totals(*totals.T.astype(float))._asdict()
        minibatches = metrics.pop("minibatches")
        if not self.has_own_losses:
            del metrics["extra_loss"]
        metrics = {name: total / minibatches for name, total in metrics.items()}
        metrics |= {name: metrics[name] / fragment.filled for name in _MEANS_OVER_SAMPLES}
        if "target_kl" in self._options:
            metrics["minibatches"] = minibatches
        metrics["learning_rate"] = self.state.get("adapted_rate", settings.learning_rate).copy()
        return metrics | {"explained_variance": batch.explained_variance} | self._deviation_metrics()

    def gradient_steps(self) -> int:
        return int(self.setting("epochs").max()) * math.ceil(self.experience.samples / self._minibatch)

    def step_work(self) -> int:
        return self.members * min(self._minibatch, self.experience.samples) * self.parts.size

    def change_members(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        """A learning rate that follows the KL starts again from a new setting."""
        key = f"{SETTING}learning_rate"
        if "desired_kl" in self._options:
            restarted = {
                member: {**change, "adapted_rate": change[key]}
                for member, change in changes.items()
                if key in change and ("adapted_rate" not in change or change[key] != self.state[key][member])
            }
            changes = {**changes, **restarted}
        super().change_members(changes)

    def _fit_to(self, samples: int) -> None:
        """Size the minibatches for so many samples of each member. A game's moves differ in number each time."""
        algorithm = self.algorithm
        if algorithm.minibatches is None:
            sequences = max(
                self.process_group.part_of(algorithm.minibatch) // self.experience.sequence_steps, 1
            )
        else:
            sequences = math.ceil(samples // self.experience.sequence_steps / algorithm.minibatches)
        self._minibatch = sequences * self.experience.sequence_steps

    def _require_even_minibatches(self) -> None:
        algorithm = self.algorithm
        sequences = self.experience.samples // self.experience.sequence_steps
        if algorithm.minibatches is not None and not splits_into(sequences, algorithm.minibatches):
            unit = "sequences" if self.experience.sequence_steps > 1 else "samples"
            raise ConfigError(
                f"{algorithm.prefix}minibatches is {algorithm.minibatches}, but a member's {sequences:,} {unit} "
                "do not make that many. Choose a number that divides them."
            )

    def _settings(self, number: int, filled: np.ndarray | float) -> Settings:
        """The members' settings for the `number`th update.

        Padding thins a minibatch's KL out to the share that is `filled`, so the limits on it follow.
        """

        def optional(name: str) -> np.ndarray:
            return self.setting(name) if name in self._options else np.full(self.members, np.inf)

        desired_kl = self.algorithm.desired_kl if "desired_kl" in self._options else 0.0
        return Settings(
            learning_rate=self.setting("learning_rate")
            * self.experience.remaining_share(self._steps_before(number)),
            clip=self.setting("clip"),
            value_weight=self.setting("value_weight"),
            entropy_weight=self.setting("entropy_weight"),
            max_gradient_norm=self.setting("max_gradient_norm"),
            epochs=self.setting("epochs"),
            value_clip=optional("value_clip"),
            kl_limit=_KL_TOLERANCE * optional("target_kl") * filled,
            desired_kl=np.full(self.members, desired_kl) * filled,
        )

    def _optimise_fused(
        self, engine: FusedEngine, tables: Arrays, order: np.ndarray, settings: np.ndarray
    ) -> np.ndarray:
        """One gradient step per minibatch of `order` [P, epochs, n]. Returns the `Totals` as a table."""
        actor, critic = self.architecture.actor, self.architecture.critic
        assert isinstance(actor, Mlp) and isinstance(critic, Mlp)
        totals = np.zeros((self.members, len(Totals._fields)), np.float32)
        threads = engine.threads_for(self.members, self._minibatch, self.parts.size)
        engine.core.ppo(
            actor=actor.sizes,
            critic=critic.sizes,
            activation=actor.activation,
            categories=self.actions.categories,
            parameters=self.state["parameters"],
            first_moments=self.state["first_moments"],
            second_moments=self.state["second_moments"],
            optimiser_steps=self.state["optimiser_steps"],
            adapted_rate=self.state.get("adapted_rate", np.zeros(self.members, np.float32)),
            features=tables["features"],
            actions=tables["actions"],
            masks=tables["mask"].astype(np.float32) if "mask" in tables else None,
            samples=tables["samples"],
            order=order,
            minibatch=self._minibatch,
            settings=settings,
            totals=totals,
            # A member's threads wait for each other, which is slow while actors hold the cores.
            threads=min(threads, self.members) if self.overlaps else threads,
        )
        return totals

    def _optimise_on_torch(
        self, tables: Arrays, order: np.ndarray, settings: np.ndarray, number: int
    ) -> np.ndarray:
        """The same on the torch engine."""
        from corral.learning.batches import minibatches

        if "target_kl" in self._options and self.state["stopped"].any():
            self.write_state({"stopped": np.zeros(self.members, bool)})
        upload = self.engine.upload
        on_device = {name: upload(table) for name, table in tables.items()}
        constants = {"settings": upload(settings)}
        yes, no = upload(np.array([True, False])).split(1)
        batches = (
            batch | constants | {"is_first": no if index else yes}
            for index, batch in enumerate(minibatches(on_device, upload(order).long(), self._minibatch))
        )
        return self._finish_on_torch(self._run_on_torch(self._step, batches, number))


class APPO(PPO):
    """PPO on fragments collected during the update before.

    V-trace corrects the targets and advantages for the lag. The ratio is then clipped around the weights that
    the update starts from, and not the older ones that acted (Hilton et al. 2022), so the lag uses up none of it.
    """

    overlaps = True
    corrects_lag = True

    def update(self, fragment: Fragment, number: int) -> Metrics:
        lag = np.full(self.members, number - fragment.version)
        return {**super().update(fragment, number), "policy_lag": lag}
