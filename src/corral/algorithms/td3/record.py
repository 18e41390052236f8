"""TD3 in the registry."""

from typing import Any

from corral.algorithms.record import AlgorithmRecord
from corral.algorithms.td3.settings import TD3Config


def _make_learner(*arguments: Any) -> Any:
    from corral.algorithms.td3.algorithm import TD3
    from corral.algorithms.td3.learner import TD3Learner

    return TD3Learner(TD3, *arguments)


TD3_RECORD = AlgorithmRecord(title="TD3", settings=TD3Config, make_learner=_make_learner, has_kernel=True)
