"""Lets hindsight reach the envs' own reward functions, in their workers."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from corral.errors import ConfigError
from corral.host.goals.goal_functions import JUDGE, REWARD_FUNCTION
from corral.host.goals.goal_watch import WATCH
from corral.learning.hindsight import Judge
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

    def judge(goals_by_row: Mapping[int, Any]) -> list[Any]:
        with minding_restarts():
            return calls.call(pool, JUDGE, REWARD_FUNCTION, goals_by_row, pool.replace)

    return judge
