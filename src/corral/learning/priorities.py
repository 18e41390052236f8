"""Prioritised replay (Schaul et al. 2016): a transition is drawn in proportion to its priority."""

import math

import numpy as np

from corral.data.shared import Arrays
from corral.learning.replay import Outcomes, Places, Replay
from corral.learning.shards import PER_ENV
from corral.learning.sharing import dealt

_BLOCK = 32
"""A draw first finds a block of so many slots by their sum, and then a slot in it."""
_SMALLEST = 1e-12
_LARGEST = 1e30
"""Priorities are kept within these, so that every transition can be drawn, and their sum is finite."""


class Priorities:
    """A priority for each slot of a replay, or 0 if it holds no transition. All of it is in the learner's state."""

    SLOT_BYTES = 4 + (8 + 1) / _BLOCK

    def __init__(self, replay: Replay, state: Arrays) -> None:
        self._replay = replay
        members, envs = replay.written.shape
        self._blocks_per_env = math.ceil(replay.slots / _BLOCK)
        arrays: Arrays = {
            "priorities": np.zeros((members, envs, self._blocks_per_env * _BLOCK), np.float32),
            "priority_sums": np.zeros((members, envs, self._blocks_per_env)),
            "transition_counts": np.zeros((members, envs, self._blocks_per_env), np.uint8),
            "highest_priority": np.ones((members, envs), np.float32),
        }
        state.update({PER_ENV + name: array for name, array in arrays.items()})
        self._by_slot = {PER_ENV + name: array for name, array in arrays.items() if array.ndim == 3}
        self._values = arrays["priorities"].reshape(-1)
        self._sums = arrays["priority_sums"].reshape(members, -1)
        self._counts = arrays["transition_counts"].reshape(members, -1)
        """How many slots of each block hold a transition."""
        self._highest = arrays["highest_priority"]
        self._drawn: list[np.ndarray] = []
        """Where in `_values` the samples [P, updates, B] since the last fragment are."""

    def held(self) -> Arrays:
        """Views of the state's arrays, without the blocks that the replay has not reached yet."""
        blocks = min(self._replay.written.max() // _BLOCK + 1, self._blocks_per_env)
        return {
            name: array[..., : blocks * array.shape[-1] // self._blocks_per_env]
            for name, array in self._by_slot.items()
        }

    def fitted(self, saved: Arrays) -> Arrays:
        """Those arrays of a snapshot, cut or filled up to the size of this replay."""
        fitted = {}
        for name in saved.keys() & self._by_slot.keys():
            width = self._by_slot[name].shape[-1]
            kept = saved[name][..., :width]
            fitted[name] = np.pad(kept, [(0, 0), (0, 0), (0, width - kept.shape[-1])])
        return fitted

    def admit(self, written: np.ndarray) -> None:
        """Give the transitions stored since the replay had `written` so many the member's highest priority so far."""
        places = self._replay.places_since(written)
        is_valid = Outcomes.of(self._replay.read("outcomes", places)).valid
        rows = places.rings // self._replay.slots
        highest = self._highest.max(axis=1)[rows // self._highest.shape[1]]
        index = rows * self._blocks_per_env * _BLOCK + places.slots
        self._set(index, highest * is_valid)
        blocks = index // _BLOCK
        self._counts.reshape(-1)[blocks] = np.count_nonzero(self._values.reshape(-1, _BLOCK)[blocks], axis=1)
        self._drawn.clear()

    def choose(self, words: np.ndarray, sources: np.ndarray | None = None) -> tuple[Places, np.ndarray]:
        """The places that random words [P, updates, B] choose, and their importance weights.

        A weight is the chance under uniform draws over the real chance. It is 1 where a member has no transition.
        With `sources`, the samples are dealt as in shared replay. A step then has the priority that it was last given.
        """
        members, blocks_per_member = self._sums.shape
        fractions = (words >> np.uint64(11)).reshape(members, -1) * 2.0**-53
        bounds = self._sums.cumsum(axis=1)
        totals = bounds[:, -1:]
        levels = fractions * totals
        blocks = np.stack(
            [own.searchsorted(level, "right") for own, level in zip(bounds, levels, strict=True)]
        )
        blocks[totals[:, 0] == 0] = 0
        levels -= np.take_along_axis(bounds - self._sums, blocks, axis=1)
        blocks += np.arange(members)[:, None] * blocks_per_member

        within = self._values.reshape(-1, _BLOCK).take(blocks, axis=0).cumsum(axis=-1, dtype=float)
        # Rounding must not carry a level out of its block, or onto a slot of no priority at either end.
        levels = levels.clip(0, np.nextafter(within[..., -1], 0))
        index = blocks * _BLOCK + (within > levels[..., None]).argmax(axis=-1)

        transitions = self._counts.sum(axis=1, keepdims=True, dtype=np.int64)
        weights = np.ones(index.shape, np.float32)
        np.divide(totals, transitions * self._values[index], out=weights, where=totals > 0)
        index, weights = index.reshape(words.shape), weights.reshape(words.shape)
        if sources is not None:
            index, weights = dealt(index, sources), dealt(weights, sources)
        self._drawn.append(index)
        rows, slots = np.divmod(index, self._blocks_per_env * _BLOCK)
        return Places(rows * self._replay.slots, slots), weights

    def assign(self, priorities: np.ndarray) -> None:
        """New priorities [P, updates, B] for all that was chosen since the last fragment. A NaN changes nothing.

        What was chosen comes first in each batch. Any further samples have no priority.
        """
        index = np.concatenate(self._drawn, axis=1)
        priorities = priorities[..., : index.shape[-1]]
        self._drawn.clear()
        changes = (self._values[index] > 0) & ~np.isnan(priorities)
        priorities = np.where(changes, priorities.clip(_SMALLEST, _LARGEST), 0)
        self._set(index[changes], priorities[changes])
        np.maximum(self._highest, priorities.max(axis=(1, 2))[:, None], out=self._highest)

    def forget(self, members: list[int]) -> None:
        self._values.reshape(len(self._sums), -1)[members] = 0
        self._sums[members] = 0
        self._counts[members] = 0
        self._highest[members] = 1

    def _set(self, index: np.ndarray, priorities: np.ndarray) -> None:
        """Set some priorities. Their blocks' sums are added up afresh, so that no error builds up in them."""
        self._values[index] = priorities
        blocks = index // _BLOCK
        sums = self._values.reshape(-1, _BLOCK).take(blocks, axis=0).sum(axis=1, dtype=float)
        self._sums.reshape(-1)[blocks] = sums
