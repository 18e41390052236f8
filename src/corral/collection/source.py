"""What training needs of a source of fragments, however that collects them."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corral.collection.allocation import EnvAllocation, WeightsFor
from corral.collection.collector import OUTCOMES
from corral.collection.positions import Position
from corral.config.simulators import SimulatorConfig, Source, Variant
from corral.data.shared import Arrays
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.pool.supervisor import IncidentHandler, Pool, warn_of_incident

Stops = Mapping[int, Callable[[], None]]
"""What is to be done while episodes are played again, by how many steps are left at that point."""


@dataclass(frozen=True)
class Simulation:
    """The envs that a source is to run."""

    config: SimulatorConfig
    envs: Sequence[Source | Variant]
    seed: int
    log_folder: Path | None = None
    on_incident: IncidentHandler = warn_of_incident
    learning: Mapping[str, Any] | None = None
    """As `Pool` takes it."""

    def open_pool(self, entry: str, relay: bool) -> Pool:
        return Pool(
            entry,
            self.config,
            self.envs,
            self.log_folder,
            self.on_incident,
            relay=relay,
            seed=self.seed,
            learning=self.learning,
        )


@dataclass(frozen=True, kw_only=True)
class RolloutJob:
    """A request for one fragment."""

    weights: WeightsFor
    number: int
    """Which of the run's fragments it is, counted from 0."""
    version: int
    """How many updates the weights have behind them."""
    restart: bool = False
    """Whether every env begins a new episode first."""
    pause_step: int = 0
    """A source that runs ahead by itself is idle once the members have reached this step."""


class Learned(NamedTuple):
    """An update that the workers have made already."""

    update: Callable[[Fragment, int], Metrics]
    """Stands in for the learner's own: it brings the learner to where theirs are."""
    restarted: np.ndarray
    """[P, N] the envs that gave up their episodes before the fragment."""
    seconds: float
    crashes: Sequence[np.ndarray] = ()
    """For each crash of a simulator, after which the fragment was begun again, [P, N] the envs that it cut."""


class Collected(NamedTuple):
    """A fragment, with the job that it answers and any update that the workers have made from it."""

    fragment: Fragment
    marked: Arrays
    """Where the envs stood at its end."""
    job: RolloutJob
    learned: Learned | None = None


class RolloutSource(abc.ABC):
    """Delivers a fragment for each `RolloutJob`.

    Opening one builds the first envs, so `pool.task` is known before a policy is chosen.
    """

    arrays: Arrays
    """Its shared arrays [rows, ...], with those that last from one fragment to the next."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.pending: RolloutJob | None = None

    @abc.abstractmethod
    def start(self, learner: Any, allocation: EnvAllocation) -> None:
        """Build the other envs, and give the workers the learner's policy."""

    def request(self, job: RolloutJob) -> None:
        self.pending = job

    @abc.abstractmethod
    def receive(self, copy: bool) -> Collected:
        """Wait for the pending fragment. Only a copy stays valid after the next request."""

    def exchange(self, following: RolloutJob) -> Collected:
        """Receive a copy, and request the following fragment as early as can be."""
        collected = self.receive(copy=True)
        self.request(following)
        return collected

    def pause(self) -> None:  # noqa: B027
        """With no fragment pending: return once every worker is idle. Unless they run ahead, they are already."""

    def play_to(self, position: Position, stops: Stops) -> bool:
        """Before the first request: whether every env could be brought to its place in its episode."""
        return False


def mark_crash(arrays: Arrays, rows: slice, steps_done: int) -> int:
    """Make the step in hand an invalid, truncated one, and return its index."""
    step = min(steps_done, arrays["reward"].shape[1] - 1)
    for name in OUTCOMES:
        arrays[name][rows, step] = name == "truncated"
    return step
