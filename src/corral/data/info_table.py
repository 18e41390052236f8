"""The shared array for infos that all hold the same numbers, as most simulators' do on most steps.

Each env's numbers are packed into its row. A worker's reply then holds only their *form*, which names the keys and
their types. So no side has to remember what the other knows, and a reply that is lost leaves nothing stale.
"""

from __future__ import annotations

import json
import struct
from typing import Sequence

import numpy as np

from .shared import Layout

NAME = "info_table"
_ROW_BYTES = 512
LAYOUT: Layout = {NAME: ((_ROW_BYTES,), "u1")}

CHARACTERS = {
    float: "d",
    np.float64: "d",
    np.float32: "f",
    int: "q",
    np.int64: "q",
    np.int32: "i",
    bool: "?",
}
"""The types that a row can hold, each with the character that `struct` and NumPy know it by."""


def form_of(keys: Sequence[str], characters: str) -> bytes:
    return json.dumps([keys, characters]).encode()


def packer_of(characters: str, rows: int) -> struct.Struct | None:
    """Packs the values of that many rows, one row after another. None if a row has no room for them."""
    spare_bytes = _ROW_BYTES - struct.calcsize(f"={characters}")
    return struct.Struct("=" + f"{characters}{spare_bytes}x" * rows) if spare_bytes >= 0 else None


def views(table: np.ndarray, form: bytes) -> dict[str, np.ndarray]:
    """By key, [rows] a view of the table, which is right for the rows that were written in this form."""
    keys, characters = json.loads(form)
    found, start = {}, 0
    for key, character in zip(keys, characters):
        dtype = np.dtype(np.int64 if character == "q" else character)
        found[key] = table[:, start : start + dtype.itemsize].view(dtype)[:, 0]
        start += dtype.itemsize
    return found
