"""Algorithms whose Python a recording would freeze, with the words by which a run says so."""

import functools
import itertools
import random
import types

import numpy as np
import torch
from own_algorithm import PenalisedGradient


def cases():
    """By name: a class with state of its own, a callback, and the words."""
    held = types.SimpleNamespace(weight=1.0, calls=0, table=np.ones(1))
    counts, generator, tally = itertools.count(), random.Random(0), torch.zeros((), device="cpu")

    def weighted(weight):
        class Weighted(PenalisedGradient):
            factor = 1.0

            def loss(self, batch):
                return super().loss(batch) + weight(self, batch) * self.value(batch.critic_observation).mean()

        return Weighted

    def counting(*_):
        held.calls += 1
        return float(held.calls > 9)

    def printing(*_):
        print(end="")
        return 1.0

    def drawing(*_):
        return np.random.default_rng(0).random()

    by_class = weighted(lambda self, _: self.factor)
    reads = "unrepeatables.py:[0-9]+ reads a tensor's value"
    unchanged = {
        "counter": (counting, "held.calls has changed"),
        "iterator": (lambda *_: next(counts) % 3, "uses counts"),
        "tensor as a counter": (lambda *_: tally.add_(1).clone(), "changes a tensor"),
        "branch": (lambda _, batch: 1 if batch.advantage[0] > 0 else -1, reads),
        "list of values": (lambda _, batch: batch.advantage.tolist()[0], reads),
        "tensor of tensors": (lambda _, batch: torch.tensor([batch.advantage[0]]).sum(), reads),
        "mask": (lambda _, batch: batch.advantage[batch.advantage > 0].sum(), "shape depends on values"),
        "print": (printing, "uses print"),
        "random": (lambda *_: generator.random(), "uses generator"),
        "numpy": (drawing, "uses numpy.random"),
    }
    changed = {
        "class": (by_class, lambda *_: setattr(by_class, "factor", -1.0), "Weighted.factor has changed"),
        "object": (
            weighted(lambda *_: held.weight),
            lambda *_: setattr(held, "weight", -1.0),
            "held.weight has",
        ),
        "array": (
            weighted(lambda *_: held.table[0]),
            lambda *_: held.table.fill(-1),
            "held.table has changed",
        ),
        "global": (weighted(lambda *_: WEIGHT), functools.partial(_set_weight, -1.0), "WEIGHT has changed"),
    }
    _set_weight(1.0)
    idle = {name: (weighted(weight), lambda *_: None, words) for name, (weight, words) in unchanged.items()}
    return idle | changed


WEIGHT = 1.0


def _set_weight(weight, *_):
    global WEIGHT
    WEIGHT = weight
