"""Tells a value that an env always gets wrong, which no restart cures, from a glitch."""

from __future__ import annotations

import traceback

from ...data.refusal import FIRST_EPISODE, FIRST_STEP, Hint, add_hint, hint_of, note_onset
from .values import BadValue

_READERS = ("corral.host.", "corral_host.", "gymnasium.vector.", "gymnasium.wrappers.")
"""The packages that take what an env returns apart."""
_ADVICE = (
    "An env's reset() must return (observation, info), and its step() (observation, reward, terminated, truncated, "
    "info): an observation that fits its space, one number as reward, two bools and a dict."
)


class Probation:
    """How far a worker's envs have come without a failure. Their host keeps this up to date."""

    def __init__(self) -> None:
        self.has_stepped = False
        self.has_ended_episode = False

    def judge(self, error: Exception) -> None:
        """If the error is about a value that an env returned, note on it how early that came."""
        if self.has_stepped and self.has_ended_episode:
            return
        if not isinstance(error, BadValue):
            if hint_of(error) or not _is_from_reader(error):
                return
            add_hint(error, Hint(_ADVICE))
        note_onset(error, FIRST_EPISODE if self.has_stepped else FIRST_STEP)


def _is_from_reader(error: Exception) -> bool:
    """Whether the env had returned, and what it gave made the code that took it fail."""
    if not isinstance(error, (LookupError, TypeError, ValueError)):
        return False
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = [name for name in modules if name.partition(".")[0] != "numpy"]
    return callers[-1].startswith(_READERS)
