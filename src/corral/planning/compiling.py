"""Decides whether a run is long enough to repay compiling its gradient step and its acting."""

import numpy as np

from corral.algorithms.config import Config
from corral.config.algorithms import ReplayConfig
from corral.planning.site import Machine, Site
from corral.pool.task import Task

_COMPILING_S = 2.0
"""With an empty cache. What the cache holds plays no part, since the choice changes how a run rounds."""
_SAVED_BY_A_GRADIENT_STEP_S = 7e-4
_SAVED_BY_A_GRID_S = 1e-4
"""For each env step of each member."""
_FEWEST_MINUTES = 0.2
_WITH_LARGE_CONVOLUTIONS = ("cnn", "residual", "spatial-softmax")


def compiles(config: Config, task: Task, site: Site, machine: Machine) -> bool:
    """What the user chose, or else whether it is likely to save time."""
    if config.compile is not None:
        return config.compile
    # A Corral without its core was installed where there is no compiler.
    may = machine.has_core and config.needs_torch and site.device == "cpu" and site.loop != "actors"
    shares_gradients = site.loop == "worker" and len(machine.rows) > config.population
    # A game's batches differ in size, and large convolutions and bf16 would be left to torch anyway.
    gains = not (task.game or config.encoder in _WITH_LARGE_CONVOLUTIONS or config.precision == "bf16")
    is_brief = config.minutes is not None and config.minutes < _FEWEST_MINUTES
    return may and gains and not (shares_gradients or is_brief) and _saved_s(config) > _COMPILING_S


def _saved_s(config: Config) -> float:
    grids = config.step_limit * config.population if config.encoder == "grid" else 0
    return _SAVED_BY_A_GRADIENT_STEP_S * _gradient_steps(config) + _SAVED_BY_A_GRID_S * grids


def _gradient_steps(config: Config) -> float:
    """Roughly, in the whole run."""
    algorithm, envs = config.algorithm, config.envs_per_replay
    if isinstance(algorithm, ReplayConfig):
        steps = config.step_limit * config.members_per_replay
        return max(steps - algorithm.warm_up_steps, 0) * algorithm.updates_for_each_step(envs)
    values = algorithm.as_dict()
    samples = envs * values["fragment_steps"]
    minibatches = values.get("minibatches") or max(samples / values["minibatch"], 1)
    return float(config.step_limit / samples * np.max(values["epochs"]) * minibatches)
