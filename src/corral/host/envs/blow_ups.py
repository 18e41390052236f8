"""Keeps count of the values that are not finite, for a host whose steps go to a learner."""

from __future__ import annotations

from ...data.shared import Arrays
from ..progress import ENV, Progress
from .notices import Notices
from .values import BadValue, NonFinite

_TOLERATED_STEPS = 4
"""An env may lose one step in this many for ever."""
_FLOOD_LEVEL = 25
"""How many steps it may lose beyond that."""

_TERMINATED = (
    "in a step that terminates its episode. That counts as a termination, with its reward if that is finite "
    "and with 0 if not."
)
_CUT = (
    "in a step that does not terminate its episode. Corral cuts such an episode, learns nothing from that "
    "step, and starts a new episode. To make a blow-up cost something, return terminated=True and a penalty."
)
_AT_RESET = "after a reset. Corral does not use such an episode, and starts another."


class BlowUps:
    """Counts each one in the step arrays, tells the user of the first, and raises at a flood."""

    def __init__(self, arrays: Arrays, notices: Notices, progress: Progress, strict: bool) -> None:
        """With `strict`, the first one is a failure."""
        self._counts = arrays["non_finite"]
        self._levels = arrays["flood_level"]
        self._notices = notices
        self._progress = progress
        self._strict = strict
        self._step = 0
        self._latest_step: dict[int, int] = {}
        self._has_counted = True

    def begin_step(self) -> None:
        self._step += 1
        if self._has_counted:
            self._counts[:] = 0
            self._has_counted = False

    def pass_steps(self, count: int) -> None:
        """So many steps have gone by in which all was finite."""
        self._step += count

    def in_step(self, row: int, found: NonFinite, terminated: bool) -> None:
        """A termination is the env's own way to end an episode, so no number of them is a flood."""
        self._count(row, found, _TERMINATED if terminated else _CUT)
        if not terminated:
            self._raise_level(row, found)

    def in_reset(self, row: int, found: NonFinite) -> None:
        self._count(row, found, _AT_RESET)
        self._raise_level(row, found)

    def _count(self, row: int, found: NonFinite, consequence: str) -> None:
        if self._strict:
            self._fail(row, f"{found.label} is not finite ({found.value})")
        self._counts[row] += 1
        self._has_counted = True
        self._notices.add(row, f"{found.label} is not finite {consequence}", str(found.value))

    def _raise_level(self, row: int, found: NonFinite) -> None:
        """The level outlives the worker, so a replacement that has not cured the env fails at once."""
        drained = (self._step - self._latest_step.get(row, 0)) / _TOLERATED_STEPS
        self._latest_step[row] = self._step
        self._levels[row] = max(self._levels[row] - drained, 0) + 1
        if self._levels[row] > _FLOOD_LEVEL:
            self._fail(
                row,
                f"{found.label} is not finite ({found.value}) in more than 1 in {_TOLERATED_STEPS} of the steps "
                f"and resets of {self._notices.env(row)}, which leaves too little to learn from. Look for a "
                "division by zero or an unstable simulation in the env",
            )

    def _fail(self, row: int, message: str) -> None:
        self._progress.words[ENV] = row
        raise BadValue(message)
