"""Checks an env's values: whether they fit their space, and whether they are finite. Tensors are taken too."""

from __future__ import annotations

import textwrap
from typing import Any, Dict, NamedTuple, Sequence, Sized

import numpy as np

from ...data.refusal import Refusal
from ...data.spaces import UNBOUNDED, Leaf, summary
from ...data.tensors import is_tensor, like, to_numpy
from .notices import Notices

FLOAT32_MAX = float(np.finfo(np.float32).max)
_FEW_VALUES = 64
"""Up to here, Python's `min` and `max` are quicker than NumPy's."""
_SEVERAL_REWARDS = (
    "If these are objectives, weigh and add them in a wrapper, as MO-Gymnasium's LinearReward does. "
    "If they are the rewards of several agents, give the env PettingZoo's interface."
)
FIT_THE_SPACE = "Return what observation_space declares, or declare what the env returns."


class BadValue(Exception):
    """An env returned something that its space or the learner cannot hold."""


class NonFinite(NamedTuple):
    """A NaN, an infinity or a number too large for float32, and the key that had it."""

    label: str
    value: float


NonFiniteRows = Dict[int, NonFinite]


def lone_number(reward: Any) -> float:
    """A reward that may be inside a list, an array or a tensor."""
    try:
        if isinstance(reward, (float, int)):
            return float(reward)
        array = to_numpy(reward)
        if array.size == 1 and array.dtype.kind in "biuf":
            return float(array.item())
    except (OverflowError, TypeError, ValueError):
        pass
    advice = _SEVERAL_REWARDS if isinstance(reward, Sized) else "Return 0.0 where nothing is earned."
    raise BadValue(f"reward is {textwrap.shorten(repr(reward), 80)}, but it must be one number. {advice}")


def not_one_per_row(name: str, shape: Sequence[int], rows: int) -> BadValue:
    """The error for a batched simulator's rewards or flags."""
    advice = f" {_SEVERAL_REWARDS}" if name == "reward" and len(shape) > 1 else ""
    return BadValue(
        f"{name} has shape {tuple(shape)}, but there are {rows} envs. Return one for each.{advice}"
    )


def is_learnable(values: Any) -> bool:
    """Finite, also as float32, which is what networks compute in."""
    if type(values) is not np.ndarray and is_tensor(values):
        return not values.is_floating_point() or bool(values.float().isfinite().all())
    if values.dtype.kind != "f":
        return True
    flat = values.ravel("K")  # A transposed batch is not copied.
    return float(np.vdot(flat, flat)) <= FLOAT32_MAX or float(np.abs(flat).max()) <= FLOAT32_MAX


def non_finite_rows(label: str, values: Any, rows: Sequence[int]) -> NonFiniteRows:
    """The first value that is not learnable in each row. `values` [len(rows), ...] belong to `rows`."""
    table = to_numpy(values.double() if is_tensor(values) else values).astype(float).reshape(len(rows), -1)
    is_bad = ~(np.abs(table) <= FLOAT32_MAX)
    return {
        int(rows[position]): NonFinite(label, float(table[position, is_bad[position].argmax()]))
        for position in np.flatnonzero(is_bad.any(axis=1)).tolist()
    }


