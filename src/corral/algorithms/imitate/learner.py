"""Imitation for a population: each fragment is turned into a lesson, which is learned in epochs of minibatches."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from corral.algorithms.imitate.demonstrations import Demonstrator
from corral.algorithms.imitate.teacher import Teacher
from corral.algorithms.own.actor_critic import ActorCriticLearner
from corral.data.shared import Arrays
from corral.learning.engines import FusedEngine
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.policy.spec import PolicySpec


class KernelSettings(NamedTuple):
    """The columns of a table [P, columns], in the order that the kernel has them."""

    learning_rate: Any
    max_gradient_norm: Any


class KernelTotals(NamedTuple):
    """The same for the sums over those of an update's minibatches that had a valid sample."""

    imitation_loss: Any
    value_loss: Any
    action_error: Any
    agreement: Any
    minibatches: Any


class ImitationLearner(ActorCriticLearner):
    """Its config's `teacher` is the policy itself, and no longer a folder."""

    built_in = "corral.algorithms.imitate.algorithm:Imitation"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        config = self.config
        self._teacher = None if config.teacher is None else Teacher(config.teacher.trained, self)
        if config.demonstrations is not None:
            self._demonstrator = Demonstrator(config.demonstrations, self, self._account)

    def update(self, fragment: Fragment, number: int) -> Metrics:
        if self._teacher:
            lesson = self._teacher.lesson(fragment)
        else:
            lesson = self._demonstrator.lesson(fragment, number, self.weights(number))
        return {name: values for name, values in super().update(lesson, number).items() if name != "loss"}

    def forget_episodes(self) -> None:
        if self._teacher:  # The demonstrations' episodes go on.
            super().forget_episodes()
            self._teacher.forget_episodes()

    def _optimise(self, tables: Arrays, order: Any, number: int, filled: Any) -> Metrics:
        if not isinstance(self.engine, FusedEngine):
            return super()._optimise(tables, order, number, filled)
        actions, is_limited = self.actions, self.algorithm.max_gradient_norm is not None
        settings = KernelSettings(
            learning_rate=self.setting("learning_rate") * self._rate_share(number),
            max_gradient_norm=self.setting("max_gradient_norm")
            if is_limited
            else np.full(self.members, np.inf),
        )
        table = np.zeros((self.members, len(KernelTotals._fields)), np.float32)
        self.engine.core.imitate(
            **self._kernel_arguments(self.engine, tables, order),
            is_bounded=not actions.categories and bool(actions.bounded.all()),
            settings=np.stack(settings, axis=1, dtype=np.float32),
            totals=table,
        )
        totals = KernelTotals(*table.T.astype(float))
        sums = {"action_error": totals.action_error} if actions.continuous else {}
        if actions.categories:
            sums["agreement"] = totals.agreement
        sums |= {"imitation_loss": totals.imitation_loss, "value_loss": totals.value_loss}
        with np.errstate(invalid="ignore"):
            return {name: total / totals.minibatches for name, total in sums.items()}

    def _declare(self, common: PolicySpec) -> PolicySpec:
        return dataclasses.replace(super()._declare(common), is_student=True)
