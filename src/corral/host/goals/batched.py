"""Tries the steps of a batched simulator against its goal functions, as `goal_watch` does those of one env."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...data.tensors import to_numpy
from ..batched.layers import Layer
from ..batched.vector import SAME_STEP, final_observations_in, is_one_per_row
from .goal_functions import GoalFunctions
from .goal_watch import GoalCheck, GoalSteps, goals_in


class BatchGoalWatch(Layer):
    """Raises AttributeError if the simulator has no reward function."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self._check = GoalCheck(functools.partial(GoalFunctions.of_simulator, inner))
        self._waiting = np.zeros(inner.rows, bool)
        """Rows whose episode has ended, and which have not been reset yet."""

    def reset(self, seed: int | None, options: Any) -> Any:
        result = self._inner.reset(seed, options)
        self._begin(np.ones(self.rows, bool), result[0])
        return result

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        result = self._inner.reset_rows(mask, options)
        self._begin(mask, result[0])
        return result

    def step(self, actions: Any) -> Any:
        result = observation, reward, terminated, truncated, info = self._inner.step(actions)
        outcomes = [to_numpy(one).ravel() for one in (reward, terminated, truncated)]
        if any(len(one) != self.rows for one in outcomes):
            return result  # The host refuses it.
        earned = np.where(self._waiting, np.nan, outcomes[0])
        steps = GoalSteps(*goals_in(observation), earned, outcomes[1] != 0, outcomes[2] != 0)
        ended = steps.terminated | steps.truncated
        resets_itself = self.autoreset == SAME_STEP
        if resets_itself and ended.any():
            _put_in_finals(steps, ended, info)
        self._check.begin(self._waiting, steps.desired)
        self._check.check(steps)
        self._waiting = ended
        self._begin(ended & resets_itself, observation)
        return result

    def _begin(self, mask: np.ndarray, observation: Any) -> None:
        achieved, desired = goals_in(observation)
        self._waiting = self._waiting & ~mask
        self._check.begin(mask, desired)
        self._check.note_rules(achieved, desired)


def _put_in_finals(steps: GoalSteps, ended: np.ndarray, info: Mapping) -> None:
    """Give the rows that have ended the goals of their final observations. Without those they cannot be tried."""
    given = final_observations_in(info)
    if given is None:
        steps.reward[ended] = np.nan
    elif is_one_per_row(given):
        for row in np.flatnonzero(ended):
            steps.achieved[row], steps.desired[row] = goals_in(given[row])
    else:
        steps.achieved[ended], steps.desired[ended] = (goals[ended] for goals in goals_in(given))
