"""What a task's own exporter writes beside the actor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from corral.data.shared import Arrays


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """For a task of mjlab or Isaac Lab, whose robots take the ONNX files of rsl_rl."""

    actor_groups: Sequence[str]
    """The observation groups that the task's own actor reads, in its order."""
    metadata: Mapping[str, str]
    motion: Arrays
    """For a tracking task: the reference motion's tables [frames, ...], by the names of their outputs."""
