"""A3C in the registry."""

from typing import Any

from corral.algorithms.a3c.settings import A3CConfig
from corral.algorithms.record import AlgorithmRecord
from corral.config.run import RunSettings
from corral.errors import ConfigError


def _make_learner(*arguments: Any) -> Any:
    from corral.algorithms.a3c.learner import A3CLearner

    return A3CLearner(*arguments)


def _open_source(simulation: Any) -> Any:
    from corral.algorithms.a3c.source import ReportSource

    return ReportSource(simulation)


def _check(config: RunSettings) -> None:
    if config.compile:
        raise ConfigError("A3C's updates are not compiled. Leave compile out, or set algo to appo.")
    if config.backend == "ray":
        raise ConfigError(
            "A3C shares memory, so it runs on one machine. Leave backend out, or set algo to appo."
        )
    if config.device.startswith("cuda:") or (config.device == "cuda" and not config.gpus):
        raise ConfigError(
            "A3C has no learner to place: each actor computes on the GPU of its simulators. "
            "Leave device out, and name the GPUs in gpus."
        )


def _refuse_batched() -> None:
    raise ConfigError(
        "A3C's workers each learn on envs of their own, and a batched simulator steps all envs at once. "
        "Set algo to ppo."
    )


A3C_RECORD = AlgorithmRecord(
    title="A3C",
    settings=A3CConfig,
    make_learner=_make_learner,
    open_source=_open_source,
    takes_memory=True,
    takes_own_networks=True,
    learns_in_workers=True,
    check=_check,
    check_batched=_refuse_batched,
)
