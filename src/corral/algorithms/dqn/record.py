"""DQN in the registry."""

from typing import Any

from corral.algorithms.dqn.settings import DQNConfig
from corral.algorithms.record import AlgorithmRecord


def _make_learner(*arguments: Any) -> Any:
    from corral.algorithms.dqn.algorithm import DQN
    from corral.algorithms.dqn.learner import DQNLearner

    return DQNLearner(DQN, *arguments)


DQN_RECORD = AlgorithmRecord(title="DQN", settings=DQNConfig, make_learner=_make_learner, has_kernel=True)
