"""Which of a run's snapshots are written, and which are then deleted."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corral.runs.chunks import Chunks
from corral.runs.snapshots import Snapshot, write_snapshot
from corral.runs.store import SnapshotStore, details_if_sound

GENERATIONS = 2
"""An overwriting mode keeps the snapshot before the newest too, in case the newest is damaged."""


def plan(mode: str, gap: int, epoch: int) -> tuple[bool, bool]:
    """Whether an epoch (counted from 0) is saved, and whether it is then kept for good."""
    on_gap = epoch % gap == 0
    is_saved = mode != "none" and (on_gap or mode not in ("gap", "gap_overwrite"))
    is_kept = mode == "all" or (on_gap and mode in ("gap", "gap_and_last"))
    return is_saved, is_kept


class _Stored(NamedTuple):
    is_kept: bool
    diverged: list[bool]


class Retention:
    """Adds snapshots to a store. Each is written first, and only then is what it supersedes removed.

    It looks at the folder once, so a save costs the same however many snapshots are kept.
    """

    def __init__(self, store: SnapshotStore, chunks: Chunks) -> None:
        self._store = store
        self._chunks = chunks

    def add_step(self, snapshot: Snapshot, is_revised: bool) -> Path:
        """One that exists for its step stays, unless the run has changed since, or it is now to be kept."""
        name = f"step-{snapshot.step}"
        before = self._open_to_removal.get(name) if (self._store.folder / name).exists() else None
        is_kept = snapshot.details["kept"] or bool(before and before.is_kept)
        if before is None or is_revised or is_kept != before.is_kept:
            self._write(name, dataclasses.replace(snapshot, details={**snapshot.details, "kept": is_kept}))
        self._open_to_removal[name] = _Stored(is_kept, np.asarray(snapshot.details["diverged"]).tolist())
        self._prune(np.flatnonzero(snapshot.details["diverged"]).tolist())
        return self._store.folder / name

    def replace_best(self, snapshot: Snapshot) -> None:
        name = f"best-{snapshot.step}"
        self._write(name, snapshot)
        for path in self._best:
            if path.name != name:
                self._remove(path.name)
        self._best[:] = [self._store.folder / name]

    def _prune(self, diverged_members: list[int]) -> None:
        """Remove all but the newest snapshots, those that are kept, and each diverged member's last sound one."""
        stored = self._open_to_removal
        last_sound = {
            next(
                (name for name in reversed(stored) if stored[name].diverged[member : member + 1] == [False]),
                None,
            )
            for member in diverged_members
        }
        for name in list(stored)[:-GENERATIONS]:
            if name not in last_sound and not stored.pop(name).is_kept:
                self._remove(name)

    @functools.cached_property
    def _open_to_removal(self) -> dict[str, _Stored]:
        """By name and oldest first, the snapshots whose fate is not settled. One that cannot be read is kept."""
        records = {path.name: details_if_sound(path) for path in self._store.listed()}
        return {
            name: _Stored(one.get("kept", True), one.get("diverged", [])) for name, one in records.items()
        }

    @functools.cached_property
    def _best(self) -> list[Path]:
        return self._store.listed("best")

    def _write(self, name: str, snapshot: Snapshot) -> None:
        write_snapshot(self._store.folder / name, snapshot)
        self._chunks.added(self._store.folder / name, snapshot.details["chunks"])

    def _remove(self, name: str) -> None:
        path = self._store.folder / name
        if path.exists():  # The user may have moved or deleted it.
            self._store.remove(path)
            self._chunks.removed(path)
