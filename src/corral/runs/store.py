"""A run's snapshots: which to write, which to keep, and which to open."""

import contextlib
import re
import shutil
import time
import warnings
from pathlib import Path

from corral import storage
from corral.errors import ConfigError, CorralWarning, SnapshotError
from corral.runs.snapshots import Snapshot, read_arrays, read_snapshot, write_snapshot

GENERATIONS = 2
"""An overwriting mode keeps the snapshot before the newest too, in case the newest is damaged."""


def plan(mode: str, gap: int, epoch: int) -> tuple[bool, bool]:
    """Whether an epoch (counted from 0) is saved, and whether it is then kept for good."""
    on_gap = epoch % gap == 0
    saved = mode != "none" and (on_gap or mode not in ("gap", "gap_overwrite"))
    return saved, mode == "all" or (on_gap and mode in ("gap", "gap_and_last"))


class SnapshotStore:
    """Holds `step-N` and `best-N` folders, and in `replay/` the chunks that they share."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.chunk_folder = folder, folder / "replay"
        self._records: dict[Path, dict] = {}

    def listed(self, kind: str = "step") -> list[Path]:
        """Oldest first."""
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

    def add(self, kind: str, snapshot: Snapshot) -> None:
        """Write it, and only then remove what it supersedes."""
        target = self.folder / f"{kind}-{snapshot.step}"
        if not target.exists():
            write_snapshot(target, snapshot)
        for path in self.listed(kind)[: -1 if kind == "best" else -GENERATIONS]:
            if kind == "best" or not self._record(path).get("kept", True):
                self.remove(path)

    def open(self, choice: str | int | None = None, with_chunks: bool = False) -> Snapshot:
        """The newest that is sound, or the one chosen: `best`, `first`, a step, or a folder's name."""
        if choice is not None and str(choice) != "last":
            return self._read(self._find(str(choice)), with_chunks)
        problems = []
        for path in sorted([*self.listed("best"), *self.listed()], key=_step)[::-1]:
            try:
                snapshot = self._read(path, with_chunks)
            except SnapshotError as problem:
                problems.append(str(problem))
                continue
            if problems:
                warnings.warn(f"{' '.join(problems)} Using {path.name} instead.", CorralWarning, stacklevel=2)
            return snapshot
        advice = "Restore one from a backup, or train again." if problems else "None has been written yet."
        raise SnapshotError(" ".join([f"{self.folder} has no usable snapshot.", *problems, advice]))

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
        """`upcoming` are those that the next snapshot will name."""
        records = [self._record(file.parent) for file in self.folder.rglob("snapshot.json")]
        needed = {
            chunk["file"] for record in [*records, {"chunks": upcoming}] for chunk in record.get("chunks", ())
        }
        for file in self.chunk_folder.glob("*"):
            if file.name not in needed:
                file.unlink()

    def _read(self, path: Path, with_chunks: bool) -> Snapshot:
        snapshot = read_snapshot(path)
        for chunk in snapshot.details["chunks"] if with_chunks else ():
            read_arrays(self.chunk_folder / chunk["file"], chunk["crc32"])
        return snapshot

    def _is_sound(self, path: Path) -> bool:
        with contextlib.suppress(SnapshotError):
            return bool(self._read(path, with_chunks=True))
        return False

    def _record(self, path: Path) -> dict:
        """Remembered, so that a save does not read every snapshot that the run has kept."""
        if path not in self._records:
            with contextlib.suppress(SnapshotError):
                record = storage.read_record(path / "snapshot.json")
                self._records[path] = {key: record[key] for key in ("kept", "chunks") if key in record}
        return self._records.get(path, {})

    def _find(self, choice: str) -> Path:
        steps, best = self.listed(), self.listed("best")
        named = {path.name: path for path in steps + best} | {str(_step(path)): path for path in steps}
        named |= {word: paths[0] for word, paths in (("first", steps), ("best", best[::-1])) if paths}
        if Path(choice).resolve() in steps + best:
            return Path(choice).resolve()
        if choice not in named:
            known = ", ".join(path.name for path in steps + best) or "none"
            raise ConfigError(f"There is no snapshot {choice!r} directly in {self.folder}. It has: {known}.")
        return named[choice]


def _step(path: Path) -> int:
    return int(path.name.partition("-")[2])
