"""What a recorded function comes down to: instructions on views of blocks of memory."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True, eq=False)
class Block:
    """The memory of a tensor and its views, as it lay in the recording."""

    storage: torch.UntypedStorage
    start: int
    size: int
    """In bytes."""
    is_temporary: bool
    """Whether the function made it. Any other stays where it is, and is read afresh at each call."""

    def overlaps(self, other: "Block") -> bool:
        return self.start < other.start + other.size and other.start < self.start + self.size


class View(NamedTuple):
    """A tensor. Its offset and strides count values."""

    block: Block
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Assignment(NamedTuple):
    """Gives each value of `target` that of a C++ expression, in which `{0}` is the same place in the first source."""

    target: View
    expression: str
    sources: tuple[View, ...]


@dataclass(eq=False)
class Instruction:
    reads: list[View]
    writes: list[View]

    @property
    def views(self) -> list[View]:
        return self.reads + self.writes


@dataclass(eq=False)
class Loop(Instruction):
    """One pass over views of one shape, which makes the assignments in turn at each place."""

    assignments: list[Assignment] = field(default_factory=list)
    fuses: bool = True
    """Whether it reads and writes only at that place, so that it can share a pass with other loops."""


@dataclass(eq=False)
class Reduction(Instruction):
    """Folds an expression of the source into the target, which has strides of 0 along the axes that are reduced."""

    fold: str
    """`sum`, `maximum` or `minimum`."""
    assignment: Assignment


@dataclass(eq=False)
class KernelCall(Instruction):
    """C++ that calls one of kernels.hpp. `{0}` and so on are pointers to the `views`."""

    text: str


@dataclass(eq=False)
class TorchCall(Instruction):
    """An operation that is left to torch. Its tensors are `View`s, and its results are copied into `results`."""

    operation: Any
    args: tuple
    kwargs: dict[str, Any]
    results: dict[int, View]
    """By their places among the tensors that it returns."""
