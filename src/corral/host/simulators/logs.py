"""The logs of Isaac Lab, mjlab and tasks like theirs.

Their own are means over the rows that were reset together, whichever members those belong to. So where the
managers show each row's values, Corral takes those, under the same names.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..envs import build
from ..infos import info_numbers

LOG = "log"


def logged(info: Mapping[str, Any]) -> dict[str, Any]:
    log = info.get(LOG)
    if not isinstance(log, Mapping):
        return {}
    return {name: value for name, value, _ in info_numbers.entries(log, nested=True)}


def task_with_managers(env: Any) -> Any:
    task = build.layers(env)[-1]
    has_sums = hasattr(getattr(task, "reward_manager", None), "_episode_sums")
    return task if has_sums and hasattr(task, "_reset_idx") else None


def by_row(task: Any) -> dict[str, Any]:
    """[rows] by name, for the running episodes. Some are the task's own buffers."""
    found = {
        f"Episode_Reward/{name}": total / task.max_episode_length_s
        for name, total in task.reward_manager._episode_sums.items()
    }
    for name in task.termination_manager.active_terms:
        found[f"Episode_Termination/{name}"] = task.termination_manager.get_term(name)
    for name in task.command_manager.active_terms:
        for metric, values in task.command_manager.get_term(name).metrics.items():
            found[f"Metrics/{name}/{metric}"] = values
    return found
