"""The part of a population that one process trains, and the processes with which it trains a member together."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corral.data.shared import Arrays

PER_ENV = "env."
"""Starts the name of an array [P, N] of a learner's state."""


class Meeting(NamedTuple):
    """How a process finds the others of its process group."""

    place: Path | tuple[str, int]
    """A new file, if all are on this machine. On a cluster, the address and port of the first."""
    own_address: str
    """At which the others reach this process."""
    have_own_gpus: bool
    """Whether no two of them share one."""


class ProcessGroup:
    """Processes that each hold a copy of a member and some of its envs. This is a process group of one."""

    size = 1
    rank = 0

    def mean(self, values: Any) -> Any:
        """An array or a tensor, averaged over the process group. All its processes must ask in the same order."""
        return values

    def pooled(self, size: int, mean: np.ndarray, variance: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
        """The size, mean and variance of all the process group's batches, from those of this process's."""
        if self.size == 1:
            return size, mean, variance
        overall = self.mean(mean)
        return size * self.size, overall, self.mean(variance + (mean - overall) ** 2)

    def part_of(self, samples: int) -> int:
        """How many of a batch's samples each process takes."""
        return math.ceil(samples / self.size)


@dataclass(frozen=True)
class Shard:
    """The members, and the envs of each, that one process trains."""

    members: slice
    envs: slice
    """Of each of those members."""
    process_group: ProcessGroup = field(default_factory=ProcessGroup)

    @property
    def shape(self) -> tuple[int, int]:
        """How many members it has, and how many envs of each."""
        return self.members.stop - self.members.start, self.envs.stop - self.envs.start

    def within(self, state: Arrays) -> Arrays:
        """Views of this share in the whole population's state."""
        return {
            name: array[self.members, self.envs] if name.startswith(PER_ENV) else array[self.members]
            for name, array in state.items()
        }
