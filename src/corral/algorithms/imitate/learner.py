"""Imitation for a population: each fragment is turned into a lesson, which is learned in epochs of minibatches."""

import dataclasses
from typing import Any

from corral.algorithms.imitate.demonstrations import Demonstrator
from corral.algorithms.imitate.teacher import Teacher
from corral.algorithms.own.actor_critic import ActorCriticLearner
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.policy.spec import PolicySpec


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

    def _declare(self, common: PolicySpec) -> PolicySpec:
        return dataclasses.replace(super()._declare(common), is_student=True)
