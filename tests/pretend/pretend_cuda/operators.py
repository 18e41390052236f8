"""Checks the devices of every operator's arguments, and places its results."""

import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pretend_cuda.places import HOST, card, is_pinned, ledger, place_of, storage_of, tensors_in

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten.is_nonzero,
    aten._unique2,
}
_CHECKING = {aten.normal.Tensor_Tensor, aten.normal.float_Tensor}
"""These read a tensor on the host, to check it."""
_UNORDERED = {aten.scatter_add, aten.scatter_add_, aten.index_add, aten.index_add_}
"""These add in whatever order the GPU's threads arrive."""
_ARRIVALS = random.Random(0)


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, and the guard against that would import the compiler in every process."""
        return False

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        with torch._C.DisableTorchFunction():
            return _run(operator, arguments, keywords or {})


def _run(operator, arguments, keywords):
    if operator.is_view or operator is aten._unsafe_view.default:
        return operator(*arguments, **keywords)
    place = _place(operator, arguments, keywords)
    if place is not HOST and card.is_broken:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if place is not HOST and (operator.overloadpacket in _WAITING or operator in _CHECKING):
        ledger.wait(operator)
    if place is not HOST and operator.overloadpacket in _UNORDERED and not card.capture:
        arguments = _shuffled(*arguments)
    if place is not HOST and card.capture:
        results = card.capture.record(operator, arguments, keywords)
    else:
        results = operator(*arguments, **keywords)
    if not operator._schema.is_mutable:
        for result in tensors_in(results):
            storage_of(result).pretend_place = place
    return results


def _shuffled(table, axis, index, values):
    index_axis = axis if index.ndim > 1 else 0
    count = index.shape[index_axis]
    order = torch.tensor(_ARRIVALS.sample(range(count), count), dtype=torch.int64)
    return table, axis, index.index_select(index_axis, order), values.index_select(axis, order)


def _place(operator, arguments, keywords):
    """Where the operator runs."""
    if operator is aten.copy_.default:
        return _place_of_copy(*arguments, **keywords)
    if operator.overloadpacket in _INDEXING and place_of(arguments[0]) is not HOST:
        return _place_of_indexing(operator, *arguments[:3])
    given = tensors_in((arguments, keywords))
    if not given or card.is_told:
        return card.making_on
    # A scalar on the host mixes with any device.
    places = {place_of(tensor) for tensor in given if tensor.ndim or place_of(tensor) is not HOST}
    if len(places) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {places}")
    return places.pop() if places else HOST


def _place_of_copy(target, source, non_blocking=False):
    if place_of(target) != place_of(source) and (source.ndim or place_of(source) is not HOST):
        ledger.move(source, waits=not (non_blocking and (is_pinned(source) or is_pinned(target))))
    return place_of(target)


def _place_of_indexing(operator, table, indices, values=None):
    if table.dtype in (torch.uint16, torch.uint32, torch.uint64):
        raise NotImplementedError(f"{operator} is not implemented for {table.dtype} on a GPU")
    fills = values is not None and values.ndim == 0
    for index in tensors_in(indices):
        if place_of(index) is HOST:
            ledger.move(index)
        elif index.dtype == torch.bool and not fills:  # The size of the result depends on the mask.
            ledger.wait("a mask")
    if values is not None and not fills and place_of(values) != place_of(table):
        raise RuntimeError(f"Expected all tensors to be on the same device in {operator}")
    return place_of(table)
