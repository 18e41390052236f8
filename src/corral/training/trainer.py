"""A population and its simulators, advanced one fragment at a time. It knows no files."""

import dataclasses
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from corral.algorithms.config import Config
from corral.collection.device.choice import learning_device, loops_in_workers
from corral.collection.device.exchange import Site, workers_device
from corral.collection.device.source import DeviceSource
from corral.collection.fragment_sources import suited_to
from corral.collection.rollouts import RolloutManager
from corral.collection.source import RolloutSource, Simulation, batch_usage, game_usage, kwargs_usage
from corral.errors import ConfigError, PlacementError, warn
from corral.host.envs.masking import mask_usage
from corral.host.simulators import says_batched
from corral.interrupts import Interrupts
from corral.learning.engines import choose_engine, gpu_for_learning, is_heavy_for, require_engine, weighs_gpu
from corral.learning.fragment import Fragment
from corral.learning.games.population import RatedPopulation
from corral.learning.learner import Learner, Metrics
from corral.learning.population import Population
from corral.pbt import search
from corral.planning.games import game_learner
from corral.planning.resolving import resolve
from corral.policy.spec import PolicySpec
from corral.policy.trained import Trained
from corral.pool.supervisor import IncidentHandler, warn_of_incident
from corral.training.fine_tuning import take_over
from corral.training.footprint import open_account
from corral.training.observers.advance import Advance


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update(Advance):
    """One fragment, and what learning made of it."""

    fragment: Fragment


Observer = Callable[[Update], None]


class Trainer:
    def __init__(
        self,
        config: Config,
        log_folder: Path | None = None,
        on_incident: IncidentHandler = warn_of_incident,
        start: Trained | None = None,
        auto_took_gpu: bool | None = None,
        was_unmasked: bool = False,
        stored: PolicySpec | None = None,
    ) -> None:
        """Every member begins as a copy of `start`, if there is one. A resumed run gives `auto_took_gpu` back.

        One that `was_unmasked` goes on without masks. The networks read and act as those of `stored`.
        """
        self._stored = stored
        self.auto_took_gpu: bool | None = None
        """Whether `auto` chose a GPU in place of the fused engine. None if it had no such choice."""
        is_batched = says_batched(config.first_env)
        # A batched simulator's workers may do the learning, and then this process must not open a GPU.
        require_engine(config, "cpu" if is_batched or config.record.learns_in_workers else config.device)
        if is_batched:
            config.record.check_batched()
        envs = config.member_sources(range(config.population), config.envs_per_member)
        action_mask = False if was_unmasked else config.action_mask
        learning = batch_usage(config, config.envs_per_member) | {
            **kwargs_usage(config),
            **mask_usage(action_mask),
            **(game_usage(config, action_mask=action_mask) if config.record.takes_games else {}),
            "ranked_by": config.rank_by,
            "random_ages": config.random_ages,
            "finds_device": config.loop != "main",
        }
        simulation = Simulation(config.simulators, envs, config.seed, log_folder, on_incident, learning)
        self.source: RolloutSource = config.record.open_source(simulation)
        pool = self.source.pool
        try:
            self.config = resolve(config, pool)
            device_source = DeviceSource(pool) if loops_in_workers(self.config, pool) else None
            is_copy = bool(device_source) or config.record.learns_in_workers
            self.learner = self._make_learner(is_copy, auto_took_gpu)
            for own in self.learner.learners:
                if own.policy.own_code:
                    from corral.policy.torch.rebuilding import require_rebuildable

                    require_rebuildable(own.architecture.spec, own.architecture.constants)
            self.source = device_source or suited_to(self.learner, self.source)
            if start:
                take_over(self.learner, start)
            self.population = (RatedPopulation if config.self_play else Population)(self.learner)
            self.rollouts = RolloutManager(self.population, self.source)
        except BaseException:
            pool.close()
            raise
        engine = self.learner.engine
        self.site = device_source.site if device_source else Site(engine.name, engine.device)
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
        fragment = self.rollouts.collect()
        self.simulation_s += time.perf_counter() - started - self.rollouts.workers_learning_s
        self.learning_s += self.rollouts.workers_learning_s
        return fragment

    def learn(self, fragment: Fragment) -> Metrics:
        started = time.perf_counter()
        metrics = self.rollouts.learn(fragment)
        self.learning_s += time.perf_counter() - started
        return metrics

    def _make_learner(self, is_copy: bool, took_gpu_before: bool | None) -> Learner:
        """Where workers learn, this one only holds the state, on the CPU."""
        config = self.config
        learner = self._learner_on("cpu" if is_copy else learning_device(config, self.source.pool), is_copy)
        if not is_copy and weighs_gpu(config, learner.engine):
            learner = self._on_gpu_or_cores(learner, took_gpu_before)
            self.auto_took_gpu = learner.engine.device != "cpu"
        learner.add_shaping(search.first_shaping(config))
        return learner

    def _on_gpu_or_cores(self, on_cores: Learner, took_gpu_before: bool | None) -> Learner:
        """The engines round differently, so a resumed run keeps its choice, however many cores it has now."""
        is_heavy = is_heavy_for(on_cores.engine, on_cores.step_work())
        wants_gpu = is_heavy if took_gpu_before is None else took_gpu_before
        if wants_gpu and (gpu := gpu_for_learning(self.config)):
            try:
                return self._learner_on(gpu)
            except (ConfigError, PlacementError) as error:
                warn(f"Learning stays on the CPU, though {gpu} should be quicker. {error}")
        elif took_gpu_before:
            warn(
                "This run has learned on a GPU so far, and there is none here. It goes on, on the CPU's cores."
            )
        return on_cores

    def _learner_on(self, device: str, is_copy: bool = False) -> Learner:
        config, pool = self.config, self.source.pool
        description = pool.description
        engine = choose_engine(config, device)
        in_workers = workers_device(config, description.get("device")) if is_copy else None
        account = open_account(config, pool, engine, in_workers)
        if description.get("game"):
            return game_learner(config, description, engine, account, self._stored)
        spaces = description["observation_space"], description["action_space"]
        return config.record.make_learner(config, *spaces, engine, None, account, self._stored)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.source.pool.close()
