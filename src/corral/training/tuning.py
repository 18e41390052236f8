"""Measures how fast an env runs with different numbers of workers and envs."""

import dataclasses
import time
from collections.abc import Callable, Iterator

from gymnasium.vector import AutoresetMode

from corral.algorithms.config import Config
from corral.config import values
from corral.config.settings import checked
from corral.devices.machine import usable_cores
from corral.errors import ConfigError
from corral.host.simulators import says_batched
from corral.pool.hosts import HOST
from corral.pool.supervisor import Pool
from corral.training.building import Origin, build
from corral.training.starting import require_config
from corral.training.teachers import named_teacher
from corral.vector.env import CorralVectorEnv

_NOISE = 0.05
"""Rates this close count as equal, and then fewer envs and workers win."""


@dataclasses.dataclass(frozen=True, order=True)
class TuningTrial:
    num_envs: int
    workers: int
    steps_per_s: float


def tune(
    config: Config,
    seconds: float = 2,
    *,
    vector: bool = False,
    on_progress: Callable[[TuningTrial], None] | None = None,
) -> TuningTrial:
    """The fastest `workers` and `num_envs`, of those that the config leaves open. Each try takes `seconds`.

    With `vector`, it times `make_vec` with random actions, and not training. `on_progress` gets every try.
    """
    require_config(config, "tune")
    seconds = checked("seconds", seconds, values.number(0, 600, above=True))
    if config.action_mask and vector:
        raise ConfigError(
            "--vector takes random actions, whatever the mask says. Leave it out to time training."
        )
    trials = []
    for candidate in _candidates(config):
        trials.append((_time_stepping if vector else _time_training)(candidate, seconds))
        if on_progress:
            on_progress(trials[-1])
    fastest = max(trial.steps_per_s for trial in trials)
    return min(trial for trial in trials if trial.steps_per_s >= (1 - _NOISE) * fastest)


def _candidates(config: Config) -> Iterator[Config]:
    """What the user set stays fixed."""
    cores = usable_cores()
    if says_batched(config.first_env):  # More workers would be more simulators, which a GPU may not hold.
        sizes = sorted({-(-rows // config.population) for rows in (64, 256, 1024, 4096)})
        yield from (
            [config] if config.num_envs else (dataclasses.replace(config, num_envs=one) for one in sizes)
        )
        return
    for workers in [config.workers] if config.workers else sorted({max(cores // 2, 1), cores, 2 * cores}):
        counts = sorted({-(-workers * each // config.population) for each in (1, 4, 16)})
        for num_envs in [config.num_envs] if config.num_envs else counts:
            yield dataclasses.replace(config, workers=workers, num_envs=num_envs)


def _time_training(config: Config, seconds: float) -> TuningTrial:
    config, teacher = named_teacher(config, trust=False)
    with build(config.with_algorithm(config.algorithm.past_warm_up()), Origin(teacher=teacher)) as trainer:
        rate = _rate(lambda: trainer.learn(trainer.collect()), seconds) * trainer.learner.fragment_steps
        return TuningTrial(
            config.envs_per_member, len(trainer.source.pool.rows), rate * trainer.source.pool.size
        )


def _time_stepping(config: Config, seconds: float) -> TuningTrial:
    pool = Pool(HOST, config, config.env_sources(config.envs_per_member))
    with pool, CorralVectorEnv(pool, AutoresetMode.NEXT_STEP) as envs:
        envs.reset(seed=0)
        actions = [envs.action_space.sample() for _ in range(16)]
        rate = _rate(lambda: [envs.step(one) for one in actions], seconds) * len(actions)
        return TuningTrial(pool.size, len(pool.rows), rate * pool.size)


def _rate(work: Callable[[], object], seconds: float) -> float:
    work()  # The first call pays for resets and cold caches.
    started, calls = time.perf_counter(), 0
    while calls == 0 or time.perf_counter() - started < seconds:
        work()
        calls += 1
    return calls / (time.perf_counter() - started)
