"""What sampling hands to learning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from corral.data.shared import Arrays


@dataclass(frozen=True, kw_only=True)
class Fragment:
    """T consecutive steps of every env. Arrays are [P, N, T, ...] unless noted.

    They are views of shared memory, valid until the next fragment is asked for.
    """

    observations: Sequence[np.ndarray]
    """Per leaf, [P, N, T + 1, ...]: what the policy saw. After an episode's end comes the next one's start."""
    final_observations: Sequence[np.ndarray]
    """Per leaf: the last observation of an episode, meaningful only at the step that ended it."""
    actions: Sequence[np.ndarray]
    """Per leaf: what the env was given."""
    extras: Arrays
    """What the policy recorded, such as log-probabilities, and the recurrent state before each step."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    """False where no transition happened. A crash is an invalid, truncated step: its observation is the last
    good one, so the step before it bootstraps as usual."""
    non_finite: np.ndarray
    """[P, N] how often each env gave a NaN or an infinity. None of those values is in the fragment."""
    final_infos: Mapping[tuple[int, int], Mapping[str, float]]
    """The numbers in an episode's last info, by (member * N + env, step)."""
    final_columns: Mapping[str, np.ndarray]
    """Beside those, from a source with thousands of episodes: by key, a value for each step that `ended`."""
    infos: Arrays
    """The numbers in every step's info, by key, with NaN where one was missing. Only those that were asked for.

    In a fragment of games they have a last axis of seats.
    """
    version: int
    """How many updates the weights that acted had behind them."""
    filled: np.ndarray | float = 1.0
    """[P] the share of each member's steps that are no padding. A game's seats make different numbers of moves."""
    padding: np.ndarray | None = None
    """True at the steps that only fill up a row, if there can be any. They are not `valid`, and pay nothing."""

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated

    @property
    def timed_out(self) -> np.ndarray:
        """The steps whose value continues from `final_observations`."""
        return self.truncated & ~self.terminated & self.valid
