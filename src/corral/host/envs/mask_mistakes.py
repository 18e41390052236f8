"""Says when an env's exception may come from its action mask: one that the run does not use, or an inverted one."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ...data.refusal import Hint, Refusal, add_hint
from ...data.tensors import to_numpy
from . import masking
from .values import BadValue

_MOST_CHECKS = 1000
"""Each slows a step, and a mask may never rule out an action that is taken."""


class UnusedMask:
    """Reads the masks in a worker's first infos. Its holder drops it once the env has survived an illegal action."""

    def __init__(self, reader: masking.MaskReader) -> None:
        self.form = reader.form
        self._reader = reader
        self._checks_left = _MOST_CHECKS

    @property
    def is_watched(self) -> bool:
        return self._checks_left > 0

    def read(self, info: Any) -> np.ndarray:
        """The mask [*batch, options]. One that cannot be read allows everything, since the run does not need it."""
        self._checks_left -= 1
        try:
            return to_numpy(self._reader.read(masking.mask_in(info)))
        except Exception:
            self._checks_left = 0
            return self._reader.read(None)

    def blame(self, error: Exception, env_name: str, action: Any) -> None:
        """For the failure of the first step that had an illegal action. Only a repeat shows that it was no chance."""
        if _is_envs_own(error):
            text = (
                f"{masking.IN_INFO} rules out the action {action} for {env_name}, and that step failed with {error!r}. "
                "This run does not use masks. Start a new one with --action-mask."
            )
            add_hint(error, Hint(text, refuses_if_repeated=True))


def mention_unused(reader: masking.MaskReader, info: Any, say: Callable[[str], None]) -> UnusedMask | None:
    """After the first reset of an env that declares no mask, `say` if it has one. Returns any that can be watched."""
    if not reader.form.options or reader.given(None, info) is None:
        return None
    if reader.source == masking.FROM_METHOD:  # It went unused, so it is about an inner env's actions.
        return None
    say(
        f"The env says in {reader.source} which actions are legal. That shows only once a run has begun, so this "
        "one also tries illegal actions, and learns what the env makes of them. Start it with --action-mask to rule "
        "them out, or with --no-action-mask to go without this warning."
    )
    return UnusedMask(reader) if reader.source == masking.IN_INFO else None


def suspect_inversion(error: Exception) -> None:
    """For the failure of a worker's first step with masks. An inverted mask allows only illegal actions."""
    if _is_envs_own(error):
        add_hint(
            error, Hint(f"The env failed on the first action that its mask allowed. {masking.IF_INVERTED}")
        )


def _is_envs_own(error: Exception) -> bool:
    return not isinstance(error, (Refusal, BadValue))
