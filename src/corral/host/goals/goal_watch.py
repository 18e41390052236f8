"""Stops a run with hindsight whose goal functions do not tell what its steps do.

Each step is tried as it is taken. Later the env's rules may have changed, and some faults show only at a success.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, NamedTuple

import numpy as np

from ...data.refusal import Refusal
from ...data.tensors import to_numpy
from ..envs import masking
from .goal_functions import GoalFunctions

WATCH = "watch goals"
"""The operation of `Host.call`."""

_REWARD_TOLERANCE = 1e-3
_ROUNDING = 1e-4
"""An observation may be rounded, which can put a goal on the other side of a threshold."""


def watch(env: Any, *_: Any) -> None:
    GoalWatch(masking.own_env(env))


class GoalWatch:
    """Takes the place of one env's `step` and `reset`. Raises AttributeError if the env has no reward function."""

    def __init__(self, env: Any) -> None:
        self._check = GoalCheck(functools.partial(GoalFunctions.of_env, env))
        self._step, self._reset = env.step, env.reset
        env.step, env.reset = self.step, self.reset

    def reset(self, **arguments: Any) -> Any:
        result = self._reset(**arguments)
        achieved, desired = (goal[None] for goal in goals_in(result[0]))
        self._check.begin(np.ones(1, bool), desired)
        self._check.note_rules(achieved, desired)
        return result

    def step(self, action: Any) -> Any:
        result = observation, reward, terminated, truncated, _ = self._step(action)
        # The host deals with a reward that is not one finite number.
        earned = np.asarray(reward, float).item() if np.size(reward) == 1 else np.nan
        outcomes = np.array([earned]), np.array([bool(terminated)]), np.array([bool(truncated)])
        achieved, desired = goals_in(observation)
        self._check.check(GoalSteps(achieved[None], desired[None], *outcomes))
        return result


class GoalSteps(NamedTuple):
    """A step of each of some envs, as [rows, ...]. One with a value that is not finite is not tried."""

    achieved: np.ndarray
    desired: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class GoalCheck:
    """Compares the steps of some envs with their goal functions, and raises a `Refusal` if they differ."""

    def __init__(self, present_functions: Callable[[], GoalFunctions]) -> None:
        self._present_functions = present_functions
        self._functions = present_functions()
        """As they were when last noted, or when they seemed wrong."""
        self._goals: np.ndarray | None = None
        self._suspicions: dict[int, str] = {}
        """By row, what was wrong with the last step. It is void if the next shows that the goal had moved."""
        self._shows_goals_late = False
        """Whether one has been void. After a time limit there is no next observation to tell."""

    def begin(self, mask: np.ndarray, desired: np.ndarray) -> None:
        """New episodes begin in the rows of a mask, with these goals [rows, ...]."""
        self._goals = desired.copy() if self._goals is None else self._goals
        self._goals[mask] = desired[mask]
        self._suspicions = {row: text for row, text in self._suspicions.items() if not mask[row]}

    def note_rules(self, achieved: np.ndarray, desired: np.ndarray) -> None:
        """Keep the functions as they are now. A stand-in copies the rules when it first reads them, so try a pair."""
        self._functions = self._present_functions()
        for row in np.flatnonzero(_are_finite(achieved, desired))[:1]:
            self._functions(achieved[row][None], desired[row][None])

    def check(self, steps: GoalSteps) -> None:
        before = steps.desired if self._goals is None else self._goals
        self._goals = steps.desired
        has_moved = (steps.desired != before).reshape(len(before), -1).any(axis=1)
        for row, suspicion in self._suspicions.items():
            if not has_moved[row]:
                raise Refusal(suspicion)
            self._shows_goals_late = True
        self._suspicions = self._faults(steps, before)
        is_certain = steps.terminated | has_moved | (steps.truncated & (not self._shows_goals_late))
        for row, suspicion in self._suspicions.items():
            if is_certain[row]:
                raise Refusal(suspicion)

    def _faults(self, steps: GoalSteps, before: np.ndarray) -> dict[int, str]:
        """By row, what is wrong with a step under its goals and the rules, both before and after it."""
        rows = np.flatnonzero(_are_finite(steps.reward, steps.achieved, steps.desired, before))
        if not _differences(self._functions, steps, rows):
            return {}
        earlier, self._functions = self._functions, self._present_functions()
        faults = _differences(self._functions, steps, rows)
        for functions, goals in itertools.product((self._functions, earlier), (steps.desired, before)):
            for nearby in _roundings(steps.achieved, goals):
                other = steps._replace(achieved=nearby, desired=goals)
                faults = {
                    row: faults[row] for row in _differences(functions, other, np.array([*faults], int))
                }
        return faults


def goals_in(observation: Any) -> tuple[np.ndarray, np.ndarray]:
    """Copies of the achieved and the desired goal."""
    return to_numpy(observation["achieved_goal"]).copy(), to_numpy(observation["desired_goal"]).copy()


def _are_finite(*arrays: np.ndarray) -> np.ndarray:
    """[rows] from arrays [rows, ...]."""
    return np.isfinite(np.hstack([one.reshape(len(one), -1) for one in arrays])).all(axis=1)


def _roundings(achieved: np.ndarray, desired: np.ndarray) -> list[np.ndarray]:
    if achieved.dtype.kind != "f":
        return [achieved]
    shift = _ROUNDING * (desired - achieved)
    return [achieved, achieved + shift, achieved - shift]


def _differences(functions: GoalFunctions, steps: GoalSteps, rows: np.ndarray) -> dict[int, str]:
    """For those of the rows in which the functions differ from the step, how they do.

    A step may terminate for other causes than its goal.
    """
    if not len(rows):
        return {}
    achieved, desired, earned, terminated, _ = (array[rows] for array in steps)
    rewards, terminations = functions(achieved, desired)
    found = {}
    for place in () if terminations is None else np.flatnonzero(terminations & ~terminated):
        found[rows[place]] = (
            f"compute_terminated is true for the achieved goal {achieved[place]} and the desired goal "
            f"{desired[place]} of a step that did not terminate. So relabelled episodes would end where real ones "
            "go on. Make the two agree."
        )
    for place in np.flatnonzero(abs(rewards - earned) > _REWARD_TOLERANCE * np.maximum(abs(earned), 1)):
        found[rows[place]] = (
            f"A step earned {earned[place]:g}, but compute_reward gives {rewards[place]:g} for its achieved goal "
            f"{achieved[place]} and its desired goal {desired[place]}. So hindsight would teach another task than "
            "the real one. Let compute_reward give the whole reward from the goals alone, in any wrapper that "
            "changes it too, or leave hindsight out."
        )
    return found
