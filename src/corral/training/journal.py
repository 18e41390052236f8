"""Turns a trainer's progress into rows of metrics, events and reports for the user."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from corral.errors import CorralError, CorralWarning
from corral.learning.learner import Metrics
from corral.runs.folder import RunFolder
from corral.runs.metrics import MetricsLog
from corral.training.evaluator import Evaluation
from corral.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class Run:
    """Where a run stands."""

    folder: Path
    step: int
    """Steps per member so far, out of `steps`."""
    steps: int
    returns: tuple[float, ...]
    """Each member's mean return over its last 32 training episodes. NaN if it has none, or has diverged."""
    scores: tuple[float, ...]
    """The same for what `rank_by` names, by which `best_member` is chosen."""
    best_member: int
    restarts: int
    engine: str
    device: str
    workers: int
    elapsed_s: float
    steps_per_s: float
    """Of all members together, start-up excluded."""
    simulation_share: float
    learning_share: float
    assumed: Mapping[str, str] = field(default_factory=dict, hash=False)
    """What Corral took for granted about the env: a sentence for each topic."""


class Journal:
    def __init__(
        self, folder: RunFolder, trainer: Trainer, on_progress: Callable[[Run], None] | None
    ) -> None:
        self._folder, self._trainer, self._on_progress = folder, trainer, on_progress
        self._log = MetricsLog(folder, trainer.step)
        self._diverged = trainer.learner.diverged()
        self._first_step, self._started = trainer.step, time.perf_counter()
        self._last = self._clocks()
        self._metrics: Metrics = {}
        config = trainer.config
        self._varied = sorted(
            {*config.search, *(name for entry in config.schedule for name in entry)} - {"step"}
        )

    def record(self, metrics: Metrics, evaluations: Sequence[Evaluation] | None = None) -> bool:
        """Call after every update. Returns whether rows were due."""
        trainer, every = self._trainer, self._trainer.config.log_steps
        self._metrics = metrics or self._metrics
        is_last = trainer.step >= min(trainer.config.steps, trainer.next_change)  # Of the run, or of a round.
        is_due = bool(evaluations or trainer.step // every > self._last[0] // every or is_last)
        if is_due:
            self._write_rows(
                {"eval_return_mean": np.array([one.mean_return for one in evaluations])}
                if evaluations
                else {}
            )
            self._report_divergence()
        return is_due

    def announce(self) -> None:
        if self._on_progress:
            self._on_progress(self.standing())

    def standing(self) -> Run:
        trainer, elapsed_s = self._trainer, time.perf_counter() - self._started
        return Run(
            folder=self._folder.path,
            step=trainer.step,
            steps=trainer.config.steps,
            returns=tuple(trainer.returns().tolist()),
            scores=tuple(trainer.standings().tolist()),
            best_member=trainer.best_member(),
            restarts=trainer.source.pool.restarts,
            engine=trainer.engine.name,
            device=trainer.engine.device,
            workers=len(trainer.source.pool.rows),
            elapsed_s=elapsed_s,
            steps_per_s=(trainer.step - self._first_step) * trainer.config.population / elapsed_s,
            simulation_share=trainer.simulation_s / elapsed_s,
            learning_share=trainer.learning_s / elapsed_s,
            assumed=dict(trainer.assumed),
        )

    def _clocks(self) -> np.ndarray:
        trainer = self._trainer
        return np.array([trainer.step, time.perf_counter(), trainer.simulation_s, trainer.learning_s])

    def _write_rows(self, extra: Metrics) -> None:
        trainer, now = self._trainer, self._clocks()
        (steps, elapsed_s, simulation_s, learning_s), self._last = (now - self._last).tolist(), now
        shared = {
            "time": time.time(),
            "steps_per_s": steps * trainer.config.population / elapsed_s,
            "simulation_share": simulation_s / elapsed_s,
            "learning_share": learning_s / elapsed_s,
        }
        columns = {
            **{
                name if "/" in name else f"{name}_mean": means
                for name, means in trainer.scores.means().items()
            },
            "episodes": trainer.scores.state["episodes"],
            "transitions": trainer.scores.state["steps"],
            **(
                {"non_finite": non_finite} if (non_finite := trainer.scores.state["non_finite"]).any() else {}
            ),
            **self._metrics,
            **{f"setting/{name}": trainer.learner.setting(name) for name in self._varied},
            **extra,
        }
        by_member = zip(*(column.tolist() for column in columns.values()), strict=True)
        self._log.write(
            [
                {"step": trainer.step, "member": member, **dict(zip(columns, values, strict=True)), **shared}
                for member, values in enumerate(by_member)
            ]
        )

    def _report_divergence(self) -> None:
        diverged, step = self._trainer.learner.diverged(), self._trainer.step
        for member in np.flatnonzero(diverged & ~self._diverged).tolist():
            self._folder.record_event("diverged", step, member=member)
            if not diverged.all():
                message = f"Member {member} diverged by step {step:,}: its weights are not finite. The others go on."
                warnings.warn(message, CorralWarning, stacklevel=2)
        self._diverged = diverged
        config = self._trainer.config
        if diverged.all() and (not config.workspace or step >= config.steps):  # Else other groups can help.
            raise CorralError(
                f"Training diverged by step {step:,}: no member has finite weights. "
                "Lower the learning rate, or scale down the env's rewards and observations."
            )
