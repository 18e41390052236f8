"""SAC in the registry."""

from typing import Any

from corral.algorithms.record import AlgorithmRecord
from corral.algorithms.sac.settings import SACConfig


def _make_learner(*arguments: Any) -> Any:
    from corral.algorithms.sac.learner import SACLearner

    return SACLearner(None, *arguments)


SAC_RECORD = AlgorithmRecord(
    title="SAC",
    settings=SACConfig,
    make_learner=_make_learner,
    has_kernel=True,
    takes_own_networks=True,
)
