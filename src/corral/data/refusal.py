"""How a host tells of a mistake that no restart can cure, and of a failure that may be one."""

from __future__ import annotations

from typing import NamedTuple

_HINT = "corral_hint"
_ONSET = "corral_onset"

FIRST_STEP, FIRST_EPISODE = "first step", "first episode"
"""The onsets of a bad value: before a worker has completed a step, and before it has completed an episode."""


class Refusal(Exception):
    """The request is mistaken; the simulator is not at fault. The message is for the user."""


class Hint(NamedTuple):
    """What may have caused an env's own exception."""

    text: str
    refuses_if_repeated: bool = False
    """Whether it counts as a `Refusal` once the worker's replacement has failed with such a hint too."""


def add_hint(error: BaseException, hint: Hint) -> None:
    vars(error)[_HINT] = hint


def hint_of(error: BaseException) -> Hint | None:
    return vars(error).get(_HINT)


def note_onset(error: BaseException, onset: str) -> None:
    vars(error)[_ONSET] = onset


def onset_of(error: BaseException) -> str | None:
    return vars(error).get(_ONSET)
