"""Saves a trainer at the ends of epochs, and brings a new one to a saved state."""

import dataclasses
import math
import time
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from corral import storage
from corral.errors import ConfigError
from corral.runs.snapshots import Snapshot, read_arrays, write_arrays
from corral.runs.store import SnapshotStore, plan
from corral.training.trainer import Trainer

EPOCH_S = 45.0
_SAVING_SHARE = 0.02


class Saver:
    def __init__(self, store: SnapshotStore, trainer: Trainer, resumed: Snapshot | None) -> None:
        self._store, self._trainer, self._replay = store, trainer, trainer.learner.replay
        details: Mapping[str, Any] = resumed.details if resumed else {}
        self._epochs: int = details.get("epochs", 0)
        self._best_return = -math.inf if details.get("best_return") is None else details["best_return"]
        self._chunks: list[dict[str, Any]] = list(details.get("chunks", ()))
        if self._replay:
            for chunk in self._chunks:
                self._replay.load(read_arrays(store.chunk_folder / chunk["file"], chunk["crc32"]))
            self._saved_slots = self._replay.written.copy()
        if resumed:
            trainer.restore(resumed)
            if trainer.step != resumed.step:
                raise ConfigError(
                    f"With these settings the snapshot would be at step {trainer.step:,}, but it is at "
                    f"{resumed.step:,}. Undo any edit of fragment_steps in config.toml."
                )
        self._last_step, self._due_at = trainer.step, time.monotonic() + EPOCH_S

    def after_update(self) -> None:
        config, step = self._trainer.config, self._trainer.step
        if config.epoch_steps:
            ends_epoch = step // config.epoch_steps > self._last_step // config.epoch_steps
        else:
            ends_epoch = time.monotonic() >= self._due_at
        self._last_step = step
        if ends_epoch:
            started, self._epochs = time.monotonic(), self._epochs + 1
            self._save(*plan(config.snapshot_mode, config.snapshot_gap, self._epochs - 1), may_be_best=True)
            self._due_at = started + max(EPOCH_S, (time.monotonic() - started) / _SAVING_SHARE)

    def save_now(self) -> None:
        """For the start and the end of a run, which need not be the end of an epoch."""
        step = self._trainer.step
        self._save(True, step > 0 and self._trainer.config.snapshot_mode == "all", may_be_best=step > 0)

    def _save(self, wanted: bool, kept: bool, may_be_best: bool) -> None:
        best_return = np.fmax.reduce(self._trainer.standings())
        is_best = may_be_best and best_return > self._best_return
        if self._trainer.config.snapshot_mode == "none" or not (wanted or is_best):
            return
        self._best_return = float(best_return) if is_best else self._best_return
        self._write_chunk()
        snapshot = self._trainer.snapshot()
        details = {
            "epochs": self._epochs,
            "best_return": self._best_return,
            "kept": kept,
            "chunks": self._chunks,
        }
        snapshot = dataclasses.replace(snapshot, details={**snapshot.details, **details})
        for kind in ["step"] * wanted + ["best"] * bool(is_best):
            self._store.add(kind, snapshot)
        self._store.drop_unused_chunks(self._chunks)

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
