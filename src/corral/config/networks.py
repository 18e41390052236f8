"""What a policy is made of, and how it reads observations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from corral.config import values
from corral.config.settings import Settings, checked, setting
from corral.config.simulators import Source
from corral.errors import ConfigError

CONVENTIONS = 2
"""The present version of the rules for observations, actions and rewards. docs/runs.md lists the older ones."""
READINGS = ("vector", "one-hot", "picture", "channels-first", "channels-last", "privileged")


def _encoder(value: Any) -> Source:
    is_module = hasattr(value, "state_dict") and not isinstance(value, type)
    if is_module or not (callable(value) or value in ("auto", "cnn", "flat") or ":" in str(value)):
        raise ValueError(
            "auto, cnn, flat, module:name, or a function that takes the space and builds the module"
        )
    return values.importable(value)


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
        "cnn for images, flat to flatten them, module:factory for your own, or auto: cnn if there are images. "
        "Images and memory change some defaults of the algorithms.",
    )
    read_as: Mapping[str, str] = setting(
        {},
        _readings,
        f"How parts of the observation are read, as observation=picture or KEY=vector: {', '.join(READINGS)}.",
        many=True,
    )
    channels: tuple[int, ...] = setting(
        (32, 64, 64),
        values.listed(values.whole(1, 4096), commas=True),
        "Channels of the CNN's layers.",
        many=True,
    )
    memory: str = setting(
        "none", values.choice("none", "gru", "lstm"), "A recurrent layer: none, gru or lstm."
    )
    memory_size: int = setting(128, values.whole(1, 1 << 14), "Units of the recurrent layer.")
    limit_outliers: bool = setting(
        True, values.switch, "Limit a rare reward or observation that is thousands of times the usual size."
    )
    conventions: int = setting(
        CONVENTIONS,
        values.whole(1, CONVENTIONS),
        "The version of the rules for observations, actions and rewards. A stored run keeps its own.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.channels:
            raise ConfigError("channels is empty. Give the CNN at least one layer, or set encoder to flat.")
