"""Imitation in the registry."""

from typing import Any

from corral.algorithms.imitate.settings import ImitateConfig
from corral.algorithms.record import AlgorithmRecord
from corral.config.run import RunSettings
from corral.errors import ConfigError


def _make_learner(*arguments: Any) -> Any:
    from corral.algorithms.imitate.learner import ImitationLearner

    return ImitationLearner(None, *arguments)


def _check(config: RunSettings) -> None:
    if config.teacher is None and config.demonstrations is None:
        raise ConfigError(
            "There is nothing to imitate. Set teacher to a run folder, or demonstrations to a Minari dataset."
        )
    if config.teacher is not None and config.demonstrations is not None:
        raise ConfigError(
            "A student imitates a teacher or demonstrations, and both are set. Leave one out. "
            "With init, a second run can go on with the other."
        )


IMITATE_RECORD = AlgorithmRecord(
    title="Imitation",
    settings=ImitateConfig,
    make_learner=_make_learner,
    has_kernel=True,
    takes_memory=True,
    takes_own_networks=True,
    takes_teacher=True,
    maximises_return=False,
    needs_finals=False,
    check=_check,
)
