"""Checks an env's values: whether they fit their space, and whether they are finite. Tensors are taken too."""

from __future__ import annotations

from typing import Any, Dict, NamedTuple, Sequence

import numpy as np

from ..data.spaces import Leaf, summary
from ..data.tensors import is_tensor, like, to_numpy
from .notices import Notices

FLOAT32_MAX = float(np.finfo(np.float32).max)
_FEW_VALUES = 64
"""Up to here, Python's `min` and `max` are quicker than NumPy's."""


class BadValue(Exception):
    """An env returned something that its space or the learner cannot hold."""


class NonFinite(NamedTuple):
    """A NaN, an infinity or a number too large for float32, and the key that had it."""

    label: str
    value: float


NonFiniteRows = Dict[int, NonFinite]


def lone_number(reward: Any) -> float:
    if isinstance(reward, (int, float)):
        return float(reward)
    if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "biuf":
        raise BadValue(f"reward is {reward!r}, but it must be one number")
    return float(np.asarray(reward).item())


def is_learnable(values: Any) -> bool:
    """Finite, also as float32, which is what networks compute in."""
    if type(values) is not np.ndarray and is_tensor(values):
        return not values.is_floating_point() or bool(values.float().isfinite().all())
    if values.dtype.kind != "f" or float(np.vdot(values, values)) <= FLOAT32_MAX:  # The quick, usual way out.
        return True
    return float(np.abs(values).max()) <= FLOAT32_MAX


def non_finite_rows(label: str, values: Any, rows: Sequence[int]) -> NonFiniteRows:
    """The first value that is not learnable in each row. `values` [len(rows), ...] belong to `rows`."""
    table = to_numpy(values.double() if is_tensor(values) else values).astype(float).reshape(len(rows), -1)
    is_bad = ~(np.abs(table) <= FLOAT32_MAX)
    return {
        int(rows[position]): NonFinite(label, float(table[position, is_bad[position].argmax()]))
        for position in np.flatnonzero(is_bad.any(axis=1)).tolist()
    }


class WholeNumberCheck:
    """Notices the values of an integer leaf that its dtype changes, or that are none of its choices."""

    def __init__(self, leaf: Leaf, notices: Notices) -> None:
        self._leaf = leaf
        self._notices = notices
        self._is_lossless = True
        self._choices = choices(leaf)
        """None for a Box, and once a value beyond them has been noticed."""
        if self._choices:
            self._always_allowed = int(np.max(self._choices[0])), int(np.min(self._choices[1]))

    def check(self, given: Any, stored: Any, rows: Sequence[int]) -> None:
        """`given` [len(rows), ...] is what the envs returned, and `stored` the same in the leaf's dtype."""
        if self._is_lossless and given.dtype != stored.dtype:
            problem = (
                "has fractions or numbers that its dtype cannot hold, so they are cut or wrap around. "
                "Scale them to fit, or declare a Box of floats."
            )
            # What is not finite has rules of its own in training, but any other reader gets a wrong number.
            self._is_lossless = not self._notice(given != stored, given, rows, problem)
        if self._choices and not self._is_surely_allowed(stored):
            lowest, highest = (like(stored, bound) for bound in self._choices)
            problem = (
                "has values outside that space. A policy cannot tell such choices apart or learn from them. "
                "Declare a space that holds every value."
            )
            if self._notice((stored < lowest) | (stored > highest), given, rows, problem):
                self._choices = None

    def _is_surely_allowed(self, stored: Any) -> bool:
        lowest, highest = self._always_allowed
        if type(stored) is np.ndarray and stored.size <= _FEW_VALUES:
            numbers = stored.ravel().tolist()
            return lowest <= min(numbers) and max(numbers) <= highest
        return False

    def _notice(self, is_wrong: Any, given: Any, rows: Sequence[int], problem: str) -> bool:
        if not is_wrong.any():
            return False
        place = tuple(np.argwhere(to_numpy(is_wrong))[0].tolist())
        text = f"{self._leaf.label('observation')} is declared as {summary(self._leaf.space)}, but {problem}"
        self._notices.add(int(rows[place[0]]), text, str(to_numpy(given[place])))
        return True


def whole_number_check(leaf: Leaf, notices: Notices) -> WholeNumberCheck | None:
    """None for a leaf of floats, of objects, or of nothing."""
    is_whole = np.dtype(leaf.dtype).kind in "biu" and 0 not in leaf.shape
    return WholeNumberCheck(leaf, notices) if is_whole else None


def choices(leaf: Leaf) -> tuple[np.ndarray, np.ndarray] | None:
    """The lowest and the highest value of a leaf of discrete choices. None for a Box."""
    space = leaf.space
    if space["kind"] == "Box":
        return None
    count = 2 if space["kind"] == "MultiBinary" else space.get("nvec", space.get("n"))
    lowest = np.array(space.get("start", 0), np.int64)
    return lowest, np.array(lowest + np.asarray(count, np.int64) - 1)


def cast(given: np.ndarray, dtype: Any) -> np.ndarray:
    """NumPy's own conversion, without its warning, since `WholeNumberCheck` gives a better one."""
    if given.dtype == dtype:
        return given
    with np.errstate(invalid="ignore"):
        return given.astype(dtype)
