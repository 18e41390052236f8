"""Corral trains one reinforcement-learning agent, or a population, on many simulators at once.

The names in `__all__` and `corral.sb3` are public; every other module is internal. They load on first use,
so that `import corral` is instant and a worker imports only what it needs.
"""

import sys

# `python -m corral` has put the current folder first on the path, and it may be someone else's.
_is_command = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "corral"
if _is_command and not sys.flags.safe_path:
    del sys.path[0]

import importlib
from typing import TYPE_CHECKING, Any

from corral.version import VERSION

if TYPE_CHECKING:
    from corral.algorithms.config import Config
    from corral.algorithms.dqn.algorithm import DQN
    from corral.algorithms.own.algorithm import Algorithm
    from corral.algorithms.ppo.algorithm import PPO
    from corral.algorithms.sac.algorithm import SAC
    from corral.algorithms.td3.algorithm import TD3
    from corral.collection.sampler import Sampler, Steps
    from corral.diagnosis.doctor import doctor
    from corral.errors import (
        ConfigError,
        CorralError,
        CorralWarning,
        PlacementError,
        SimulatorError,
        SnapshotError,
    )
    from corral.policy.loaded import Policy
    from corral.pool.incident import Incident
    from corral.pool.replay import replay
    from corral.reporting.reports import metrics, report
    from corral.training.dry_run import dry_run
    from corral.training.evaluation.comparing import evaluate
    from corral.training.evaluation.evaluator import Evaluation
    from corral.training.evaluation.matches import Match, play
    from corral.training.evaluation.recording import record
    from corral.training.evaluation.scoring import load
    from corral.training.exporting import export
    from corral.training.loop import Training, resume, train
    from corral.training.run import Run
    from corral.training.spreading import spread
    from corral.training.tuning import tune
    from corral.vector.env import make_vec
    from corral.vector.share import share

__version__ = VERSION
__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "Algorithm",
    "Config",
    "ConfigError",
    "CorralError",
    "CorralWarning",
    "Evaluation",
    "Incident",
    "Match",
    "PlacementError",
    "Policy",
    "Run",
    "Sampler",
    "SimulatorError",
    "SnapshotError",
    "Steps",
    "Training",
    "doctor",
    "dry_run",
    "evaluate",
    "export",
    "load",
    "make_vec",
    "metrics",
    "play",
    "record",
    "replay",
    "report",
    "resume",
    "share",
    "spread",
    "train",
    "tune",
]

_HOMES = {
    "Algorithm": "algorithms.own.algorithm",
    "Config": "algorithms.config",
    "DQN": "algorithms.dqn.algorithm",
    "Evaluation": "training.evaluation.evaluator",
    "Incident": "pool.incident",
    "Match": "training.evaluation.matches",
    "PPO": "algorithms.ppo.algorithm",
    "Policy": "policy.loaded",
    "Run": "training.run",
    "SAC": "algorithms.sac.algorithm",
    "Sampler": "collection.sampler",
    "Steps": "collection.sampler",
    "TD3": "algorithms.td3.algorithm",
    "Training": "training.loop",
    "doctor": "diagnosis.doctor",
    "dry_run": "training.dry_run",
    "evaluate": "training.evaluation.comparing",
    "export": "training.exporting",
    "load": "training.evaluation.scoring",
    "make_vec": "vector.env",
    "metrics": "reporting.reports",
    "play": "training.evaluation.matches",
    "record": "training.evaluation.recording",
    "replay": "pool.replay",
    "report": "reporting.reports",
    "resume": "training.loop",
    "share": "vector.share",
    "spread": "training.spreading",
    "train": "training.loop",
    "tune": "training.tuning",
}


def __getattr__(name: str) -> Any:
    if name == "sb3":
        return importlib.import_module("corral.sb3")
    if name not in __all__:
        raise AttributeError(f"module 'corral' has no attribute {name!r}")
    return getattr(importlib.import_module(f"corral.{_HOMES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "sb3"]
