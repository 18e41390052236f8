"""CUDA graphs: a capture runs nothing, and a replay runs the same operators on the same memory."""

import contextlib
import gc

import torch
from torch.utils._python_dispatch import _disable_current_modes

from pretend_cuda.places import card, storage_of, tensors_in

_ALL_BITS = 255
"""As a float, a NaN."""


class Graph:
    def __init__(self):
        self._operators = []
        self._storages = {}
        """Those that the graph's operators make, by id."""

    def record(self, operator, arguments, keywords):
        """The operator is run for the shapes of its results, unless it would change memory outside the graph."""
        changes_first = operator._schema.is_mutable
        if changes_first and id(storage_of(arguments[0])) not in self._storages:
            self._operators.append((operator, arguments, keywords, []))
            return arguments[0]
        results = operator(*arguments, **keywords)
        made = [] if changes_first else tensors_in(results)
        self._operators.append((operator, arguments, keywords, made))
        self._storages.update({id(storage): storage for storage in map(storage_of, made)})
        return results

    def replay(self):
        with _unobserved():
            for operator, arguments, keywords, made in self._operators:
                results = operator(*arguments, **keywords)
                for kept, result in zip(made, tensors_in(results) if made else [], strict=True):
                    kept.copy_(result)

    def spoil(self):
        with _unobserved():
            for storage in self._storages.values():
                storage.fill_(_ALL_BITS)


@contextlib.contextmanager
def capturing(graph, **_):
    if gc.isenabled():  # CUDA only fails in the captures in which that happens.
        raise RuntimeError("CUDA error: the garbage collector may free another graph during this capture")
    card.capture = graph
    try:
        yield
    finally:
        card.capture = None
    graph.spoil()


@contextlib.contextmanager
def _unobserved():
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield
