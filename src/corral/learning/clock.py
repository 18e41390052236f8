"""The wall-clock time that a run has taken, and what share of its `minutes` that is."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class TimeSpent:
    """Over all the processes that have trained a run."""

    total_s: float = 0.0
    starting_s: float = 0.0
    """The part of it from each process's start to the end of its first update, which may have to compile."""

    @classmethod
    def stored_in(cls, details: Mapping[str, Any]) -> Self:
        """From a snapshot's details."""
        return cls(**details.get("time_spent", {}))

    def share_of(self, minutes: float | None) -> float:
        """From 0 to 1. Starting up shortens the time for learning, so that it skips no part of a schedule."""
        if minutes is None:
            return 0.0
        if self.total_s >= 60 * minutes:
            return 1.0
        return (self.total_s - self.starting_s) / (60 * minutes - self.starting_s)


def last_step(step: int, time_share: float, step_limit: int) -> int:
    """Where a run ends that has taken a share of its minutes to come to `step`, if it keeps its pace."""
    return min(math.ceil(step / time_share), step_limit) if time_share else step_limit


class Stopwatch:
    """Runs from when it is made, and is read after each update."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._is_starting = True

    def added_to(self, spent: TimeSpent) -> TimeSpent:
        """`spent`, and the time since the last reading."""
        before, self._read_at = self._read_at, time.monotonic()
        lap_s = self._read_at - before
        starting_s, self._is_starting = lap_s if self._is_starting else 0.0, False
        return TimeSpent(spent.total_s + lap_s, spent.starting_s + starting_s)
