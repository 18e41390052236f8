"""Carries an actor's warnings to the user's process, in a shared array of its fragment.

The board outlives the actor and keeps every notice, so the reader can tell what is new without any state.
"""

import sys
from collections.abc import Iterable

import numpy as np

from corral.data.shared import Arrays, Layout
from corral.errors import warn
from corral.host.envs.notices import topic
from corral.terminal import printable

BOARD = "notices"
_POSTED_FOR = "notices_posted_for"
LAYOUT: Layout = {BOARD: ((4096,), "u1"), _POSTED_FOR: ((), "i8")}
"""A row of the board holds notices as text, each after a mark that says whether it is new."""

_NEW = b"\1"
_OLD = b"\2"


def post(board: np.ndarray, notice: str) -> None:
    """Write in the first of an actor's rows [rows, bytes] that has room, or else in its log."""
    entry = np.frombuffer(_NEW + printable(notice).encode(), np.uint8)
    for row in board:
        used = np.count_nonzero(row)
        if used + len(entry) <= len(row):
            row[used : used + len(entry)] = entry
            return
    print(notice, file=sys.stderr)


def begin_fragment(fragment: Arrays, first_step: int, start: int) -> None:
    """Mark an actor's notices as old, unless it is taking over, from step `start`, their own fragment."""
    board = fragment[BOARD]
    posted_for = fragment[_POSTED_FOR]
    # 0 means no fragment yet, and then the notices of a resumed run's first steps are still due.
    is_another = posted_for[0] != 0 and (start == 0 or posted_for[0] != first_step + 1)
    if is_another and board[0, 0]:
        _mark_as_old(board)
    posted_for[:] = first_step + 1


def warn_after_failure(board: np.ndarray, rows: slice, topics: set[str]) -> None:
    """Warn now of what a failed actor has posted, since it may be why no fragment is ever finished."""
    old, _ = read(board)
    _, new = read(board[rows])
    topics.update(map(topic, old))
    warn_once(new, topics)
    _mark_as_old(board[rows])


def _mark_as_old(board: np.ndarray) -> None:
    for row in np.flatnonzero(board[:, 0]):
        board[row, board[row] == ord(_NEW)] = ord(_OLD)


def read(board: np.ndarray) -> tuple[list[str], list[str]]:
    """The old and the new notices of a board [..., bytes]."""
    old: list[str] = []
    new: list[str] = []
    for row in board[board[..., 0] != 0]:
        delivered, *fresh = row.tobytes().rstrip(b"\0").split(_NEW)
        old += [entry.decode(errors="replace") for entry in delivered.split(_OLD)[1:]]
        new += [entry.decode(errors="replace") for entry in fresh]
    return old, new


def warn_of_new(board: np.ndarray, topics: set[str]) -> None:
    old, new = read(board)
    topics.update(map(topic, old))
    warn_once(new, topics)


def warn_once(notices: Iterable[str], topics: set[str]) -> None:
    """Warn of the notices whose topic is not among `topics`, and add it."""
    for notice in notices:
        warn(notice, once=topics, topic=topic(notice))
