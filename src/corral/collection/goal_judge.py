"""Lets hindsight reach the envs' own reward functions, in their workers."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from corral.errors import ConfigError
from corral.host.goals.goal_functions import JUDGE, REWARD_FUNCTION, GoalFunctions
from corral.host.goals.goal_watch import WATCH
from corral.learning.hindsight import Judge, Verdict
from corral.pool import calls
from corral.pool.supervisor import Pool


def goal_judge(pool: Pool, minding_restarts: Callable[[], contextlib.AbstractContextManager[None]]) -> Judge:
    """The `Judge` that asks the pool's envs.

    Refuses envs that lack the function, and has all their steps checked against it from now on. A worker that fails
    in it is replaced, within `minding_restarts`.
    """
    try:
        calls.call(pool, WATCH, REWARD_FUNCTION, dict.fromkeys(range(pool.size)), pool.replace)
    except AttributeError:
        raise ConfigError(
            f"hindsight needs the env's method {REWARD_FUNCTION}(achieved_goal, desired_goal, info), and this env "
            "has none. Add it, or leave hindsight out."
        ) from None

    answering = np.arange(pool.size)  # A batched simulator's first row answers for all of them.
    for own in pool.rows if pool.task.batch else ():
        answering[own] = own.start

    def judge(rows: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> Verdict:
        asked = answering[rows]
        order = np.argsort(asked, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(asked[order])) + 1)
        goals = {int(asked[pairs[0]]): (achieved[pairs], desired[pairs]) for pairs in groups}
        with minding_restarts():
            answers = calls.call(pool, JUDGE, REWARD_FUNCTION, goals, pool.replace)
        verdict = Verdict.blank(len(rows))
        for pairs, answer in zip(groups, answers, strict=True):
            verdict.enter(pairs, *answer)
        return verdict

    return judge


def judge_here(simulator: Any, rows: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> Verdict:
    """Given a batched simulator in this process, the `Judge` that asks it."""
    verdict = Verdict.blank(len(rows))
    verdict.enter(slice(None), *GoalFunctions.of_simulator(simulator)(achieved, desired))
    return verdict
