"""An actor's infos so far, in shared memory. It hands them over when its fragment is full, which a crash prevents."""

import marshal
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from corral.collection.simulators import FinalColumns
from corral.data.shared import Arrays, Layout

NAME = "info_log"
_HEADER_BYTES = 8
"""The log begins with its length. Each record does too."""
_BYTES_FOR_NAMES, _MOST_BYTES_FOR_NAMES = 4096, 1 << 20
"""For each step of a worker, and for all of them."""
_BYTES_FOR_LAST_INFOS, _BYTES_FOR_EVERY_INFO = 64, 512
"""For each step of an env. Pages that are never written take no memory."""

Finals = Mapping[int, Mapping[str, float]]


def layout(steps: int, rows: list[slice], info_format: str) -> Layout:
    """For workers with these `rows`."""
    fewest = min(own.stop - own.start for own in rows)
    own_bytes = _BYTES_FOR_EVERY_INFO if info_format == "numbers" else _BYTES_FOR_LAST_INFOS
    name_bytes = min(steps * _BYTES_FOR_NAMES, _MOST_BYTES_FOR_NAMES)
    return {NAME: (((steps * own_bytes + name_bytes // fewest) // 8,), "i8")}


class InfoLog:
    """One worker's rows of the array. What no longer fits is left out."""

    def __init__(self, array: np.ndarray) -> None:
        self._length = array.reshape(-1)[:1].data
        self._bytes = array.reshape(-1)[1:].view(np.uint8).data

    def clear(self) -> None:
        self._length[0] = 0

    def add(self, step: int, finals: Finals, batches: Sequence[FinalColumns], numbers: Arrays) -> None:
        """Keep the last infos of the episodes that ended in a step, and [rows] the numbers of all its infos."""
        columns = [(_packed(rows), _all_packed(own)) for rows, own in batches]
        record = marshal.dumps((step, finals, columns, _all_packed(numbers)))  # type: ignore[arg-type]
        start = self._length[0]
        stop = start + _HEADER_BYTES + len(record)
        if stop <= len(self._bytes):
            self._bytes[start:stop] = len(record).to_bytes(_HEADER_BYTES, "little") + record
            self._length[0] = stop

    def records(self) -> Iterator[tuple[int, Finals, list[FinalColumns], Arrays]]:
        start = 0
        while start < self._length[0]:
            body = start + _HEADER_BYTES
            start = body + int.from_bytes(self._bytes[start:body], "little")
            step, finals, columns, numbers = marshal.loads(self._bytes[body:start])
            batches = [FinalColumns(np.frombuffer(rows).astype(int), _unpacked(own)) for rows, own in columns]
            yield step, finals, batches, _unpacked(numbers)


def _packed(values: np.ndarray) -> bytes:
    return values.astype(float, copy=False).tobytes()


def _all_packed(arrays: Arrays) -> dict[str, bytes]:
    return {name: _packed(values) for name, values in arrays.items()}


def _unpacked(packed: Mapping[str, bytes]) -> Arrays:
    return {name: np.frombuffer(values) for name, values in packed.items()}
