"""A population and its simulators, advanced one fragment at a time. It knows no files."""

import dataclasses
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from corral.algorithms.config import Config
from corral.collection.feed import Feed
from corral.collection.source import Simulation, Source
from corral.host.envs.adapters import says_batched
from corral.interrupts import Interrupts
from corral.learning.engines import choose_engine, require_engine
from corral.learning.fragment import Fragment
from corral.learning.learner import Learner, Metrics
from corral.learning.population import Population
from corral.pbt import search
from corral.policy.trained import Trained
from corral.pool.supervisor import IncidentHandler, warn_of_incident
from corral.training.fine_tuning import take_over
from corral.training.resolving import resolve


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update:
    """One fragment, and what learning made of it."""

    previous_step: int
    step: int
    fragment: Fragment
    metrics: Metrics

    def passes(self, interval: int) -> bool:
        """Whether it took the run to or past a multiple of `interval` steps."""
        return self.step // interval > self.previous_step // interval


Observer = Callable[[Update], None]


class Trainer:
    def __init__(
        self,
        config: Config,
        log_folder: Path | None = None,
        on_incident: IncidentHandler = warn_of_incident,
        start: Trained | None = None,
    ) -> None:
        """Every member begins as a copy of `start`, if there is one."""
        require_engine(config, _learning_device(config))
        if says_batched(config.first_env):
            config.record.check_batched()
        envs = config.member_sources(range(config.population), config.envs_per_member)
        simulation = Simulation(config.simulators, envs, config.seed, log_folder, on_incident)
        self.source: Source = config.record.open_source(simulation)
        try:
            self.config = resolve(config, self.source.pool)
            self.learner = self._make_learner()
            if start:
                take_over(self.learner, start)
            self.population = Population(self.learner)
            self.feed = Feed(self.population, self.source)
        except BaseException:
            self.source.pool.close()
            raise
        self.simulation_s = 0.0
        self.learning_s = 0.0

    @property
    def step(self) -> int:
        return self.population.step

    def advance(self, observers: Iterable[Observer], interrupts: Interrupts) -> None:
        """Collect a fragment, learn from it, and tell the observers, in their order."""
        previous_step = self.step
        with interrupts.interruptible():
            fragment = self.collect()
        metrics = self.learn(fragment)
        update = Update(previous_step=previous_step, step=self.step, fragment=fragment, metrics=metrics)
        for observe in observers:
            observe(update)

    def collect(self) -> Fragment:
        started = time.perf_counter()
        fragment = self.feed.collect()
        self.simulation_s += time.perf_counter() - started
        return fragment

    def learn(self, fragment: Fragment) -> Metrics:
        started = time.perf_counter()
        metrics = self.feed.learn(fragment)
        self.learning_s += time.perf_counter() - started
        return metrics

    def _make_learner(self) -> Learner:
        config, description = self.config, self.source.pool.description
        engine = choose_engine(config, _learning_device(config))
        learner = config.record.make_learner(
            config, description["observation_space"], description["action_space"], engine
        )
        learner.add_shaping(search.first_shaping(config))
        return learner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.source.pool.close()


def _learning_device(config: Config) -> str:
    """Workers that learn choose their own devices, and the state that they share is on the CPU."""
    return "cpu" if config.record.learns_in_workers else config.device
