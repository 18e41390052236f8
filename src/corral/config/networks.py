"""What a policy is made of, and how it reads observations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from corral.config import values
from corral.config.settings import Settings, checked, setting
from corral.config.simulators import Source
from corral.errors import ConfigError

READINGS = ("vector", "one-hot", "picture", "channels-first", "channels-last", "privileged", "ignored")
CNN_CHANNELS = {"cnn": (32, 64, 64), "grid": (16, 16), "residual": (16, 32, 32), "spatial-softmax": (16, 32)}
"""The encoders that are convolutional networks, each with the channels that it has by default."""
ENCODERS = ("auto", "flat", *CNN_CHANNELS)
"""Those that are not the user's code."""
WITH_WINDOWS = ("cnn", "spatial-softmax")
"""Those that take `kernel_sizes` and `strides`."""
TASK_SYMMETRY = "task"


@dataclass(frozen=True)
class TaskMirrors:
    """What `TASK_SYMMETRY` stands for in a learner's settings: a function for each of the task's mirrors."""

    each: tuple[Callable[..., Any], ...]


def _encoder(value: Any) -> Source:
    try:
        return value if value in ENCODERS else values.function(value)
    except ValueError:
        raise ValueError(
            f"{', '.join(ENCODERS)}, module:name, or a function that takes the space and builds the module"
        ) from None


def _symmetry(value: Any) -> Any:
    try:
        return (
            value
            if isinstance(value, TaskMirrors) or value in ("none", TASK_SYMMETRY)
            else values.function(value)
        )
    except ValueError:
        raise ValueError(f"a function or its name as module:name, {TASK_SYMMETRY}, or none") from None


def agent(value: Any) -> Any:
    if hasattr(value, "as_policy"):
        return value
    try:
        return values.path(value)
    except ValueError:
        raise ValueError("a run folder, a corral.Policy, or a module that Policy.module() gave") from None


def _readings(value: Any) -> dict[str, str]:
    """A nested table and a dotted name mean the same part of the observation."""
    readings: dict[str, str] = {}
    for name, reading in values.table(value).items():
        if isinstance(reading, Mapping):
            readings |= {f"{name}.{inner}": one for inner, one in _readings(reading).items()}
        else:
            readings[str(name)] = checked(f"read_as.{name}", reading, values.choice(*READINGS))
    return readings


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(Settings):
    encoder: Source = setting(
        "auto",
        _encoder,
        "cnn, the deeper residual or spatial-softmax for images, grid for boards, flat to flatten them, "
        "module:factory for your own, or auto: cnn, grid or flat, by the observation. "
        "Images, grids and memory change some defaults of the algorithms.",
    )
    read_as: Mapping[str, str] = setting(
        {},
        _readings,
        f"How parts of the observation are read, as observation=picture or KEY=vector: {', '.join(READINGS)}.",
        many=True,
    )
    action_mask: bool | None = setting(
        None,
        values.switch,
        "Choose only legal actions, by the env's info['action_mask'], observation['action_mask'] or "
        "action_masks(). Default: on, but a single agent's mask in the info has to be asked for.",
    )
    action_bound: float | None = setting(
        None,
        values.positive,
        "Closes the open sides of continuous actions at this distance from 0. Default: they stay open, "
        "but it is 3 for an algorithm with replay on a batched simulator.",
    )
    channels: tuple[int, ...] | None = setting(
        None,
        values.listed(values.whole(1, 4096), commas=True),
        "Channels of the CNN's layers. Default: 32 64 64 for cnn, 16 16 for grid, 16 32 for spatial-softmax, "
        "and stages of 16 32 32 for residual.",
        many=True,
    )
    kernel_sizes: tuple[int, ...] = setting(
        (),
        values.listed(values.whole(1, 64), commas=True),
        "Of the layers of cnn or spatial-softmax. The last holds for all further ones. Default: the encoder's own.",
        many=True,
    )
    strides: tuple[int, ...] = setting(
        (), values.listed(values.whole(1, 64), commas=True), "The same for their strides.", many=True
    )
    memory: str = setting(
        "none", values.choice("none", "gru", "lstm"), "A recurrent layer: none, gru or lstm."
    )
    memory_size: int = setting(128, values.whole(1, 1 << 14), "Units of each recurrent layer.")
    memory_layers: int = setting(
        1, values.whole(1, 16), "Recurrent layers, of which each reads the one before."
    )
    actor: Source | None = setting(
        None,
        values.function,
        "Your own actor, as module:factory. factory(inputs, outputs) builds a torch module.",
    )
    critic: Source | None = setting(None, values.function, "The same for the critic.")
    extra_loss: Source | None = setting(
        None, values.function, "module:function. function(networks, batch) is added to the actor's loss."
    )
    symmetry: Any = setting(
        None,
        _symmetry,
        "Also learn from mirror images, as module:function. function(observation, action) returns both mirrored. "
        "Default: for PPO the task's own symmetry_cfg, which is called task, or else none.",
    )
    init: Any = setting(None, agent, "Start from the weights and normalisers of this run folder.")
    init_member: int | None = setting(None, values.whole(0), "Which of its members. Default: the best.")
    init_snapshot: str | None = setting(
        None,
        str,
        "Which of its snapshots: last, best, first, or a step. Default: the policy that eval takes.",
    )
    limit_outliers: bool = setting(
        True, values.switch, "Limit a rare reward or observation that is thousands of times the usual size."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("init_member", "init_snapshot"):
            if getattr(self, name) is not None and not isinstance(self.init, str):
                raise ConfigError(
                    f"{name} chooses within a run folder. Name one in init, or leave {name} out."
                )
        if self.channels == ():
            raise ConfigError("channels is empty. Give the CNN at least one layer, or set encoder to flat.")

    @property
    def has_symmetry(self) -> bool:
        return self.symmetry not in (None, "none")

    @property
    def cnn_channels(self) -> tuple[int, ...]:
        """Those of the CNN in use, with its default filled in. Empty if there is none."""
        if not isinstance(self.encoder, str) or self.encoder not in CNN_CHANNELS:
            return ()
        return self.channels or CNN_CHANNELS[self.encoder]
