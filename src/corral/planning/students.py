"""The defaults of a run whose `init` is a student of imitation: its networks, and a start that keeps its skill."""

from collections.abc import Sequence
from typing import Any

from corral.algorithms.config import Config
from corral.data.masks import without_mask
from corral.errors import ConfigError
from corral.planning.layers import Layer
from corral.policy.readings import Reading, choose_readings
from corral.policy.trained import Trained
from corral.pool.task import Task

_FROM_STUDENT = "from the student"
_LONGEST_WARM_UP = 0.2
"""Of the run."""


def with_fitting_widths(config: Config, student: Trained) -> Config:
    """Where the user gives the student's widths, but the algorithm's actor needs more to act as the student does."""
    algorithm, hidden = config.algorithm, tuple(student.spec.hidden)
    needed = algorithm.student_widths(hidden, student.spec.actions().width)
    if needed == hidden or algorithm.chosen().get("hidden") != hidden:
        return config
    critic_hidden = algorithm.chosen().get("critic_hidden") or hidden
    return config.with_algorithm(algorithm.with_values({"hidden": needed, "critic_hidden": critic_hidden}))


def policy_layer(config: Config, task: Task, student: Trained, earlier: Sequence[Layer]) -> Layer:
    """The student's memory and CNN, and its readings where the `earlier` layers give others."""
    spec = student.spec
    if spec.memory != "none" and not config.record.takes_memory:
        raise ConfigError(
            f"The student in init has a memory, and {config.record.title} cannot have one. Set algo to ppo, or "
            "imitate without memory."
        )
    names = ["memory", *(("memory_size", "memory_layers") if spec.memory_width else ())]
    names += ["encoder", "channels", "kernel_sizes", "strides"] if spec.channels else []
    values = {name: getattr(spec, name) for name in names}

    read_as = {
        key.removeprefix("read_as."): one
        for layer in earlier
        for key, one in layer.values.items()
        if key.startswith("read_as.")
    }
    space = without_mask(task.groups[0].observation_space)
    known, encoder = spec.readings_for(space), spec.encoder if spec.channels else config.encoder
    for reading in choose_readings(space, encoder, read_as | dict(config.read_as)):
        if (wanted := _as_setting(known.get(reading.name, reading))) == _as_setting(reading):
            continue
        if any(f"{reading.name}.".startswith(f"{name}.") for name in config.read_as):
            raise ConfigError(
                f"The student in init reads {reading.name} as {wanted}, and read_as says {_as_setting(reading)}. "
                "Leave that out: the run reads the observation as the student does."
            )
        if wanted != "encoder":
            values[f"read_as.{reading.name}"] = wanted
    return Layer(_FROM_STUDENT, values)


def algorithm_layers(config: Config, student: Trained, earlier: Sequence[Layer]) -> list[Layer]:
    """They come after the `earlier` layers. Only an algorithm that has a setting gets its value."""
    algorithm, spec = config.algorithm, student.spec
    defaults = {name: value for layer in earlier for name, value in layer.values.items()}
    usual = algorithm.with_values(
        algorithm.fitting(defaults, config.envs_per_member, config.memory != "none")
    )
    networks = {
        "hidden": algorithm.student_widths(tuple(spec.hidden), spec.actions().width),
        "critic_hidden": tuple(spec.critic_hidden),
        "activation": spec.activation,
        "normalise_layers": spec.normalises_layers,
        "normalise_observations": "observation.mean" in student.state,
    }
    start: dict[str, Any] = usual.for_student(config.envs_per_replay)
    if "critic_warm_up_steps" in start:
        longest = int(_LONGEST_WARM_UP * config.step_limit * config.members_per_replay)
        start["critic_warm_up_steps"] = min(start["critic_warm_up_steps"], longest)
    return [
        Layer(_FROM_STUDENT, {name: one for name, one in networks.items() if name in algorithm.as_dict()}),
        Layer("for a student", start, starts_search=True),
    ]


def _as_setting(reading: Reading) -> str:
    """The reading as a value of `read_as`."""
    if reading.kind == "picture":
        return "channels-last" if reading.channels_last else "channels-first"
    return "privileged" if reading.privileged and reading.kind != "ignored" else reading.kind
