"""Saves a trainer at the ends of epochs, and brings a new one to a saved state."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from corral import storage
from corral.config.settings import suggestion
from corral.errors import warn
from corral.learning.candidates import Candidates
from corral.learning.learner import Metrics
from corral.runs.choice import Choice, has_choice, with_choice
from corral.runs.chunks import Chunks
from corral.runs.retention import Retention, plan
from corral.runs.snapshots import Snapshot
from corral.runs.store import SnapshotStore, details_if_sound, step_in_name
from corral.runs.trust import signed
from corral.terminal import printable
from corral.training.best import BestRow, Held
from corral.training.observers import observation_sample
from corral.training.observers.advance import Advance
from corral.training.snapshotting import detached, restore, take_snapshot
from corral.training.trainer import Trainer

EPOCH_S = 45.0
_SAVING_SHARE = 0.02


class Saver:
    def __init__(self, store: SnapshotStore, trainer: Trainer, resumed: Snapshot | None) -> None:
        details: Mapping[str, Any] = resumed.details if resumed else {}
        self.user_state: str = details.get("state", "{}")
        """`Training.state` as Python text."""
        self.is_revised = False
        """Whether the run has changed since the last snapshot in another way than by an update."""
        self.unlogged = Advance.from_record(details.get("unlogged"))
        """The update in hand, until its evaluation, video and row are made. A resumed run makes those up."""
        self.candidates = Candidates(trainer.population)
        self.observations = observation_sample.ObservationSample(trainer)
        self._store = store
        self._trainer = trainer
        self._epochs: int = details.get("epochs", 0)
        self._evaluated: Metrics = {}
        self._has_warned = False
        self._chunks = Chunks(store, trainer.learner.replay, details.get("chunks", ()))
        self._retention = Retention(store, self._chunks)
        if resumed:
            restore(trainer, resumed)
            self.observations.arrays = dict(resumed.groups.get(observation_sample.GROUP, {}))
            if "candidates" in details:
                self.candidates.restore(details["candidates"], resumed.groups.get("candidates", {}))
        standing = [path for path in store.listed("best") if step_in_name(path) <= trainer.step][-1:]
        stored_best = details_if_sound(standing[0]) if standing and store.is_sound(standing[0]) else {}
        self._best = BestRow(trainer.population, self._hold, stored_best)
        self._last_step = self.unlogged.previous_step if self.unlogged else trainer.step
        self._due_at = time.monotonic() + EPOCH_S

    @property
    def is_on(self) -> bool:
        return self._trainer.config.snapshot_mode != "none"

    def add_evaluation(self, metrics: Metrics) -> None:
        """For the update in hand. If it is the best by `best_by`, `after_update` saves it."""
        name = self._trainer.config.best_by
        if not (metrics and name):
            return
        if name in metrics:
            self._evaluated = metrics
        elif not self._has_warned:
            self._has_warned = True
            warn(
                f"best_by is {name}, which the evaluation at step {self._trainer.step:,} lacks. Until one has it, "
                f"there is no best snapshot.{suggestion(name, metrics)} It has: {printable(', '.join(metrics))}."
            )

    def after_update(self, has_row: bool) -> None:
        config, step = self._trainer.config, self._trainer.step
        if self.is_on and has_row:
            self._note_row()
            if config.best_by:
                self.save_best()
        self._chunks.protect_marks()
        if config.epoch_steps:
            ends_epoch = step // config.epoch_steps > self._last_step // config.epoch_steps
        else:
            ends_epoch = time.monotonic() >= self._due_at
        self._last_step = step
        if not ends_epoch:
            return
        started = time.monotonic()
        is_wanted, is_kept = plan(config.snapshot_mode, config.snapshot_gap, self._epochs)
        self._epochs += 1
        if is_wanted:
            self._write_step(is_kept)
        self.save_best()
        self._due_at = started + max(EPOCH_S, (time.monotonic() - started) / _SAVING_SHARE)

    def save_now(self) -> None:
        """For the start and the end of a run, which need not be the end of an epoch."""
        if self.is_on:
            self.save_on_request(
                is_kept=self._trainer.step > 0 and self._trainer.config.snapshot_mode == "all"
            )

    def save_on_request(self, is_kept: bool) -> Path:
        self._note_row()
        self._best.conclude()
        path = self._write_step(is_kept)
        self.save_best()
        return storage.real_path(path)

    def save_best(self) -> None:
        """Write the best row so far, if it is still only in memory. That needs nothing of the present state."""
        if held := self._best.take_winner():
            snapshot, mark = held
            chunks = self._chunks.write(snapshot.step, until=mark)
            self._retention.replace_best(
                signed(dataclasses.replace(snapshot, details={**snapshot.details, "chunks": chunks}))
            )
            self._chunks.drop_unused()

    @contextlib.contextmanager
    def at_last_snapshot(self) -> Iterator[int]:
        """For a learner that has diverged: within, it is as it was last saved. Gives the step of that."""
        learner = self._trainer.learner
        present = {name: array.copy() for name, array in learner.read_state().items()}
        saved = self._store.newest_readable()
        if saved:
            learner.write_state(learner.state_from_saved(saved.groups["learner"]))
        try:
            yield saved.step if saved else self._trainer.step
        finally:
            learner.write_state(present)

    def awaits_choice(self, step: int) -> bool:
        """Whether a step has a snapshot, and no play-off has been held for it."""
        details = details_if_sound(self._store.folder / f"step-{step}")
        return bool(details) and not has_choice(details)

    def add_choice(self, step: int, choice: Choice) -> None:
        """Write the outcome of a play-off into the snapshot of a step."""
        self._retention.add_step(with_choice(self._store.open(step), choice), is_revised=True)

    def _note_row(self) -> None:
        evaluated, self._evaluated = self._evaluated, {}
        if evaluated:
            self._best.note_evaluation(evaluated)
        self._best.note_training()
        config = self._trainer.config
        wants_best_score = config.record.maximises_return or config.rank_by != "return"
        # A rating says nothing of how an earlier policy would do now.
        if wants_best_score and not config.self_play:
            self.candidates.note()

    def _hold(self) -> Held:
        return Held(detached(self._snapshot(kept=False)), self._chunks.mark(self._trainer.step))

    def _write_step(self, is_kept: bool) -> Path:
        record, arrays = self.candidates.stored()
        snapshot = self._snapshot(
            kept=is_kept, chunks=self._chunks.write(self._trainer.step), candidates=record
        )
        snapshot = dataclasses.replace(snapshot, groups={**snapshot.groups, "candidates": arrays})
        path = self._retention.add_step(signed(snapshot), self.is_revised)
        self.is_revised = False
        self._chunks.drop_unused()
        return path

    def _snapshot(self, **details: object) -> Snapshot:
        unlogged = self.unlogged and self.unlogged.to_record()
        snapshot = take_snapshot(
            self._trainer, epochs=self._epochs, state=self.user_state, unlogged=unlogged, **details
        )
        sample = {observation_sample.GROUP: dict(self.observations.arrays)}
        return dataclasses.replace(snapshot, groups={**snapshot.groups, **sample})
