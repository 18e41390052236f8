"""Runs a `corral.Algorithm` that learns from replay. Importing it needs no torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from corral.algorithms.own.learner import AgentLearner
from corral.data.shared import Arrays
from corral.data.tensors import library_of, loaded_torch, to_numpy
from corral.learning.experience import TRANSITION_FIELDS
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics, StepSize
from corral.learning.off_policy import FromReplay
from corral.learning.spare_time import SpareTime

_SMALL_UPDATE = 5_000_000
"""In parameters times samples. Such an update gains less from one more thread than the actor beside it loses."""


class ReplayLearner(AgentLearner):
    """Runs an algorithm that learns from replay."""

    experience: FromReplay
    batch_fields: tuple[str, ...] = (*TRANSITION_FIELDS, "weight")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._spare_time = SpareTime()
        if self.is_built_in:
            return
        if self.members * self.algorithm.batch * self.parts.size < _SMALL_UPDATE and not self.config.threads:
            self.engine.threads = max(self.engine.threads - 1, 1)
        if self._step.findings.prioritises:
            self.experience.use_priorities(self._account)
            self._step.priorities = loaded_torch().zeros(
                self.members, self.experience.batch, device=self.engine.device
            )

    def update(self, fragment: Fragment, number: int) -> Metrics:
        self._new_priorities: list[Any] = []
        """[P, updates, B] each, for the batches of this fragment so far."""
        self.experience.store(fragment)
        chunks = self.experience.due(number, self._spare_time.affordable_updates())
        with self._spare_time.timing(sum(map(len, chunks))):
            metrics = self._run_updates(chunks, number) if chunks else {}
        if self.experience.priorities and self._new_priorities:
            joined = library_of(self._new_priorities[0]).concatenate(self._new_priorities, axis=1)
            self.experience.priorities.assign(to_numpy(joined))
        return self.experience.in_env_units(metrics)

    def step_size(self) -> StepSize:
        return StepSize(self.members * self.experience.batch, self.parts.size)

    def _run_updates(self, chunks: list[range], number: int) -> Metrics:
        return self._means(self._descend_on(chunks, number))

    def _descend_on(self, chunks: list[range], number: int) -> Any:
        totals: list[Any] = []
        for chunk in chunks:
            sampled = self._sample(chunk)
            if not totals:
                self._allow_for_own_rewards(sampled, number)
                constants = self._constants(number, self._rate_share(number))
            totals.append(self._descend(self._batches(sampled), chunk.start, constants))
        return loaded_torch().stack(totals).sum(dim=0)

    def _allow_for_own_rewards(self, sampled: Any, number: int) -> None:
        """A scale that followed the env's rewards alone would be huge where those are all 0, as in a sparse task."""
        if not (self.experience.normalises_returns and self._agent.has_method("rewards")):
            return
        batch: Any = {name: table[:, 0] for name, table in sampled.items()} | self._constants(number, 1)
        with self._seeded_for_signals(number):
            change = self._step.losses.reward_change(self._torch_optimiser().state, batch)
        self.experience.allow_for_rewards(self.engine.download(change))

    def _constants(self, number: int, rate_share: Any) -> Arrays:
        return super()._constants(number, rate_share) | {"reward_scale": self.experience.batch_reward_scale()}

    def _sample(self, updates: range) -> Arrays:
        return self.experience.sample(updates)

    def _batches(self, sampled: Any) -> Iterator[Any]:
        from corral.learning.batches import single_batches

        for batch in single_batches(sampled):
            yield batch
            if self._step.priorities is not None:  # By now the step on that batch has been taken.
                self._new_priorities.append(self._step.priorities[:, None].clone())

    def _rate_share(self, number: int) -> np.ndarray:
        """[P] what the learning rates are multiplied by after the `number`th fragment."""
        is_linear = self.algorithm.learning_rate_schedule == "linear"
        return ~self.experience.too_empty() * (1 - self.progress(number) if is_linear else 1)
