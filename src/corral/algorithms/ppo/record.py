"""PPO and APPO in the registry."""

import dataclasses
from typing import Any

from corral.algorithms.ppo.settings import APPOConfig, PPOConfig
from corral.algorithms.record import AlgorithmRecord


def _make_ppo(*arguments: Any) -> Any:
    from corral.algorithms.ppo.learner import PPOLearner

    return PPOLearner(None, *arguments)


def _make_appo(*arguments: Any) -> Any:
    from corral.algorithms.ppo.learner import APPOLearner

    return APPOLearner(None, *arguments)


def _open_unattended_source(simulation: Any) -> Any:
    from corral.collection.fragment_sources import open_source

    return open_source(simulation, must_overlap=True)


PPO_RECORD = AlgorithmRecord(
    title="PPO",
    settings=PPOConfig,
    make_learner=_make_ppo,
    has_kernel=True,
    takes_memory=True,
    takes_games=True,
    takes_own_networks=True,
    needs_finals=False,
)
APPO_RECORD = dataclasses.replace(
    PPO_RECORD,
    title="APPO",
    settings=APPOConfig,
    make_learner=_make_appo,
    open_source=_open_unattended_source,
)
