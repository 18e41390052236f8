"""Finds the best snapshot of a run, by its training scores or by `best_by`."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from corral.config import credentials
from corral.config.literals import to_literal
from corral.learning.candidates import Merit, recent_of, was_copied_at
from corral.learning.learner import Metrics
from corral.learning.population import Population
from corral.runs.chunks import Mark
from corral.runs.snapshots import Snapshot


class Standard(NamedTuple):
    """What a row must match to be the best. An evaluation with fewer failed episodes wins, whatever its score."""

    failures_negated: float
    score: float


class Held(NamedTuple):
    """A snapshot in memory. Its replay is still in the learner's, up to the mark."""

    snapshot: Snapshot
    mark: Mark


class _Entry(NamedTuple):
    held: Held
    standard: Standard
    merit: Merit


class BestRow:
    """Looks at every row, and holds the best one's snapshot until the next save. The later of two equals wins.

    A training score was earned before the row's last update. So a row wins only if the episodes after it are not
    clearly worse, as they are when that update wrecked the policy.
    """

    def __init__(self, population: Population, hold: Callable[[], Held], stored: Mapping[str, Any]) -> None:
        """`stored` is the record of the best snapshot that the run has, if it has one."""
        config = population.config
        self._population = population
        self._hold = hold
        measure = f"{config.best_sign} x {config.best_by}"
        held_out = to_literal(credentials.concealed(config.eval_env_kwargs, keep=False))
        self._yardstick = config.best_by and f"{measure} with {held_out}"
        """A best score that was measured in another way is no rival."""
        self._standard: Standard | None = None
        if stored.get("best_return") is not None and stored.get("yardstick") == self._yardstick:
            self._standard = Standard(-stored.get("best_failures", 0), stored["best_return"])
        self._winner: Held | None = None
        self._challenger: _Entry | None = None
        self._episodes = 0

    def note_training(self) -> None:
        """Enter the present row by its training score, if episodes have ended since the last one."""
        episodes = int(self._population.scores.state["episodes"].sum())
        if self._population.config.best_by or episodes == self._episodes:
            return
        self._episodes = episodes
        recent = recent_of(self._population)
        if challenger := self._challenger:
            member = challenger.held.snapshot.best_member
            has_diverged = self._population.learner.diverged()[member]
            if has_diverged or recent[member].is_clearly_below(challenger.merit):
                self._challenger = None
            self.conclude()
        self._enter([one.merit for one in recent], np.zeros(len(recent)))
        if self._standard is None:
            self.conclude()

    def note_evaluation(self, metrics: Metrics) -> None:
        """Enter the present row by `best_by`. A member that PBT has replaced since is not the one that played."""
        population, config = self._population, self._population.config
        was_replaced = [was_copied_at(lineage, population.step) for lineage in population.lineages]
        scores = np.where(was_replaced, np.nan, config.best_sign * metrics[str(config.best_by)])
        failures = metrics["eval_non_finite"] + metrics["eval_crashed"]
        self._enter([Merit(score, 0) for score in scores.tolist()], failures)
        self.conclude()

    def conclude(self) -> None:
        """Let the row that waits for later episodes win."""
        if self._challenger:
            self._winner, self._standard, _ = self._challenger
        self._challenger = None

    def take_winner(self) -> Held | None:
        """The best row, if it has not been taken before."""
        winner, self._winner = self._winner, None
        return winner

    def _enter(self, merits: list[Merit], failures: np.ndarray) -> None:
        standards = {
            member: Standard(-float(failures[member]), merit.mean)
            for member, merit in enumerate(merits)
            if math.isfinite(merit.mean)
        }
        member = max(standards, key=standards.__getitem__, default=None)
        if member is None or (self._standard and standards[member] < self._standard):
            return
        snapshot, mark = self._hold()
        scored = {
            "best_return": merits[member].mean,
            "best_failures": float(failures[member]),
            "yardstick": self._yardstick,
        }
        snapshot = dataclasses.replace(snapshot, best_member=member, details={**snapshot.details, **scored})
        self._challenger = _Entry(Held(snapshot, mark), standards[member], merits[member])
