"""Keeps count of an evaluation's episodes, step by step, and deals with those that fail."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from corral.data import steps
from corral.data.shared import Arrays

Ending = Literal["whole", "capped", "non_finite", "crashed"]


class Episode(NamedTuple):
    earned: float
    length: int
    ending: Ending
    info: Mapping[str, float]
    """The numbers in its last info. An episode that failed has none."""

    @property
    def has_failed(self) -> bool:
        return self.ending in ("non_finite", "crashed")


class Tally:
    """Each row's episodes, until it has played its share.

    A crash cuts the episodes of a whole worker, and they are played again from their seeds. The one that was at
    fault has failed, unless it now gets past the same point with the same earnings. Once an episode has crashed
    twice, the simulator's crashes are no accidents, and later ones fail at once.
    """

    def __init__(self, arrays: Arrays, shares: np.ndarray, cap: float, can_rewind: bool) -> None:
        """`arrays` are the step arrays, just after a reset.

        Args:
            shares: [rows] how many episodes each row is to play.
            cap: the length at which an episode is ended.
            can_rewind: whether a row's episode follows from a seed of its own, as in no batched simulator.
        """
        rows = len(shares)
        self.finished: list[list[Episode]] = [[] for _ in range(rows)]
        self.commands = np.full(rows, steps.STEP)
        """[rows] for the next step."""
        self.length = np.zeros(rows, int)
        self.numbers = arrays["episode"] - 1
        """[rows] those of the running episodes, from which their seeds come."""
        self._arrays = arrays
        self._left = shares.copy()
        self._cap = cap
        self._can_rewind = can_rewind
        self._earned = np.zeros(rows)
        self._crashed: dict[int, Episode] = {}
        """By row, an episode that crashed and is being played again."""
        self._retraced: set[int] = set()
        """The rows in which that has come as far as before, and has earned the same."""
        self._crashes_recur = False
        self._rewound: list[int] = []
        """The rows whose next step is the reset that begins their episode again."""

    @property
    def is_done(self) -> bool:
        return not self._left.any()

    def add_step(self, final_infos: Mapping[int, Mapping[str, float]], at_fault: set[int]) -> None:
        """Take in the step that the arrays hold. `at_fault` has the rows that may have caused a crash in it."""
        arrays = self._arrays
        for row, before in self._crashed.items():
            if (self._earned[row], self.length[row]) == (before.earned, before.length):
                self._retraced.add(row)
        self._earned += arrays["reward"]
        self.length += arrays["valid"]
        ended = arrays["terminated"] | arrays["truncated"]
        capped = ~ended & (self.length >= self._cap)
        was_reset = self.commands == steps.RESET
        is_due = (ended | capped) & (self._left > 0)
        self.commands = np.where(capped, steps.RESET, steps.STEP)
        rewound, self._rewound = self._rewound, []
        for row in rewound:
            if at_fault - {row} and arrays["episode"][row] > self.numbers[row] + 1:
                self._rewind(row)  # A neighbour crashed in the same step, so it was reset twice.
        for row in np.flatnonzero(is_due).tolist():
            ending = "capped" if capped[row] else self._ending(row)
            episode = Episode(float(self._earned[row]), int(self.length[row]), ending, {})
            if ending == "crashed":
                self._after_cut(row, episode, row in at_fault)
            elif ending == "non_finite":
                self._finish(row, episode)
            else:
                self._finish(row, episode._replace(info=final_infos.get(row, {})))
        self._earned[ended | capped] = self.length[ended | capped] = 0
        self.commands[self._left == 0] = steps.SKIP
        has_begun = (ended | was_reset) & (self.commands == steps.STEP)
        self.numbers[has_begun] = arrays["episode"][has_begun] - 1

    def _ending(self, row: int) -> Ending:
        arrays = self._arrays
        is_valid = arrays["valid"][row]
        # A termination stands even so, but the host puts 0 in the place of a reward that is not finite.
        if arrays["non_finite"][row] and not (is_valid and arrays["reward"][row]):
            return "non_finite"
        return "whole" if is_valid else "crashed"

    def _after_cut(self, row: int, episode: Episode, is_at_fault: bool) -> None:
        if is_at_fault:
            self._crashes_recur |= row in self._crashed
            self._crashed[row] = episode
            if self._crashes_recur:
                self._retraced.discard(row)
                self._finish(row, episode)
                return
        if self._can_rewind:
            self._rewind(row)

    def _rewind(self, row: int) -> None:
        self._arrays["episode"][row] = self.numbers[row]
        self.commands[row] = steps.RESET
        self._rewound.append(row)

    def _finish(self, row: int, episode: Episode) -> None:
        crashed = self._crashed.pop(row, None)
        if crashed and row not in self._retraced:
            episode = crashed
        self._retraced.discard(row)
        self.finished[row].append(episode)
        self._left[row] -= 1
