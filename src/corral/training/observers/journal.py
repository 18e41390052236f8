"""Turns a trainer's progress into rows of metrics, events and reports for the user."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from corral.errors import ConfigError, CorralError, warn
from corral.learning.learner import Metrics
from corral.runs.folder import RunFolder
from corral.runs.metrics import MetricsLog, Row, last_rows
from corral.training.observers.advance import Advance
from corral.training.run import RowOfMetrics, Run
from corral.training.snapshotting import members_are_seeds
from corral.training.trackers.sending import Trackers
from corral.training.trainer import Trainer


class _Clocks(NamedTuple):
    step: int
    wall_s: float
    simulation_s: float
    learning_s: float


class Journal:
    def __init__(
        self, folder: RunFolder, trainer: Trainer, assumed: Mapping[str, str], trackers: Trackers
    ) -> None:
        self._trackers = trackers
        self._folder = folder
        self._trainer = trainer
        self._assumed = assumed
        self._log = MetricsLog(folder, trainer.step)
        self._diverged = trainer.learner.diverged()
        self._at_start = self._at_last_row = self._clocks()
        self._row = self._row_before_resume() if trainer.step else RowOfMetrics()
        self._has_written = False
        self._of_learner: Metrics = {}
        self._of_evaluation: Metrics = {}
        self._of_user: Metrics = {}
        """What was logged while there was no row to join."""
        self._own_names = {
            "step",
            "member",
            "eval_return_mean",
            "eval_length_mean",
            "eval_non_finite",
            "eval_crashed",
        }

    @property
    def has_row(self) -> bool:
        """Whether one has been written for the present step."""
        return self._has_written and self._at_last_row.step == self._trainer.step

    def record(self, update: Advance) -> None:
        """Write a row if one is due."""
        config, population = self._trainer.config, self._trainer.population
        self._of_learner = update.metrics or self._of_learner
        is_last = update.step >= min(population.last_step, population.next_change)  # Of the run, or a round.
        if is_last or self._of_evaluation or update.passes(config.log_steps):
            self._write_row()
            self._report_divergence()

    def add_evaluation(self, metrics: Metrics) -> None:
        """For the update in hand, which then gets a row."""
        self._of_evaluation = metrics

    def add_users(self, metrics: Metrics) -> None:
        """They join the row of the present step, or else the next one."""
        self._require_free_names(metrics)
        if self.has_row:
            self._row.update(metrics)
            self._log.amend(self._by_member(metrics))
            self._trackers.log(self._trainer.step, metrics)
        else:
            self._of_user.update(metrics)

    def standing(self) -> Run:
        trainer = self._trainer
        population, pool = trainer.population, trainer.source.pool
        now = self._clocks()
        speeds = self._speeds(self._at_start, now)
        return Run(
            folder=self._folder.path,
            step=trainer.step,
            steps=population.last_step,
            minutes=trainer.config.minutes,
            returns=tuple(population.returns().tolist()),
            scores=tuple(population.standings().tolist()),
            best_member=population.best_member(),
            restarts=pool.restarts,
            engine=trainer.plan.site.engine,
            device=trainer.device,
            workers=len(pool.rows),
            elapsed_s=now.wall_s - self._at_start.wall_s,
            remaining_s=self._remaining_s(speeds["steps_per_s"]),
            **speeds,
            rank_by=trainer.config.ranking,
            members_are_seeds=members_are_seeds(trainer),
            assumed=dict(self._assumed),
            metrics=self._row,
        )

    def _remaining_s(self, steps_per_s: float) -> float | None:
        """Until the first of the steps and the minutes ends."""
        config, population = self._trainer.config, self._trainer.population
        waits = [60 * config.minutes - population.time_spent.total_s] if config.minutes else []
        if steps_per_s:
            waits.append((config.step_limit - population.step) * config.population / steps_per_s)
        return max(min(waits), 0) if waits else None

    def _clocks(self) -> _Clocks:
        trainer = self._trainer
        return _Clocks(trainer.step, time.perf_counter(), trainer.simulation_s, trainer.learning_s)

    def _speeds(self, before: _Clocks, now: _Clocks) -> dict[str, float]:
        elapsed_s = now.wall_s - before.wall_s
        return {
            "steps_per_s": (now.step - before.step) * self._trainer.config.population / elapsed_s,
            "simulation_share": (now.simulation_s - before.simulation_s) / elapsed_s,
            "learning_share": (now.learning_s - before.learning_s) / elapsed_s,
        }

    def _write_row(self) -> None:
        population = self._trainer.population
        now = self._clocks()
        has_trained = now.step > self._at_last_row.step  # A resumed run may begin by making up a row.
        shared = {"time": time.time(), **(self._speeds(self._at_last_row, now) if has_trained else {})}
        columns = population.scores.columns()
        columns |= self._of_learner
        columns |= {f"setting/{name}": population.learner.setting(name) for name in sorted(population.varied)}
        columns |= self._of_evaluation
        columns |= {name: np.full(population.learner.members, value) for name, value in shared.items()}
        self._own_names.update(columns)
        self._require_free_names(self._of_user)

        self._row = RowOfMetrics({name: column.copy() for name, column in (columns | self._of_user).items()})
        self._at_last_row = now
        self._of_evaluation = {}
        self._of_user = {}
        self._has_written = True
        self._log.write(self._by_member(self._row))
        self._trackers.log(now.step, self._row)

    def _row_before_resume(self) -> RowOfMetrics:
        members = self._trainer.config.population
        logged = last_rows(self._folder, members)
        unknown = {name: np.full(members, np.nan) for name in ("return_mean", "length_mean")}
        return RowOfMetrics(logged and unknown | logged)

    def _by_member(self, columns: Metrics) -> list[Row]:
        by_member = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [
            {"step": self._trainer.step, "member": member, **dict(zip(columns, values, strict=True))}
            for member, values in enumerate(by_member)
        ]

    def _require_free_names(self, metrics: Metrics) -> None:
        if taken := sorted(metrics.keys() & self._own_names):
            raise ConfigError(f"Corral logs {taken[0]} itself. Give your value another name.")

    def _report_divergence(self) -> None:
        diverged, step = self._trainer.learner.diverged(), self._trainer.step
        for member in np.flatnonzero(diverged & ~self._diverged).tolist():
            self._folder.record_event("diverged", step, member=member)
            if not diverged.all():
                warn(
                    f"Member {member} diverged by step {step:,}: its weights are not finite. The others go on."
                )
        self._diverged = diverged
        config = self._trainer.config
        others_can_help = config.workspace and not self._trainer.population.is_finished
        if diverged.all() and not others_can_help:
            raise CorralError(
                f"Training diverged by step {step:,}: no member has finite weights. "
                "Lower the learning rate, or scale down the env's rewards and observations."
                + (" Your own networks or loss may also have given a NaN." if config.needs_own_code else "")
            )
