"""Asks an env what its steps would have earned under other goals."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from . import adapters, build

JUDGE = "judge goals"
"""The operation of `Host.call`."""
REWARD_FUNCTION = "compute_reward"

GoalFunction = Callable[[Any, Any, Any], Any]
"""Takes the achieved goal, the desired goal and an info, or a batch of each."""


def judge(env: Any, _: str, goals: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """For achieved and desired goals [n, ...]: the rewards [n], and the terminations [n] if the env can tell."""
    rewards = _for_each(env.get_wrapper_attr(REWARD_FUNCTION), *goals).astype(np.float32)
    terminates = _termination_function(env)
    return rewards, None if terminates is None else _for_each(terminates, *goals).astype(bool)


def _termination_function(env: Any) -> GoalFunction | None:
    try:
        function: GoalFunction = env.get_wrapper_attr("compute_terminated")
        return function
    except AttributeError:
        inner = build.layers(env)[-1]
    if "panda_gym" in adapters.packages_of(inner):  # Its `step` terminates by this.
        return lambda achieved, desired, _: inner.task.is_success(achieved, desired)
    return None


def _for_each(function: GoalFunction, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """[n] results, from one call if the function takes batches, and else from a call for each pair."""
    count = len(achieved)
    # A function of one pair may give a value for each entry of a goal, which must not pass for one for each pair.
    if count > 1 and count not in achieved.shape[1:]:
        try:
            results = np.asarray(function(achieved.copy(), desired.copy(), np.full(count, {})))
            if results.shape in ((count,), (count, 1)):
                return results.reshape(count)
        except Exception:  # A fault that has nothing to do with batches comes again below.
            pass
    return np.array([function(*pair, {}) for pair in zip(achieved, desired)]).reshape(count)
