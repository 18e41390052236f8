"""Turns the operations that a function runs on the CPU, backward pass included, into instructions."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from corral.policy.torch.compiling.expressions import C_TYPES, expression_of
from corral.policy.torch.compiling.inspection import Inspection, address_of, name_of, tensors_in
from corral.policy.torch.compiling.instructions import TorchCall
from corral.policy.torch.compiling.listing import Listing
from corral.policy.torch.compiling.lowerings import LOWERINGS
from corral.policy.torch.private import arguments_by_name, tree_map_only

_ONLY_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_CONSTANT = {"arange", "linspace", "eye"}
"""These come out the same at every call, unless they are given a tensor."""


class Recorder(Inspection):
    """A view is no instruction: it only says where an instruction's values lie."""

    def __init__(self, changed: Iterable[Tensor]) -> None:
        super().__init__(changed, "cpu")
        self.listing = Listing()

    def _record(
        self,
        operation: Any,
        args: tuple,
        kwargs: dict,
        result: Any,
        written: list[Tensor],
        made: list[Tensor],
    ) -> None:
        listing, name = self.listing, name_of(operation)
        for tensor in made:
            listing.add_temporary(tensor)
        outputs = written + made
        is_check = result is None
        has_effect = is_check or any(tensor.numel() for tensor in outputs)
        if torch.Tag.inplace_view in operation.tags or name in _ONLY_ALLOCATING or not has_effect:
            return
        if name == "lift_fresh" or (name in _CONSTANT and not tensors_in([args, kwargs])):
            name, operation, args, kwargs = "clone", torch.ops.aten.clone.default, (result.clone(),), {}
        arguments = arguments_by_name(operation, args, kwargs)
        if self._lower(name.removesuffix("_"), arguments, result, outputs):
            return
        fresh, returned = set(map(address_of, made)), enumerate(tensors_in(result))
        results = {place: listing.view(tensor) for place, tensor in returned if address_of(tensor) in fresh}
        reads, writes = ([*map(listing.view, tensors_in(some))] for some in (arguments, outputs))
        args, kwargs = tree_map_only(Tensor, listing.view, (args, kwargs))
        listing.add(TorchCall(reads, writes, operation, args, kwargs, results))

    def _lower(self, name: str, arguments: dict[str, Any], result: Any, outputs: Sequence[Tensor]) -> bool:
        """Add instructions in C++ for an operation. Returns whether there are such."""
        if "out" in arguments or any(one.dtype not in C_TYPES for one in tensors_in([arguments, result])):
            return False
        if name in LOWERINGS:
            return LOWERINGS[name](self.listing, result, **arguments)
        if len(outputs) == 1 and (found := expression_of(name, arguments, outputs[0].dtype)):
            self.listing.assign(outputs[0], found[0], *found[1])
            return True
        return False
