"""What a preset may go by. Each algorithm declares its own presets, beside its settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TaskSize:
    features: int
    """How many numbers of an observation a network reads directly. Pictures are not among them."""
    has_pictures: bool
    actions: int
    envs: int
    """For each member."""


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A named set of defaults."""

    num_envs: int
    settings: Callable[[TaskSize], Mapping[str, Any]]
    """Of the algorithm."""
