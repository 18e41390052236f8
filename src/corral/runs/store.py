"""A run's snapshots: which to write, which to keep, and which to open."""

import contextlib
import dataclasses
import os
import re
import shutil
import time
import warnings
from pathlib import Path

from corral import storage
from corral.errors import ConfigError, CorralWarning, SnapshotError
from corral.runs.snapshots import Snapshot, read_arrays, read_details, read_snapshot, write_snapshot

GENERATIONS = 2
"""An overwriting mode keeps the snapshot before the newest too, in case the newest is damaged."""


def plan(mode: str, gap: int, epoch: int) -> tuple[bool, bool]:
    """Whether an epoch (counted from 0) is saved, and whether it is then kept for good."""
    on_gap = epoch % gap == 0
    is_saved = mode != "none" and (on_gap or mode not in ("gap", "gap_overwrite"))
    is_kept = mode == "all" or (on_gap and mode in ("gap", "gap_and_last"))
    return is_saved, is_kept


class SnapshotStore:
    """Holds `step-N` and `best-N` folders, and in `replay/` the chunks that they share."""

    def __init__(self, folder: os.PathLike[str]) -> None:
        self._location = folder
        self._records: dict[Path, dict] = {}

    @property
    def folder(self) -> Path:
        return Path(self._location)

    @property
    def chunk_folder(self) -> Path:
        return self.folder / "replay"

    def listed(self, kind: str = "step") -> list[Path]:
        """The folders of the snapshots of one kind, `step` or `best`, oldest first."""
        found = [path for path in self.folder.glob(f"{kind}-*") if re.fullmatch(rf"{kind}-\d+", path.name)]
        return sorted(found, key=_step)

    def by_step(self) -> dict[int, Path]:
        return {_step(path): path for path in self.listed()}

    def remove(self, path: Path) -> None:
        doomed = path.with_name(f".{path.name}.partial")  # So that a kill leaves no half-removed snapshot.
        with storage.writing(path):
            path.rename(doomed)
            shutil.rmtree(doomed)
        self._records.pop(path, None)

    def add(self, kind: str, snapshot: Snapshot, is_revised: bool = False) -> None:
        """Write it, and only then remove what it supersedes.

        One that exists for its step stays, unless the user has changed the run since, or now wants it kept.
        """
        target = self.folder / f"{kind}-{snapshot.step}"
        was_kept = self._record(target).get("kept", False)
        is_kept = was_kept or snapshot.details["kept"]
        if not target.exists() or is_revised or is_kept != was_kept:
            write_snapshot(
                target, dataclasses.replace(snapshot, details={**snapshot.details, "kept": is_kept})
            )
            self._records.pop(target, None)
        listed = self.listed(kind)
        if kind == "best":
            superseded = listed[:-1]
        else:
            diverged = [member for member, is_lost in enumerate(snapshot.details["diverged"]) if is_lost]
            last_sound = {self._last_sound(listed, member) for member in diverged}
            superseded = [
                path
                for path in listed[:-GENERATIONS]
                if path not in last_sound and not self._record(path).get("kept", True)
            ]
        for path in superseded:
            self.remove(path)

    def advice_after_divergence(self, member: int | None = None) -> str:
        """A sentence that names the newest snapshot in which this member, or else any, had not diverged."""
        path = self._last_sound(self._oldest_first(), member)
        subject = "a member" if member is None else f"member {member}"
        if path is None:
            return f"No snapshot is left in which {subject} is sound."
        choice = "best" if path.name.startswith("best") else _step(path)
        has_best = choice != "best" and self._last_sound(self.listed("best"), member)
        return (
            f"The last snapshot in which {subject} is sound is {path.name}. "
            f"Use --snapshot {choice}{' or --snapshot best' if has_best else ''}, or snapshot={choice!r} in Python."
        )

    def newest_readable(self) -> Snapshot | None:
        """The newest snapshot that can be read. Unlike `open`, it says nothing of those that are damaged."""
        for path in reversed(self._oldest_first()):
            with contextlib.suppress(SnapshotError):
                return read_snapshot(path)
        return None

    def open(self, choice: str | int | None = None, with_chunks: bool = False) -> Snapshot:
        """The newest that is sound, or the one chosen: `best`, `first`, a step, or a folder's name."""
        if choice is not None and str(choice) != "last":
            return self._read(self._find(str(choice)), with_chunks)
        problems = []
        for path in reversed(self._oldest_first()):
            try:
                snapshot = self._read(path, with_chunks)
            except SnapshotError as problem:
                problems.append(str(problem))
                continue
            if problems:
                warnings.warn(f"{' '.join(problems)} Using {path.name} instead.", CorralWarning, stacklevel=2)
            return snapshot
        advice = "Restore one from a backup, or train again." if problems else "None has been written yet."
        raise SnapshotError(
            " ".join([f"{storage.real_path(self.folder)} has no usable snapshot.", *problems, advice])
        )

    def rewind(self, step: int) -> None:
        """Set aside the snapshots after `step`, which a resumed run is about to overtake, and damaged ones at it."""
        aside = self.folder / f"abandoned-{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 1000:03d}"
        with storage.writing(aside):
            for path in [*self.listed(), *self.listed("best")]:
                if _step(path) > step or (_step(path) == step and not self._is_sound(path)):
                    aside.mkdir(exist_ok=True)
                    path.rename(aside / path.name)
        for partial in self.folder.glob(".*.partial"):
            shutil.rmtree(partial, ignore_errors=True)

    def drop_unused_chunks(self, upcoming: list[dict]) -> None:
        """Delete the chunks of replay that no snapshot names. `upcoming` are those that the next one will name."""
        records = [self._record(file.parent) for file in self.folder.rglob("snapshot.json")]
        needed = {
            chunk["file"] for record in [*records, {"chunks": upcoming}] for chunk in record.get("chunks", ())
        }
        for file in self.chunk_folder.glob("*"):
            if file.name not in needed:
                with storage.writing(file):
                    file.unlink()

    def _oldest_first(self) -> list[Path]:
        return sorted([*self.listed("best"), *self.listed()], key=_step)

    def _last_sound(self, paths: list[Path], member: int | None) -> Path | None:
        for path in reversed(paths):
            diverged = self._record(path).get("diverged", [])
            if not all(diverged if member is None else diverged[member : member + 1]):
                return path
        return None

    def _read(self, path: Path, with_chunks: bool) -> Snapshot:
        snapshot = read_snapshot(storage.real_path(path))
        if with_chunks:
            for chunk in snapshot.details["chunks"]:  # Reading one checks it.
                read_arrays(storage.real_path(self.chunk_folder) / chunk["file"], chunk["crc32"])
        return snapshot

    def _is_sound(self, path: Path) -> bool:
        with contextlib.suppress(SnapshotError):
            return bool(self._read(path, with_chunks=True))
        return False

    def _record(self, path: Path) -> dict:
        """What pruning needs of a snapshot's record, or nothing if that cannot be read.

        Remembered, so that a save does not read every snapshot that the run has kept.
        """
        if path not in self._records:
            with contextlib.suppress(SnapshotError):
                record = read_details(path)
                self._records[path] = {
                    key: record[key] for key in ("kept", "chunks", "diverged") if key in record
                }
        return self._records.get(path, {})

    def _find(self, choice: str) -> Path:
        steps, best = self.listed(), self.listed("best")
        named = {path.name: path for path in steps + best} | {str(_step(path)): path for path in steps}
        if steps:
            named["first"] = steps[0]
        if best:
            named["best"] = best[-1]
        given = storage.real_path(storage.given_path("snapshot", choice))
        for path in steps + best:
            if storage.real_path(path) == given:
                return path
        if choice not in named:
            known = ", ".join(path.name for path in steps + best) or "none"
            folder = storage.real_path(self.folder)
            raise ConfigError(f"There is no snapshot {choice!r} directly in {folder}. It has: {known}.")
        return named[choice]


def _step(path: Path) -> int:
    return int(path.name.partition("-")[2])
