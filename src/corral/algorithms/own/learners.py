"""The learners that run a `corral.Algorithm`: one on fragments, and one on replay."""

import dataclasses
import difflib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from corral.algorithms.own.settings import FromFragmentsConfig, FromReplayConfig
from corral.algorithms.own.step import GradientStep
from corral.config.networks import ENCODERS
from corral.data.shared import Arrays
from corral.data.tensors import library_of, to_numpy
from corral.errors import ConfigError
from corral.learning.batches import FROM_FRAGMENTS, FROM_REPLAY, minibatches, single_batches
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.learning.off_policy import FromReplay
from corral.learning.on_policy import FromFragments
from corral.learning.optimisers import Trainable
from corral.learning.policy_learner import PolicyLearner
from corral.policy.acting import Weights
from corral.policy.architecture import Architecture
from corral.policy.spec import PolicySpec
from corral.policy.torch.agent import StackedAgent
from corral.policy.torch.networks import Padding, Tensors

_SMALL_UPDATE = 5_000_000
"""In parameters times samples. Such an update gains less from one more thread than the actor beside it loses."""


class AgentLearner(PolicyLearner):
    """What the two learners below share."""

    batch_fields: tuple[str, ...]
    has_own_losses = True

    def __init__(self, algorithm: Any, *arguments: Any) -> None:
        self._algorithm_class = algorithm
        super().__init__(*arguments)
        upload = functools.partial(torch.as_tensor, device=self.engine.device)
        self.fixed_settings = frozenset(self._agent.read_in_build & {*self.policy.member_settings})
        self._require_alike_in_build()
        settings = upload(self._settings_table(0))
        self._step = GradientStep(
            self.architecture,
            self.batch_fields,
            settings,
            upload(self.state["parameters"]),
            self.process_group,
        )
        self._add_trained(optimiser_steps=np.zeros((self.members, len(self._step.trained)), np.int64))
        self._refuse_misspelt_rates()

    def _refuse_misspelt_rates(self) -> None:
        """Refuse a setting `NAME_learning_rate` whose NAME is nearly, but not quite, a network's.

        A rate that is far from every network's name may be for the algorithm's own use.
        """
        for name in self.policy.member_settings:
            network, suffix, _ = name.partition("_learning_rate")
            is_unknown = suffix and network not in self._agent.parts.sizes
            if is_unknown and (nearest := difflib.get_close_matches(network, self._step.trained, 1, 0.75)):
                problem = f"has {name}, but there is no network {network}"
                raise self._agent.mistake(
                    "defaults", f"{problem}. Did you mean {nearest[0]}{suffix}? If not, rename it"
                )

    @property
    def _agent(self) -> StackedAgent:
        assert self.architecture.agent is not None
        return self.architecture.agent

    @property
    def never_waits(self) -> bool:
        return self._step.is_stackable and self.policy.encoder in ENCODERS

    def weights(self, number: int) -> Weights:
        return super().weights(number) | {"settings": self._settings_table(number)}

    def start_from(self, changes: Arrays) -> None:
        parameters = changes["parameters"].copy()
        for target, network in self._step.followed.items():
            parameters[..., self.parts.columns(target)] = parameters[..., self.parts.columns(network)]
        super().start_from(changes | {"parameters": parameters})

    def _specify(self, common: PolicySpec) -> PolicySpec:
        algorithm = self.config.algorithm
        tunables = algorithm.tunables()
        shared = {field.name: getattr(algorithm, field.name) for field in dataclasses.fields(algorithm)}
        spec = dataclasses.replace(
            common,
            algorithm=self._algorithm_class,
            algorithm_settings=shared | {name: float(np.ravel(value)[0]) for name, value in tunables.items()},
            member_settings=tuple(tunables),
            narrow_pictures=self._algorithm_class.learns_from == "replay" and not common.actions().categories,
        )
        agent = Architecture(spec, self.engine.device).agent
        assert agent is not None
        return dataclasses.replace(spec, distribution=agent.distribution_name())

    def _initial_parts(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        flat, parts = self._agent.initial(generator), self._agent.parts
        return {name: flat[parts.columns(name)] for name in parts.sizes}

    def _optimised(self) -> Arrays:
        """Each network is a view of its own, so that a step touches only those that it changes."""
        views = {
            f"{name}.{array}": self.state[array][:, self.parts.columns(name)]
            for name in self.parts.sizes
            for array in (Trainable._fields if name in self._step.trained else ("parameters",))
        }
        for column, name in enumerate(self._step.trained):
            views[f"{name}.optimiser_steps"] = self.state["optimiser_steps"][:, column]
        return views

    def _progress(self, number: int) -> float:
        """The share of the run that is done before the `number`th fragment."""
        return min(self._steps_before(number) / self.config.steps, 1)

    def _settings_table(self, number: int) -> np.ndarray:
        """[P, settings + 1] for the `number`th fragment. The last column is the run's progress."""
        progress = np.full(self.members, self._progress(number))
        return np.stack([*map(self.setting, self.policy.member_settings), progress], axis=1, dtype=np.float32)

    def _constants(self, number: int, rate_share: Any) -> Tensors:
        """What all batches after the `number`th fragment share, with the learning rates times `rate_share`."""
        known = self.policy.member_settings
        names = [f"{network}_learning_rate" for network in self._step.trained]
        rates = [self.setting(name if name in known else "learning_rate") * rate_share for name in names]
        constants = {
            "settings": self._settings_table(number),
            "rates": np.stack(rates, axis=1, dtype=np.float32),
        }
        if "max_gradient_norm" in known:
            constants["limit"] = self.setting("max_gradient_norm").astype(np.float32)
        return {name: self.engine.upload(table) for name, table in constants.items()}

    def _descend(self, batches: Iterable[Tensors], first_step: int, constants: Tensors) -> torch.Tensor:
        """Take a gradient step on each batch. Returns the summed metrics."""
        whole = (
            {**batch, **constants, "turn": self._step.turn(step)}
            for step, batch in enumerate(batches, first_step)
        )
        return self._run_on_torch(self._step, whole, first_step)

    def _means(self, totals: torch.Tensor) -> Metrics:
        sums, counts = np.split(self._finish_on_torch(totals).astype(float), 2, axis=1)
        return dict(zip(self._step.metric_names, (sums / counts).T, strict=True))

    def _require_alike_in_build(self) -> None:
        """Refuse members that differ, now or later, in a setting that `build` has read."""
        config = self.config
        scheduled = {name for entry in config.schedule for name in entry}
        for name in sorted(self.fixed_settings):
            if name in config.search or name in scheduled or np.ptp(self.setting(name)):
                raise ConfigError(
                    f"{self._algorithm_class.__name__}.build reads {name}, so it is the same for all members for the "
                    "whole run. Give it one value, or read it in act and loss instead."
                )


class FragmentsLearner(AgentLearner):
    """Runs an algorithm that learns from fragments, in epochs of shuffled minibatches."""

    algorithm: FromFragmentsConfig
    experience: FromFragments
    batch_fields = FROM_FRAGMENTS

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.experience.keeps_transitions = True
        self._number = 0

    def update(self, fragment: Fragment, number: int) -> Metrics:
        self._number = number
        batch = self.experience.prepare(fragment, self._values)
        upload = self.engine.upload
        order = upload(
            self.experience.shuffled(number, self.algorithm.epochs, self.experience.samples)
        ).long()
        tables = {name: upload(table) for name, table in batch.tables.items()}
        minibatch = self.process_group.part_of(self.algorithm.minibatch)
        share = self.experience.remaining_share(self._steps_before(number))
        each = minibatches(tables, order, minibatch)
        metrics = self._means(
            self._descend(each, number * self.gradient_steps(), self._constants(number, share))
        )
        metrics["learning_rate"] = self.setting("learning_rate") * share
        return metrics | ({"explained_variance": batch.explained_variance} if self._agent.has_value else {})

    def gradient_steps(self) -> int:
        return self.algorithm.epochs * math.ceil(
            self.experience.samples / self.process_group.part_of(self.algorithm.minibatch)
        )

    def _values(self, inputs: Any, members: np.ndarray) -> Any:
        if not (self._agent.has_value and len(members)):
            return np.zeros(len(members), np.float32)
        upload = self.engine.upload
        padding = Padding(members, self.members, self.engine.device)
        parameters = upload(self.state["parameters"][:, self.architecture.acting_columns])
        settings = upload(self._settings_table(self._number))
        with torch.no_grad():
            return padding.rows(self._agent.values(parameters, settings, padding.pad(inputs)))


class ReplayLearner(AgentLearner):
    """Runs an algorithm that learns from replay."""

    algorithm: FromReplayConfig
    experience: FromReplay
    batch_fields = (*FROM_REPLAY, "weight")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.members * self.algorithm.batch * self.parts.size < _SMALL_UPDATE and not self.config.threads:
            self.engine.threads = max(self.engine.threads - 1, 1)
        if self._step.prioritises:
            self.experience.use_priorities(self._account)
            self._step.priorities = torch.zeros(
                self.members, self.experience.batch, device=self.engine.device
            )

    def update(self, fragment: Fragment, number: int) -> Metrics:
        self._new_priorities: list[Any] = []
        """[P, updates, B] each, for the batches of this fragment so far."""
        self.experience.store(fragment)
        chunks = self.experience.due(number)
        metrics = self._run_updates(chunks, number) if chunks else {}
        if self.experience.priorities and self._new_priorities:
            joined = library_of(self._new_priorities[0]).concatenate(self._new_priorities, axis=1)
            self.experience.priorities.assign(to_numpy(joined))
        return self.experience.in_env_units(metrics)

    def step_work(self) -> int:
        return self.members * self.experience.batch * self.parts.size

    def _run_updates(self, chunks: list[range], number: int) -> Metrics:
        constants = self._constants(number, self._rate_share(number))
        totals = [self._descend(self._batches(one), one.start, constants) for one in chunks]
        return self._means(torch.stack(totals).sum(dim=0))

    def _batches(self, updates: range) -> Iterator[Tensors]:
        for batch in single_batches(self.experience.sample(updates)):
            yield batch
            if self._step.priorities is not None:  # By now the step on that batch has been taken.
                self._new_priorities.append(self._step.priorities[:, None].clone())

    def _rate_share(self, number: int) -> np.ndarray:
        """[P] what the learning rates are multiplied by after the `number`th fragment."""
        is_linear = self.algorithm.learning_rate_schedule == "linear"
        return ~self.experience.too_empty() * (1 - self._progress(number) if is_linear else 1)
