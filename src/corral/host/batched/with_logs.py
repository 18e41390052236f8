"""Turns what a batched simulator logs into numbers of its info: for each row where it can, and else for all."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...data.refusal import Refusal
from ..infos.info_numbers import TABLES
from ..simulators import logs
from .layers import Layer, with_numbers
from .vector import DISABLED

_SHARED_SCORE = (
    "rank_by is {!r}, which this simulator logs as one number for all its envs, so it cannot tell members apart. "
    "Rank by return, or by a number that it gives for each env."
)


class WithLogs(Layer):
    def __init__(self, inner: Any, ranked_by: str | None, host_ends_episodes: bool) -> None:
        """`ranked_by` is the key by which several members are compared."""
        super().__init__(inner)
        self._ranked_by = ranked_by
        self._host_ends_episodes = host_ends_episodes
        self._logged_at_reset: dict[str, Any] = {}
        task = logs.task_with_managers(inner.env)
        self._row_logs = None if task is None else logs.RowLogs(task)

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        observation, info = self._inner.reset_rows(mask, options)
        self._logged_at_reset = logs.logged(info)
        return observation, info

    def step(self, actions: Any) -> Any:
        result = self._inner.step(actions)
        observation, reward, terminated, truncated, info = result
        log = {**self._logged_at_reset, **logs.logged(info)}
        tables = self._tables(log, terminated, truncated)
        in_tables = {name for names in tables for name in names}
        numbers = {name: value for name, value in log.items() if name not in in_tables}
        if self._ranked_by in numbers and getattr(numbers[self._ranked_by], "shape", ()) != (self.rows,):
            raise Refusal(_SHARED_SCORE.format(self._ranked_by))
        if tables:
            numbers[TABLES] = tables
        if not numbers:
            return result
        rest = {key: value for key, value in info.items() if key != logs.LOG}
        return observation, reward, terminated, truncated, with_numbers(rest, numbers)

    def _tables(self, log: dict[str, Any], terminated: Any, truncated: Any) -> logs.Tables:
        """Right for each row whose episode ends with this step."""
        if self._row_logs is None:
            return {}
        if self._inner.autoreset == DISABLED:
            return self._row_logs.of_running_episodes(log)
        ended = self._row_logs.at_last_reset(log)
        if not self._host_ends_episodes:
            return ended
        was_reset = (terminated | truncated)[:, None]
        running = self._row_logs.of_running_episodes(log)
        return {
            names: ended[names].where(was_reset, table) for names, table in running.items() if names in ended
        }
