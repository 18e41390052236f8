"""Asks an env what its steps would have earned under other goals."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ...data.refusal import Refusal
from ...data.tensors import to_numpy
from .. import simulators
from ..envs import build
from ..infos.info_numbers import without_bfloat16
from .stand_ins import stand_in

JUDGE = "judge goals"
"""The operation of `Host.call`."""
REWARD_FUNCTION = "compute_reward"
_TERMINATION_FUNCTION = "compute_terminated"

GoalFunction = Callable[[Any, Any, Any], Any]
"""Takes the achieved goal, the desired goal and an info, or a batch of each."""


def judge(env: Any, _: str, goals: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    return GoalFunctions.of_env(env)(*goals)


class GoalFunctions:
    """An env's goal functions, on a stand-in for it: one may move the goal, as that of AntMaze-v3 does."""

    def __init__(self, reward: GoalFunction, terminates: GoalFunction | None) -> None:
        self._reward = reward
        self._terminates = terminates

    @classmethod
    def of_env(cls, env: Any) -> GoalFunctions:
        """Raises AttributeError if the env has no reward function."""
        return cls(stand_in(env).get_wrapper_attr(REWARD_FUNCTION), _termination_function(env))

    @classmethod
    def of_simulator(cls, simulator: Any) -> GoalFunctions:
        """Those of a batched simulator. One that only holds single envs is judged by the first of them."""
        if simulator.find(REWARD_FUNCTION, None) is None and (envs := simulator.find("envs", None)):
            return cls.of_env(envs[0])
        reward, terminates = simulator.find(REWARD_FUNCTION), simulator.find(_TERMINATION_FUNCTION, None)
        return cls(_on_device(simulator, reward), terminates and _on_device(simulator, terminates))

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """For goals [n, ...]: the rewards [n], and the terminations [n] if the env can tell."""
        rewards = _for_each(self._reward, REWARD_FUNCTION, achieved, desired)
        if rewards is None:
            raise Refusal(f"hindsight needs {REWARD_FUNCTION}, which raises NotImplementedError. Write it.")
        if not np.isfinite(rewards).all():
            pair = np.isfinite(rewards).argmin()
            raise Refusal(
                f"{REWARD_FUNCTION} gave {rewards[pair]} for the achieved goal {achieved[pair]} and the desired "
                f"goal {desired[pair]}. It must be finite for any two goals, even equal ones."
            )
        if self._terminates is None:
            return rewards, None
        terminated = _for_each(self._terminates, _TERMINATION_FUNCTION, achieved, desired)
        return rewards, None if terminated is None else np.nan_to_num(terminated) != 0


def _on_device(simulator: Any, method: GoalFunction) -> GoalFunction:
    """A stand-in for a simulator's method that takes and gives arrays, even if the method works on tensors."""
    method = stand_in(method)

    def on_arrays(achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return to_numpy(without_bfloat16(method(*simulator.on_device((achieved, desired)), info)))

    return on_arrays


def _termination_function(env: Any) -> GoalFunction | None:
    try:
        function: GoalFunction = stand_in(env).get_wrapper_attr(_TERMINATION_FUNCTION)
        return function
    except AttributeError:
        inner = build.layers(env)[-1]
    if "panda_gym" in simulators.packages_of(inner):  # Its `step` terminates by this.
        task = stand_in(inner.task)
        return lambda achieved, desired, _: task.is_success(achieved, desired)
    return None


def _for_each(
    function: GoalFunction, name: str, achieved: np.ndarray, desired: np.ndarray
) -> np.ndarray | None:
    """[n] results of a function that takes batches, or single pairs, or both. None if it is not implemented."""
    errors = []
    for ask in (_one_by_one, _as_batch) if len(achieved) == 1 else (_as_checked_batch, _one_by_one):
        try:
            return ask(function, achieved, desired)
        except Exception as error:
            errors.append(error)
    causes = [f"{type(one).__name__}: {one}" for one in errors if not isinstance(one, NotImplementedError)]
    if not causes:
        return None
    raise Refusal(
        f"{name} failed both for a batch of goals and for one pair, with {' and '.join(dict.fromkeys(causes))}. "
        "For hindsight it must give one value from two goals and an empty info."
    )


def _one_by_one(function: GoalFunction, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    results = [function(*pair, {}) for pair in zip(achieved.copy(), desired.copy())]
    return np.array(results, np.float32).reshape(len(achieved))


def _as_batch(function: GoalFunction, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """A function of one pair may give one value, or one for each entry of a goal. So no batch has such a size."""
    count = size = len(achieved)
    while size in (1, *achieved.shape[1:]):
        size += 1
    pairs = np.arange(size) % count
    results = np.array(function(achieved[pairs], desired[pairs], np.full(size, {})), np.float32)
    return results.reshape(size)[:count]


def _as_checked_batch(function: GoalFunction, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """A function of one pair may also mix a batch's rows, as by a norm with no axis, and still give the right shape."""
    results = _as_batch(function, achieved, desired)
    extremes = [results.argmin(), results.argmax()]
    try:
        singly = _one_by_one(function, achieved[extremes], desired[extremes])
    except Exception:  # It takes only batches.
        return results
    return (
        results if np.allclose(singly, results[extremes], 1e-4) else _one_by_one(function, achieved, desired)
    )
