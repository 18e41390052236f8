"""`Run`: where a run stands, as the user is told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from corral.config.settings import suggestion


class RowOfMetrics(dict[str, np.ndarray]):
    """By name, an array with one value for each member."""

    def __missing__(self, name: str) -> np.ndarray:
        episodes = self.get("episodes")
        # Which numbers the infos have is known only once an episode has ended.
        if episodes is not None and not episodes.any() and str(name).startswith("info/"):
            return np.full(len(episodes), np.nan)
        raise KeyError(
            f"This row has no metric {name}.{suggestion(str(name), self)} It has: {', '.join(self) or 'none'}."
        )


@dataclass(frozen=True, kw_only=True)
class Run:
    """Where a run stands."""

    folder: Path
    step: int
    """Steps per member so far, out of `steps`."""
    steps: int
    """With `minutes`, an estimate, such that `step / steps` is the share of the run that is done."""
    returns: tuple[float, ...]
    """Each member's mean return over its recent training episodes. NaN if it has none, or has diverged."""
    scores: tuple[float, ...]
    """The same for what `rank_by` names, by which `best_member` is chosen."""
    best_member: int
    restarts: int
    """How often workers were replaced."""
    engine: str
    device: str
    workers: int
    elapsed_s: float
    """Since this start or resume."""
    steps_per_s: float
    """Of all members together, start-up excluded."""
    simulation_share: float
    """The share of that time spent waiting for fragments."""
    learning_share: float
    """The share spent updating."""
    minutes: float | None = None
    remaining_s: float | None = None
    """How long it should still take. None while nothing tells."""
    rank_by: str = "return"
    """The setting, or `rating` under self-play."""
    members_are_seeds: bool = True
    """Whether the members differ only in their randomness, so that a mean over them means something."""
    assumed: Mapping[str, str] = field(default_factory=dict, hash=False)
    """What Corral took for granted about the env: a sentence for each topic."""
    metrics: Mapping[str, np.ndarray] = field(default_factory=RowOfMetrics, compare=False, repr=False)
    """The latest row of metrics: by name, an array with one value for each member."""
