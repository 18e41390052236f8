"""A PettingZoo game's `state()`, which a central critic reads."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable

import numpy as np

from ...data import games
from ...data.games import MOVES, TRUNCATED
from ...data.refusal import Refusal


class GameState:
    """Asks for the state only where a value is estimated from it: before a move, and at a truncation."""

    def __init__(self, env: Any) -> None:
        """The env has been reset."""
        self._env = env
        try:
            self._latest = self._read() if callable(env.state) else None
        except (NotImplementedError, AttributeError):
            self._latest = None
        if self._latest is None:
            raise Refusal(
                "central_critic lets the critic read state(), which this env does not have. Leave it out."
            )
        self.space = games.box(self._latest.shape, self._latest.dtype)
        self._has_final = False

    def note_final(self) -> None:
        """At a truncation. A game whose agents have left may have no state, and then the one before stands in."""
        self._has_final = True
        with contextlib.suppress(Exception):
            state = self._read()
            if state.shape == self.space["shape"] and np.isfinite(state).all():
                self._latest = state

    def after_step(self, statuses: Iterable[int]) -> Any:
        """The state to show the agents that have these statuses. Call it once after each reset and step."""
        found = set(statuses)
        if MOVES in found:
            self._latest = self._read()
        elif TRUNCATED in found and not self._has_final:
            self.note_final()
        self._has_final = False
        return self._latest

    def _read(self) -> np.ndarray:
        return np.array(self._env.state(), np.float32)