class WholeNumberCheck:
    """Refuses the values of an integer leaf that its dtype changes, or that are none of its choices."""

    def __init__(self, leaf: Leaf, notices: Notices, checks_choices: bool) -> None:
        self._leaf = leaf
        self._notices = notices
        self._choices = choices(leaf) if checks_choices else None
        self._bounds: dict[Any, list[Any]] = {}
        """The lowest and highest choices by the device that they are on, which is None for NumPy."""
        if self._choices:
            self._always_allowed = int(np.max(self._choices[0])), int(np.min(self._choices[1]))

    def check(self, given: Any, stored: Any, rows: Sequence[int], is_terminal: Any = None) -> None:
        """`given` [len(rows), ...] is what the envs returned, and `stored` the same in the leaf's dtype.

        `is_terminal` [len(rows)] marks the final observations of terminated episodes. No network reads those,
        so they may be beyond the choices.
        """
        is_wrong = self.misfits(given, stored, is_terminal)
        if is_wrong is not None:
            self.refuse_any(is_wrong, given, rows)

    def misfits(self, given: Any, stored: Any, is_terminal: Any) -> Any:
        """Where the values do not fit, without waiting for a device. None if they surely all do."""
        is_changed = given != stored if given.dtype != stored.dtype else None
        if not self._choices or self._is_surely_allowed(stored):
            return is_changed
        device = stored.device if is_tensor(stored) else None
        if device not in self._bounds:
            self._bounds[device] = [like(stored, bound) for bound in self._choices]
        lowest, highest = self._bounds[device]
        is_beyond = (stored < lowest) | (stored > highest)
        if is_terminal is not None:
            is_beyond &= (like(stored, is_terminal) == 0).reshape(-1, *[1] * (stored.ndim - 1))
        return is_beyond if is_changed is None else is_changed | is_beyond

    def refuse_any(self, is_wrong: Any, given: Any, rows: Sequence[int]) -> None:
        if not is_wrong.any():
            return
        place = tuple(np.argwhere(to_numpy(is_wrong))[0].tolist())
        value = to_numpy(given[place])
        if cast(value, self._leaf.dtype) == value:
            problem = "A policy would see only zeros in its place. Declare a space that holds every value."
        else:
            problem = (
                "Its dtype would cut that off or wrap it around. Round it to fit, or declare a Box of floats."
            )
        raise Refusal(
            f"{self._leaf.label('observation')} is declared as {summary(self._leaf.space)}, but "
            f"{self._notices.env(int(rows[place[0]]))} gave {value}. {problem}"
        )

    def _is_surely_allowed(self, stored: Any) -> bool:
        lowest, highest = self._always_allowed
        if type(stored) is np.ndarray and stored.size <= _FEW_VALUES:
            numbers = stored.ravel().tolist()
            return lowest <= min(numbers) and max(numbers) <= highest
        return False


def whole_number_check(leaf: Leaf, notices: Notices, checks_choices: bool = True) -> WholeNumberCheck | None:
    """None for a leaf of floats, of objects, or of nothing.

    Only Corral's own policies need `checks_choices`. Any other reader gets such a value as it is.
    """
    is_whole = np.dtype(leaf.dtype).kind in "biu" and 0 not in leaf.shape
    return WholeNumberCheck(leaf, notices, checks_choices) if is_whole else None


def random_values(leaf: Leaf, random: np.random.Generator, rows: int) -> np.ndarray:
    """[rows, ...] uniform in the leaf's range, or within 2 of its only bound, or within 1 of zero."""
    shape = (rows, *leaf.shape)
    if ends := choices(leaf):
        return random.integers(*ends, size=shape, endpoint=True).astype(leaf.dtype)
    low, high = leaf.space["low"].astype(float), leaf.space["high"].astype(float)
    has_floor, has_ceiling = np.abs(low) < UNBOUNDED, np.abs(high) < UNBOUNDED
    low = np.where(has_floor, low, np.where(has_ceiling, high - 2, -1))
    high = np.where(has_ceiling, high, low + 2)
    return (low + (high - low) * random.random(shape)).astype(leaf.dtype)


def choices(leaf: Leaf) -> tuple[np.ndarray, np.ndarray] | None:
    """The lowest and the highest value of a leaf of discrete choices. None for a Box."""
    space = leaf.space
    if space["kind"] == "Box":
        return None
    count = 2 if space["kind"] == "MultiBinary" else space.get("nvec", space.get("n"))
    lowest = np.array(space.get("start", 0), np.int64)
    return lowest, np.array(lowest + np.asarray(count, np.int64) - 1)


def cast(given: np.ndarray, dtype: Any) -> np.ndarray:
    """NumPy's own conversion, without its warning, since `WholeNumberCheck` refuses what it changes."""
    if given.dtype == dtype:
        return given
    with np.errstate(invalid="ignore"):
        return given.astype(dtype)
