"""TD3 in the registry."""

from typing import Any

from corral.algorithms.own.record import make_learner
from corral.algorithms.record import AlgorithmRecord
from corral.algorithms.td3.settings import TD3Config


def _make_learner(*arguments: Any) -> Any:
    from corral.algorithms.td3.algorithm import TD3

    return make_learner(TD3, *arguments)


TD3_RECORD = AlgorithmRecord(title="TD3", settings=TD3Config, make_learner=_make_learner)
