"""Hosts that the collector, or an evaluation, steps from the supervisor's process."""

from collections.abc import Mapping

import numpy as np

from corral.host import steps
from corral.pool.hosts import Hosts
from corral.pool.supervisor import Pool


class Supervised:
    """A pool of hosts, as the collector's `Simulators`."""

    def __init__(self, pool: Pool, seed_keys: np.ndarray) -> None:
        self.hosts = Hosts(pool, same_step=True, info_format="training")
        self.arrays = self.hosts.arrays
        self.arrays["seed_key"][:] = seed_keys

    def reset(self) -> None:
        self.hosts.reset(np.ones(self.hosts.pool.size, bool), [{}] * self.hosts.pool.size)

    def step(self, commands: np.ndarray | None = None) -> Mapping[int, Mapping[str, float]]:
        self.arrays["command"][:] = steps.STEP if commands is None else commands
        return {
            self.hosts.pool.rows[index].start + row: numbers
            for index, reply in self.hosts.step().items()
            for row, numbers in (reply or {}).get("final_info", {}).items()
        }
