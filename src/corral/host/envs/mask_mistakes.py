"""Says when an env's exception may come from its action mask: one that the run does not use, or an inverted one."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ..data.masks import MaskForm
from ..data.spaces import Description
from ..data.tensors import to_numpy
from ..refusal import Hint, Refusal, add_hint
from . import masking
from .values import BadValue

_MOST_CHECKS = 1000
"""Each slows a step, and a mask may never rule out an action that is taken."""


class UnusedMask:
    """Reads the masks of a worker's first steps. Its holder drops it once the env has survived an illegal action."""

    def __init__(self, observation_space: Description, action_space: Description, has_method: bool) -> None:
        self.form = MaskForm(action_space)
        self._source = masking.source_of(observation_space, has_method)
        self._checks_left = _MOST_CHECKS

    @property
    def is_watched(self) -> bool:
        return self._checks_left > 0

    def read(
        self, method: Callable[[], Any] | None, observation: Any, info: Any, batch: tuple[int, ...] = ()
    ) -> np.ndarray:
        """The mask [*batch, options]. One that cannot be read allows everything, since the run does not need it."""
        self._checks_left -= 1
        try:
            return to_numpy(
                self.form.read(masking.given_mask(self._source, method, observation, info), batch)
            )
        except Exception:
            self._checks_left = 0
            return np.ones((*batch, self.form.options), bool)

    def blame(self, error: Exception, env_name: str, action: Any) -> None:
        """For the failure of the first step that had an illegal action. Only a repeat shows that it was no chance."""
        if _is_envs_own(error):
            text = (
                f"{self._source} rules out the action {action} for {env_name}, and that step failed with {error!r}. "
                "This run does not use masks. Start a new one with --action-mask."
            )
            add_hint(error, Hint(text, refuses_if_repeated=True))


def suspect_inversion(error: Exception) -> None:
    """For the failure of a worker's first step with masks. An inverted mask allows only illegal actions."""
    if _is_envs_own(error):
        add_hint(
            error, Hint(f"The env failed on the first action that its mask allowed. {masking.IF_INVERTED}")
        )


def _is_envs_own(error: Exception) -> bool:
    return not isinstance(error, (Refusal, BadValue))
