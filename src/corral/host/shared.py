"""Named arrays in one anonymous file, which a parent and its workers all map."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from typing import BinaryIO, Dict, Tuple

import numpy as np

Arrays = Dict[str, np.ndarray]
Layout = Dict[str, Tuple[Tuple[int, ...], str]]
"""Each array's shape for one env, and its dtype. Every array gets a leading axis of envs."""

_CACHE_LINE_BYTES = 64


def anonymous_file() -> BinaryIO:
    """A file with no name: it takes nothing from /dev/shm, and goes when its last user does."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("corral"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def layout_bytes(layout: Layout, rows: int) -> int:
    return sum(_padded_bytes(rows, shape, dtype) for shape, dtype in layout.values())


def map_arrays(descriptor: int, layout: Layout, rows: int) -> Arrays:
    """Map the layout onto a file of `layout_bytes`, or onto private memory if the descriptor is -1."""
    memory = mmap.mmap(descriptor, layout_bytes(layout, rows))
    arrays, offset = {}, 0
    for name, (shape, dtype) in layout.items():
        arrays[name] = np.ndarray((rows, *shape), dtype, memory, offset)
        offset += _padded_bytes(rows, shape, dtype)
    return arrays


def _padded_bytes(rows: int, shape: tuple[int, ...], dtype: str) -> int:
    size = rows * math.prod(shape) * np.dtype(dtype).itemsize
    return -(-size // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
