"""Saves a trainer at the ends of epochs, and brings a new one to a saved state."""

import dataclasses
import math
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from corral import storage
from corral.config.literals import to_literal
from corral.config.settings import suggestion
from corral.errors import warn
from corral.learning.learner import Metrics
from corral.learning.population import Lineage
from corral.runs.snapshots import Snapshot, read_arrays, write_arrays
from corral.runs.store import SnapshotStore, plan
from corral.terminal import printable
from corral.training.snapshotting import restore, take_snapshot
from corral.training.trainer import Trainer

EPOCH_S = 45.0
_SAVING_SHARE = 0.02


class Saver:
    def __init__(self, store: SnapshotStore, trainer: Trainer, resumed: Snapshot | None) -> None:
        details: Mapping[str, Any] = resumed.details if resumed else {}
        self.user_state: str = details.get("state", "{}")
        """`Training.state` as Python text."""
        self.is_revised = False
        """Whether the user has changed the run since the last snapshot."""
        self._store = store
        self._trainer = trainer
        self._replay = trainer.learner.replay
        self._epochs: int = details.get("epochs", 0)
        config = trainer.config
        measure = f"{config.best_sign} x {config.best_by}"
        self._yardstick = config.best_by and f"{measure} with {to_literal(config.eval_env_kwargs)}"
        """A best score that was measured in another way is no rival."""
        has_best = details.get("best_return") is not None and details.get("yardstick") == self._yardstick
        self._best_score = details["best_return"] if has_best else -math.inf
        self._evaluated: np.ndarray | None = None
        """[P] what `best_by` names, if the update in hand was evaluated. Higher is better."""
        self._has_warned = False
        self._chunks: list[dict[str, Any]] = list(details.get("chunks", ()))
        if self._replay:
            for chunk in self._chunks:
                self._replay.load(read_arrays(store.chunk_folder / chunk["file"], chunk["crc32"]))
            self._saved_slots = self._replay.written.copy()
        if resumed:
            restore(trainer, resumed)
        self._last_step = trainer.step
        self._due_at = time.monotonic() + EPOCH_S

    def add_evaluation(self, metrics: Metrics) -> None:
        """For the update in hand. If it is the best by `best_by`, `after_update` saves it."""
        config = self._trainer.config
        name = config.best_by
        if not (metrics and name):
            return
        if name in metrics:
            self._evaluated = config.best_sign * metrics[name]
        elif not self._has_warned:
            self._has_warned = True
            warn(
                f"best_by is {name}, which the evaluation at step {self._trainer.step:,} lacks. Until one has it, "
                f"there is no best snapshot.{suggestion(name, metrics)} It has: {printable(', '.join(metrics))}."
            )

    def after_update(self) -> None:
        config, step = self._trainer.config, self._trainer.step
        if self._evaluated is not None and config.snapshot_mode != "none":
            self._save(is_wanted=False, is_kept=False)
        self._evaluated = None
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
        if config.snapshot_mode != "none":
            self._save(is_wanted, is_kept)
        self._due_at = started + max(EPOCH_S, (time.monotonic() - started) / _SAVING_SHARE)

    def save_now(self) -> None:
        """For the start and the end of a run, which need not be the end of an epoch."""
        mode = self._trainer.config.snapshot_mode
        if mode != "none":
            self._save(is_wanted=True, is_kept=self._trainer.step > 0 and mode == "all")

    def save_on_request(self, is_kept: bool) -> Path:
        self._save(is_wanted=True, is_kept=is_kept)
        return storage.real_path(self._store.by_step()[self._trainer.step])

    def _save(self, is_wanted: bool, is_kept: bool) -> None:
        """Even if no snapshot `is_wanted`, the best so far is written."""
        merits = self._merits()
        score = np.fmax.reduce(merits)
        is_best = self._trainer.step > 0 and score > self._best_score
        if not (is_wanted or is_best):
            return
        if is_best:
            self._best_score = float(score)
        self._write_chunk()
        snapshot = take_snapshot(
            self._trainer,
            epochs=self._epochs,
            best_return=self._best_score,
            yardstick=self._yardstick,
            kept=is_kept,
            chunks=self._chunks,
            state=self.user_state,
        )
        if is_wanted:
            self._store.add("step", snapshot, self.is_revised)
            self.is_revised = False
        if is_best:
            self._store.add(
                "best", dataclasses.replace(snapshot, best_member=int(np.nanargmax(merits))), True
            )
        self._store.drop_unused_chunks(self._chunks)

    def _merits(self) -> np.ndarray:
        """[P] by what the best snapshot is chosen. NaN for a member that is no candidate now."""
        population = self._trainer.population
        if not self._trainer.config.best_by:
            return population.merits()
        if self._evaluated is None:
            return np.full(population.config.population, np.nan)
        was_replaced = [_was_copied_at(lineage, population.step) for lineage in population.lineages]
        return np.where(was_replaced, np.nan, self._evaluated)

    def _write_chunk(self) -> None:
        replay = self._replay
        if replay is None or np.array_equal(replay.written, self._saved_slots):
            return
        # A run that was rewound passes the same steps again, so a step alone is no unique name.
        file = self._store.chunk_folder / f"{self._trainer.step}-{uuid.uuid4().hex[:8]}.safetensors"
        with storage.writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
        checksum = write_arrays(file, replay.slots_since(self._saved_slots))
        self._saved_slots = replay.written.copy()
        oldest = replay.written.min() - replay.slots
        self._chunks = [chunk for chunk in self._chunks if chunk["end"] > oldest]
        self._chunks.append({"file": file.name, "crc32": checksum, "end": int(replay.written.max())})


def _was_copied_at(lineage: Lineage, step: int) -> bool:
    """Whether PBT has given the member another's weights at this step, which comes after evaluation."""
    holders = [(entry["group"], entry["member"]) for entry in lineage]
    return any(entry["step"] == step and holders[i] != holders[i - 1] for i, entry in enumerate(lineage) if i)
