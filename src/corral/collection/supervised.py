"""Hosts that the collector, or an evaluation, steps from the supervisor's process."""

from collections.abc import Mapping

import numpy as np

from corral.collection.notice_board import warn_once
from corral.host.data import steps
from corral.pool.hosts import Hosts, Reply
from corral.pool.supervisor import Pool


class Supervised:
    """A pool of hosts, as the collector's `Simulators`."""

    def __init__(self, pool: Pool, seed_keys: np.ndarray) -> None:
        self.hosts = Hosts(pool, same_step=True, info_format="training")
        self.arrays = self.hosts.arrays
        self.arrays["seed_key"][:] = seed_keys
        self._topics: set[str] = set()

    def reset(self) -> None:
        self._warn(self.hosts.reset(np.ones(self.hosts.pool.size, bool), [{}] * self.hosts.pool.size))

    def step(self, commands: np.ndarray | None = None) -> Mapping[int, Mapping[str, float]]:
        self.arrays["command"][:] = steps.STEP if commands is None else commands
        replies = self.hosts.step()
        self._warn(replies)
        return {
            self.hosts.pool.rows[index].start + row: numbers
            for index, reply in replies.items()
            for row, numbers in (reply or {}).get("final_info", {}).items()
        }

    def _warn(self, replies: Mapping[int, Reply]) -> None:
        for reply in replies.values():
            if reply and "notices" in reply:
                warn_once(reply["notices"], self._topics)
