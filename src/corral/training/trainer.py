"""A population and its simulators, advanced one fragment at a time. It knows no files."""

import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import Self

from corral.collection.device.source import DeviceSource
from corral.collection.rollouts import RolloutManager
from corral.collection.source import RolloutSource
from corral.interrupts import Interrupts
from corral.learning.clock import Stopwatch
from corral.learning.fragment import Fragment
from corral.learning.games.population import RatedPopulation
from corral.learning.learner import Learner, Metrics
from corral.learning.population import Population
from corral.planning.plan import Plan
from corral.training.observers.advance import Advance


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update(Advance):
    """One fragment, and what learning made of it."""

    fragment: Fragment


Observer = Callable[[Update], None]


class Trainer:
    def __init__(self, plan: Plan, learner: Learner, source: RolloutSource) -> None:
        """Start the source's envs. `build` makes a trainer from a config."""
        self.plan = plan
        self.config = plan.config
        self.learner = learner
        self.source = source
        self.population = (RatedPopulation if plan.config.self_play else Population)(learner)
        self.rollouts = RolloutManager(self.population, source)
        self.simulation_s = 0.0
        self.learning_s = 0.0

    @property
    def device(self) -> str:
        """Where learning runs, as the process that learns names it."""
        return self.source.device if isinstance(self.source, DeviceSource) else self.learner.engine.device

    @property
    def step(self) -> int:
        return self.population.step

    def advance(self, observers: Iterable[Observer], interrupts: Interrupts, stopwatch: Stopwatch) -> None:
        """Collect a fragment, learn from it, and tell the observers, in their order."""
        previous_step = self.step
        with interrupts.interruptible():
            fragment = self.collect()
        metrics = self.learn(fragment)
        self.population.note_time(stopwatch.added_to(self.population.time_spent))
        if self.population.is_finished:
            self.source.pause()  # Workers that learn by themselves could not foresee the end of the minutes.
        update = Update(previous_step=previous_step, step=self.step, fragment=fragment, metrics=metrics)
        for observe in observers:
            observe(update)

    def collect(self) -> Fragment:
        started = time.perf_counter()
        fragment = self.rollouts.collect()
        self.simulation_s += time.perf_counter() - started - self.rollouts.workers_learning_s
        self.learning_s += self.rollouts.workers_learning_s
        return fragment

    def learn(self, fragment: Fragment) -> Metrics:
        started = time.perf_counter()
        metrics = self.rollouts.learn(fragment)
        self.learning_s += time.perf_counter() - started
        return metrics

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.source.pool.close()
