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
COMMON = "common."
"""An array whose name starts so gets no such axis, and every worker sees all of it."""

_CACHE_LINE_BYTES = 64


def anonymous_file() -> BinaryIO:
    """A file with no name: it takes nothing from /dev/shm, and goes when its last user does."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("corral"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def layout_bytes(layout: Layout, rows: int) -> int:
    return sum(_padded_bytes(shape, dtype) for shape, dtype in _whole(layout, rows).values())


def map_arrays(descriptor: int, layout: Layout, rows: int) -> Arrays:
    """Map the layout onto a file of `layout_bytes`, or onto private memory if the descriptor is -1."""
    memory = mmap.mmap(descriptor, layout_bytes(layout, rows))
    arrays, offset = {}, 0
    for name, (shape, dtype) in _whole(layout, rows).items():
        arrays[name] = np.ndarray(shape, dtype, memory, offset)
        offset += _padded_bytes(shape, dtype)
    return arrays


def _whole(layout: Layout, rows: int) -> Layout:
    """The shapes with their leading axis of envs."""
    return {
        name: (shape if name.startswith(COMMON) else (rows, *shape), dtype)
        for name, (shape, dtype) in layout.items()
    }


def _padded_bytes(shape: tuple[int, ...], dtype: str) -> int:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return math.ceil(size / _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
