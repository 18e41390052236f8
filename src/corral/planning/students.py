"""The defaults of a run that starts from a student of `--algo imitate`: its networks, and a start that keeps its skill."""

from collections.abc import Sequence
from typing import Any

from corral.algorithms.config import Config
from corral.errors import ConfigError
from corral.planning.layers import Layer
from corral.policy.trained import Trained

_FROM_STUDENT = "from the student"
_FOR_STUDENT = "for a student"
_MEMORY = ("memory_size", "memory_layers")
_CNN = ("channels", "kernel_sizes", "strides")


def policy_layer(config: Config, student: Trained) -> Layer:
    """The student's memory and CNN, and what it does not read."""
    spec = student.spec
    if spec.memory != "none" and not config.record.takes_memory:
        raise ConfigError(
            f"The student in init has a memory, and {config.record.title} cannot have one. Set algo to ppo, or "
            "imitate without memory."
        )
    values: dict[str, Any] = {"memory": spec.memory}
    if spec.memory != "none":
        values |= {name: getattr(spec, name) for name in _MEMORY}
    if spec.channels:
        values |= {name: getattr(spec, name) for name in ("encoder", *_CNN)}
    return Layer(_FROM_STUDENT, values | {f"read_as.{name}": one for name, one in _read_as(student).items()})


def _read_as(student: Trained) -> dict[str, str]:
    """What makes a run read each leaf as the student does. A user's encoder gets what is not named."""
    read_as = {}
    for reading in student.spec.readings:
        if reading.privileged and reading.kind != "ignored":
            read_as[reading.name] = "privileged"
        elif reading.kind == "picture":
            read_as[reading.name] = "channels-last" if reading.channels_last else "channels-first"
        elif reading.kind != "encoder":
            read_as[reading.name] = reading.kind
    return read_as
