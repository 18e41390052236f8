"""Hosts that the collector, or an evaluation, steps from the supervisor's process."""

from collections.abc import Mapping

import numpy as np

from corral.collection.notice_board import warn_once
from corral.host.data import steps
from corral.host.data.shared import Arrays
from corral.pool.hosts import Hosts, Reply
from corral.pool.supervisor import Pool


class Supervised:
    """A pool of hosts, as the collector's `Simulators`."""

    def __init__(self, pool: Pool, info_format: str = "training") -> None:
        self.hosts = Hosts(pool, same_step=True, info_format=info_format)
        self.numbers: Arrays = {}
        self._wants_numbers = info_format == "numbers"
        self.arrays = self.hosts.arrays
        self._topics: set[str] = set()

    def reset(self) -> None:
        self._warn(self.hosts.reset(np.ones(self.hosts.pool.size, bool), [{}] * self.hosts.pool.size))

    def step(self, commands: np.ndarray | None = None) -> Mapping[int, Mapping[str, float]]:
        self.arrays["command"][:] = steps.STEP if commands is None else commands
        replies = self.hosts.step()
        self._warn(replies)
        if self._wants_numbers:
            self._take_numbers(replies)
        return {
            self.hosts.pool.rows[index].start + row: numbers
            for index, reply in replies.items()
            for row, numbers in (reply or {}).get("final_info", {}).items()
        }

    def _take_numbers(self, replies: Mapping[int, Reply]) -> None:
        pool = self.hosts.pool
        self.numbers = {}
        for index, reply in replies.items():
            for key, values in (reply or {}).get("numbers", {}).items():
                if key not in self.numbers:
                    self.numbers[key] = np.full(pool.size, np.nan)
                self.numbers[key][pool.rows[index]] = values

    def _warn(self, replies: Mapping[int, Reply]) -> None:
        for reply in replies.values():
            if reply and "notices" in reply:
                warn_once(reply["notices"], self._topics)
