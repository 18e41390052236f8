"""Keeps two machines' copies of a worker's rows alike. The sides take turns, and send only what changed."""

import numpy as np

from corral.data import history
from corral.data.shared import Arrays

Changes = dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]
"""By array: the numbers of the changed blocks, those blocks, and the bytes after the last whole block."""

_BLOCK_BYTES = 1024


class Mirror:
    def __init__(self, arrays: Arrays) -> None:
        """The other side's arrays must be all zeros, or have had the same changes."""
        self._own = {name: _blocks(array.reshape(-1).view(np.uint8)) for name, array in arrays.items()}
        self._theirs = {name: _blocks(np.zeros(array.nbytes, np.uint8)) for name, array in arrays.items()}

    def changes(self, with_history: bool) -> Changes:
        """The history is large, so single steps leave it out. It catches up whenever it is needed."""
        found = {}
        for name, (blocks, rest) in self._own.items():
            if with_history or not name.startswith(history.PREFIX):
                their_blocks, their_rest = self._theirs[name]
                numbers = np.flatnonzero((blocks != their_blocks).any(axis=1))
                if len(numbers) or rest.tobytes() != their_rest.tobytes():
                    found[name] = numbers, blocks[numbers], rest.copy()
        _write(self._theirs, found)
        return found

    def apply(self, changes: Changes) -> None:
        _write(self._own, changes)
        _write(self._theirs, changes)


def _blocks(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    whole = len(data) - len(data) % _BLOCK_BYTES
    return data[:whole].view(np.uint64).reshape(-1, _BLOCK_BYTES // 8), data[whole:]


def _write(arrays: dict[str, tuple[np.ndarray, np.ndarray]], changes: Changes) -> None:
    for name, (numbers, blocks, rest) in changes.items():
        arrays[name][0][numbers], arrays[name][1][:] = blocks, rest
