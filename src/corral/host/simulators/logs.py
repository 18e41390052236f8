"""The logs of Isaac Lab, mjlab and tasks like theirs.

Their own are means over the rows that were reset together, whichever members those belong to. So where the
managers show each row's values, Corral takes those, under the same names.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, Dict, Tuple

from ...data.tensors import loaded_torch
from ..envs import build
from ..infos import info_numbers
from .groups import call_before

LOG = "log"
Tables = Dict[Tuple[str, ...], Any]
"""As `info_numbers.TABLES` holds them."""

_SUMMED_ERRORS = ("error_vel_xy", "error_vel_yaw")
"""The metrics of a velocity command. Only Isaac Lab 3 divides them by the episode's length."""


def logged(info: Mapping[str, Any]) -> dict[str, Any]:
    log = info.get(LOG)
    if not isinstance(log, Mapping):
        return {}
    return {name: value for name, value, _ in info_numbers.entries(log, nested=True)}


def task_with_managers(env: Any) -> Any:
    task = build.layers(env)[-1]
    has_sums = hasattr(getattr(task, "reward_manager", None), "_episode_sums")
    return task if has_sums and hasattr(task, "_reset_idx") else None


class RowLogs:
    """Copies each row's numbers out of the managers when the task resets rows, just before they are cleared."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._of_managers: Tables = {}
        self._of_commands: dict[str, Tables] = {}
        self._commands = _commands(task)
        call_before(task, "_reset_idx", self._note_managers)
        for name, term in self._commands.items():
            self._watch(name, term)

    def at_last_reset(self, log: Mapping[str, Any]) -> Tables:
        """Right for the rows that were reset then. `log` is the task's own."""
        return self._joined(self._of_managers, self._of_commands, log)

    def of_running_episodes(self, log: Mapping[str, Any]) -> Tables:
        commands = {name: self._metrics_of(name) for name in self._commands}
        return self._joined(self._read_managers(), commands, log)

    def _joined(self, of_managers: Tables, of_commands: dict[str, Tables], log: Mapping[str, Any]) -> Tables:
        tables = dict(of_managers)
        for term, own in of_commands.items():
            for names, table in own.items():
                tables[names] = table
                for column, name in enumerate(names):
                    # Isaac Lab 3 moves a command's success rate to a name that all tasks share.
                    if name not in log and (moved := name.replace(f"/{term}/", "/", 1)) in log:
                        tables[(moved,)] = table[:, column : column + 1]
        return tables

    def _note_managers(self) -> None:
        self._of_managers = self._read_managers()

    def _watch(self, name: str, term: Any) -> None:
        """A term may fill in its metrics in its own `reset`, before that of its base class logs and clears them."""

        def note() -> None:
            self._of_commands[name] = self._metrics_of(name)

        if base := next((one for one in type(term).__mro__[1:] if one.__name__ == "CommandTerm"), None):
            _call_before_base_reset(term, base, note)
        else:
            call_before(self._task, "_reset_idx", note)

    def _metrics_of(self, name: str) -> Tables:
        metrics, shape = self._commands[name].metrics, (self._task.num_envs,)
        return _table(
            f"Metrics/{name}", {key: x for key, x in metrics.items() if getattr(x, "shape", ()) == shape}
        )

    def _read_managers(self) -> Tables:
        task, ends = self._task, self._task.termination_manager
        return {
            **_table("Episode_Reward", task.reward_manager._episode_sums, task.max_episode_length_s),
            **_table("Episode_Termination", {name: ends.get_term(name) for name in ends.active_terms}),
            **_episode_metrics(getattr(task, "metrics_manager", None)),
        }


def summed_errors(env: Any) -> dict[str, list[str]]:
    """Each error that is summed over episodes that can end early, with the rewards that may replace it."""
    task = task_with_managers(env)
    if task is None:
        return {}
    ends = task.termination_manager
    if all(ends.get_term_cfg(name).time_out for name in ends.active_terms):
        return {}
    tracking = [f"Episode_Reward/{name}" for name in task.reward_manager._episode_sums if "track" in name]
    return {
        f"Metrics/{name}/{metric}": tracking
        for name, term in _commands(task).items()
        for metric in _SUMMED_ERRORS
        if metric in term.metrics and not hasattr(term, "_error_xy_sum")
    }


def _commands(task: Any) -> dict[str, Any]:
    return {name: task.command_manager.get_term(name) for name in task.command_manager.active_terms}


def _table(prefix: str, columns: Mapping[str, Any], divisor: Any = None) -> Tables:
    """A copy of the columns [rows], which takes one kernel however many they are."""
    if not columns:
        return {}
    table = loaded_torch().stack(list(columns.values()), dim=1)
    names = tuple(info_numbers.name_of(f"{prefix}/{name}") for name in columns)
    return {names: table if divisor is None else table / divisor}


def _episode_metrics(manager: Any) -> Tables:
    """mjlab has a manager for numbers that are only logged, each of which says how its steps are summed up."""
    if not hasattr(manager, "_episode_sums"):
        return {}
    means, others = {}, {}
    for column, (name, total) in enumerate(manager._episode_sums.items()):
        reduction = manager._term_cfgs[column].reduce
        if reduction == "mean":
            means[name] = total
        elif reduction == "last":
            others[name] = manager._step_values[:, column]
        else:
            others[name] = manager._episode_max.get(name, total)
    return {
        **_table("Episode_Metrics", means, manager._step_count[:, None]),
        **_table("Episode_Metrics", others),
    }


def _call_before_base_reset(term: Any, base: Any, function: Callable[[], None]) -> None:
    """Put a class between this one term's own classes and their base, so that `super().reset` passes through it."""

    class Watched(base):  # type: ignore[misc]
        def reset(self, *arguments: Any, **keywords: Any) -> Any:
            function()
            return super().reset(*arguments, **keywords)

    term.__class__ = type(type(term).__name__, (type(term), Watched), {})
