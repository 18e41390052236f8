"""Shared replay: each member stores its own steps, and learns from those of all.

Every member draws samples from its own rings, as it would alone. The samples are then dealt among the members, so
priorities, hindsight and the kernels know nothing of it.
"""

from typing import Any

import numpy as np

from corral.data.tensors import like
from corral.learning.replay import Places
from corral.learning.shards import ProcessGroup

_KEPT_SHARE = 0.25
"""Of a batch, so much is not dealt: a critic misjudges a policy whose steps it hardly sees (Zheng and Cheng 2023)."""


class AllMembers(ProcessGroup):
    """The members of one process as a group, whose statistics are of all their steps."""

    def __init__(self, members: int) -> None:
        self.size = members

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values.mean(axis=0, keepdims=True), self.size, axis=0)


def dealers(members: int, updates: range, samples: int) -> np.ndarray:
    """[P, updates, samples] the member from whose rings each sample comes. Each one gives as many as it gets."""
    kept = int(_KEPT_SHARE * samples)
    dealt = samples - kept
    turns = np.arange(updates.start * dealt, updates.stop * dealt).reshape(len(updates), dealt)
    distances = np.pad(turns, [(0, 0), (kept, 0)])
    return (np.arange(members)[:, None, None] + distances) % members


def dealt(table: Any, sources: np.ndarray) -> Any:
    """A table [P, updates, samples], with each entry from its member in `sources`."""
    updates, samples = sources.shape[1:]
    index = sources * (updates * samples) + np.arange(updates * samples).reshape(updates, samples)
    return table.reshape(-1)[like(table, index)]


def dealt_places(places: Places, sources: np.ndarray) -> Places:
    rings = places.rings + 0 * places.slots  # They may have one entry for each member.
    return Places(dealt(rings, sources), dealt(places.slots, sources))
