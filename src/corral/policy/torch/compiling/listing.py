"""A program's instructions in their order, with loops fused as they are added."""

import math

import torch
from torch import Tensor

from corral.policy.torch.compiling.expressions import C_TYPES, literal
from corral.policy.torch.compiling.inspection import address_of
from corral.policy.torch.compiling.instructions import (
    Assignment,
    Block,
    Instruction,
    KernelCall,
    Loop,
    Reduction,
    View,
)

_FUSED_WITHIN = 24
"""How many instructions back a loop looks for another to join."""
_TINY = 64
_FIRST_VALUES = {"sum": 0.0, "maximum": -float("inf"), "minimum": float("inf")}


class Listing:
    """It keeps every tensor's memory, so that an address means one block throughout the recording."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._blocks: dict[tuple[int, int], Block] = {}

    def add_temporary(self, tensor: Tensor) -> Tensor:
        self._block(tensor, is_temporary=True)
        return tensor

    def scratch(self, *shape: int) -> Tensor:
        return self.add_temporary(torch.empty(shape, dtype=torch.float32, device="cpu"))

    def view(self, tensor: Tensor) -> View:
        block = self._block(tensor, is_temporary=False)
        return View(block, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def assign(self, target: Tensor, expression: str, *sources: Tensor, fuses: bool = True) -> None:
        """The sources are broadcast to the target's shape."""
        if not target.numel():
            return
        one = self._assignment(target, expression, sources)
        self.add(Loop(list(one.sources), [one.target], [one], fuses))

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        self.assign(target, f"{C_TYPES[target.dtype]}({{0}})", source)
        return target

    def reduce(self, target: Tensor, fold: str, expression: str, source: Tensor) -> None:
        """The target has the source's shape, but for a 1 on each axis that is reduced."""
        self.assign(target, literal(_FIRST_VALUES[fold]))
        one = self._assignment(target.expand(source.shape), expression, (source,))
        self.add(Reduction([one.target, *one.sources], [one.target], fold, one))

    def call(self, text: str, reads: list[Tensor], writes: list[Tensor]) -> None:
        self.add(KernelCall(list(map(self.view, reads)), list(map(self.view, writes)), text))

    def add(self, new: Instruction) -> None:
        """A loop joins the latest that shares a view with it, if nothing between them has to come first.

        A tiny one that joins none goes as early as it may, so that it does not keep two large ones apart.
        """
        place = end = len(self.instructions)
        while isinstance(new, Loop) and new.fuses and place > max(end - _FUSED_WITHIN, 0):
            earlier = self.instructions[place - 1]
            clashes = _clashes(earlier, new)
            go_in_step = all(first == second for first, second in clashes)
            if isinstance(earlier, Loop) and earlier.fuses and go_in_step and {*earlier.views} & {*new.views}:
                earlier.assignments += new.assignments
                earlier.reads += new.reads
                earlier.writes += new.writes
                return
            if clashes:
                break
            place -= 1
        is_tiny = place < end and math.prod(new.writes[0].shape) <= _TINY
        self.instructions.insert(place if is_tiny else end, new)

    def _assignment(self, target: Tensor, expression: str, sources: tuple[Tensor, ...]) -> Assignment:
        """Without the axes of length 1, so that more loops have equal shapes."""
        views = [self.view(tensor.expand(target.shape).squeeze()) for tensor in (target, *sources)]
        return Assignment(views[0], expression, tuple(views[1:]))

    def _block(self, tensor: Tensor, is_temporary: bool) -> Block:
        storage = tensor.untyped_storage()
        key = address_of(tensor), storage.nbytes()
        if key not in self._blocks:
            self._blocks[key] = Block(storage, *key, is_temporary)
        return self._blocks[key]


def _clashes(first: Instruction, second: Instruction) -> list[tuple[View, View]]:
    """The pairs of their views that may share memory, and of which at least one is written."""
    pairs = [(one, other) for one in first.writes for other in second.views]
    pairs += [(one, other) for one in first.reads for other in second.writes]
    return [(one, other) for one, other in pairs if one.block.overlaps(other.block)]
