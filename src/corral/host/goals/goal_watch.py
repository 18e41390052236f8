"""Stops a run with hindsight whose goal functions do not tell what its steps do.

Each step is tried as it is taken. Later the env's rules may have changed, and some faults show only at a success.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...data.refusal import Refusal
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
        self._env = env
        self._functions = GoalFunctions(env)
        """As they were when last renewed: at a reset, or when they seemed wrong."""
        self._goal: np.ndarray | None = None
        self._suspicion: str | None = None
        """What was wrong with the last step. It is void if the next observation shows that the goal had moved."""
        self._shows_goals_late = False
        """Whether one has been void. After a time limit there is no next observation to tell."""
        self._step, self._reset = env.step, env.reset
        env.step, env.reset = self.step, self.reset

    def reset(self, **arguments: Any) -> Any:
        result = self._reset(**arguments)
        achieved, goal = _goals_in(result[0])
        self._goal, self._suspicion = goal, None
        self._functions = GoalFunctions(self._env)
        if _are_finite(achieved, goal):
            self._functions(
                achieved[None], goal[None]
            )  # A stand-in copies the rules when it first reads them.
        return result

    def step(self, action: Any) -> Any:
        result = observation, reward, terminated, truncated, _ = self._step(action)
        achieved, goal = _goals_in(observation)
        has_moved = self._goal is not None and not np.array_equal(goal, self._goal)
        if self._suspicion and not has_moved:
            raise Refusal(self._suspicion)
        self._shows_goals_late |= bool(self._suspicion)
        goals = [goal, self._goal] if has_moved else [goal]
        self._goal = goal
        self._suspicion = self._fault(achieved, goals, np.asarray(reward, float), bool(terminated))
        if self._suspicion and (terminated or has_moved or (truncated and not self._shows_goals_late)):
            raise Refusal(self._suspicion)
        return result

    def _fault(
        self, achieved: np.ndarray, goals: list[Any], reward: np.ndarray, terminated: bool
    ) -> str | None:
        """What is wrong with a step under all of these goals, by the rules both before and after it."""
        if reward.size != 1 or not _are_finite(reward, achieved, *goals):
            return None  # The host deals with such a step.
        outcome = reward.item(), terminated
        if not _difference(self._functions, achieved, goals[0], *outcome):
            return None
        earlier, self._functions = self._functions, GoalFunctions(self._env)
        differences = [
            _difference(functions, nearby, goal, *outcome)
            for functions in (self._functions, earlier)
            for goal in goals
            for nearby in _roundings(achieved, goal)
        ]
        return differences[0] if all(differences) else None


def _goals_in(observation: Any) -> tuple[np.ndarray, np.ndarray]:
    return np.array(observation["achieved_goal"]), np.array(observation["desired_goal"])


def _are_finite(*arrays: np.ndarray) -> bool:
    return all(np.isfinite(one).all() for one in arrays)


def _roundings(achieved: np.ndarray, desired: np.ndarray) -> list[np.ndarray]:
    if achieved.dtype.kind != "f":
        return [achieved]
    shift = _ROUNDING * (desired - achieved)
    return [achieved, achieved + shift, achieved - shift]


def _difference(
    functions: GoalFunctions, achieved: np.ndarray, desired: np.ndarray, reward: float, terminated: bool
) -> str | None:
    """How the functions differ from a step, if they do. A step may terminate for other causes than its goal."""
    rewards, terminations = functions(achieved[None], desired[None])
    if not math.isclose(rewards[0], reward, rel_tol=_REWARD_TOLERANCE, abs_tol=_REWARD_TOLERANCE):
        return (
            f"A step earned {reward:g}, but compute_reward gives {rewards[0]:g} for its achieved goal {achieved} "
            f"and its desired goal {desired}. So hindsight would teach another task than the real one. Let "
            "compute_reward give the whole reward from the goals alone, in any wrapper that changes it too, "
            "or leave hindsight out."
        )
    if terminations is not None and terminations[0] and not terminated:
        return (
            f"compute_terminated is true for the achieved goal {achieved} and the desired goal {desired} of a step "
            "that did not terminate. So relabelled episodes would end where real ones go on. Make the two agree."
        )
    return None
