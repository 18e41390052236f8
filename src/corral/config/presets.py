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
    members_per_replay: int
    """More than 1 where they share it."""
    is_on_gpu: bool
    """Whether the simulator is."""
    step_s: float | None
    """The simulated time that a step takes, if the env says."""
    time_limit: int | None
    steps: int
    """The most that a member may take. With a budget of minutes alone, it is huge."""
    is_timed: bool
    """Whether it has a budget of minutes."""


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A named set of defaults."""

    num_envs: int
    settings: Callable[[TaskSize], Mapping[str, Any]]
    """Of the algorithm."""
