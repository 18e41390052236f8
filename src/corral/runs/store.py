"""A run's snapshots on disk: which there are, and which to open."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from corral import storage
from corral.errors import ConfigError, SnapshotError, warn
from corral.runs.choice import with_chosen_policies
from corral.runs.chunks import check_chunks
from corral.runs.snapshots import Snapshot, read_details, read_snapshot

_FILES = ("snapshot.json", "state.safetensors")
_MOST_LOOKS = 100
"""How often a reader tries again while a run keeps replacing the snapshot that it wants."""


class SnapshotStore:
    """Holds `step-N` and `best-N` folders, and in `replay/` the chunks that they share."""

    def __init__(self, folder: os.PathLike[str]) -> None:
        self._location = folder

    def __fspath__(self) -> str:
        return os.fspath(self._location)

    @property
    def folder(self) -> Path:
        return Path(self)

    def listed(self, kind: str = "step") -> list[Path]:
        """The folders of the snapshots of one kind, `step` or `best`, oldest first."""
        found = [path for path in self.folder.glob(f"{kind}-*") if re.fullmatch(rf"{kind}-\d+", path.name)]
        return sorted(found, key=step_in_name)

    def by_step(self) -> dict[int, Path]:
        return {step_in_name(path): path for path in self.listed()}

    def oldest_first(self) -> list[Path]:
        """The snapshots of both kinds."""
        return sorted([*self.listed("best"), *self.listed()], key=step_in_name)

    def open(self, choice: str | int | None = None, with_chunks: bool = False) -> Snapshot:
        """The snapshot that `choice` names: `last`, `best`, `first`, a step, or a folder's name.

        `last` is the newest that is sound. So is None, but with each member's chosen policy in it.
        """
        for _ in range(_MOST_LOOKS):
            before = self._contents()
            try:
                snapshot, problems = self._open_once(choice, with_chunks)
            except (SnapshotError, ConfigError):
                if self._contents() == before:
                    raise
                continue
            if problems and self._contents() != before:
                continue
            if problems:
                warn(" ".join(problems))
            return with_chosen_policies(snapshot) if choice is None else snapshot
        raise SnapshotError(f"{storage.real_path(self)} changes too quickly to be read. Stop its run first.")

    def recover(self) -> None:
        """Put back a snapshot that a kill caught just as a newer copy was to take its place. Hold the run's lock."""
        for aside in self.folder.glob(".*.replaced.partial"):
            path = aside.with_name(aside.name.split(".")[1])
            if not os.path.lexists(path):
                with storage.writing(path):
                    aside.rename(path)

    def newest_readable(self) -> Snapshot | None:
        """The newest snapshot that can be read. Unlike `open`, it says nothing of those that are damaged."""
        with contextlib.suppress(SnapshotError):
            return self._open_once("last", with_chunks=False)[0]
        return None

    def is_sound(self, path: Path) -> bool:
        """Whether a run could go on from this snapshot."""
        with contextlib.suppress(SnapshotError):
            return bool(self._read(path, with_chunks=True))
        return False

    def remove(self, path: Path) -> None:
        """Delete a snapshot. Whatever else was put in its folder moves to `left-in-NAME`."""
        doomed = path.with_name(f".{path.name}.partial")  # So that a kill leaves no half-removed snapshot.
        with storage.writing(path):
            if path.is_symlink():
                path.unlink()
                return
            place = path.with_name(f"left-in-{path.name}")
            while os.path.lexists(place):  # A rewound run passes the same step again.
                place = place.with_name(f"{place.name}-again")
            for entry in path.iterdir():
                if entry.name not in _FILES:
                    os.renames(entry, place / entry.name)
            path.rename(doomed)
            shutil.rmtree(doomed)

    def advice_after_divergence(self, member: int | None = None) -> str:
        """A sentence that names the newest snapshot in which this member, or else any, had not diverged."""
        path = _last_undiverged(self.oldest_first(), member)
        subject = "a member" if member is None else f"member {member}"
        if path is None:
            return f"No snapshot is left in which {subject} is sound."
        choice = "best" if path.name.startswith("best") else step_in_name(path)
        has_best = choice != "best" and _last_undiverged(self.listed("best"), member)
        return (
            f"The last snapshot in which {subject} is sound is {path.name}. "
            f"Use --snapshot {choice}{' or --snapshot best' if has_best else ''}, or snapshot={choice!r} in Python."
        )

    def _open_once(self, choice: str | int | None, with_chunks: bool) -> tuple[Snapshot, list[str]]:
        """The snapshot, and a sentence for each newer one that was passed over."""
        if choice is not None and str(choice) != "last":
            return self._read(self._find(str(choice)), with_chunks), []
        problems: list[str] = []
        for path in reversed(self.oldest_first()):
            try:
                return self._read(path, with_chunks), problems and [*problems, f"Using {path.name} instead."]
            except SnapshotError as problem:
                problems.append(str(problem))
        advice = "Restore one from a backup, or train again." if problems else "None has been written yet."
        raise SnapshotError(
            " ".join([f"{storage.real_path(self)} has no usable snapshot.", *problems, advice])
        )

    def _contents(self) -> set[tuple[str, int]]:
        """Changes whenever a snapshot is added, replaced or removed."""
        with contextlib.suppress(OSError), os.scandir(self) as entries:
            return {(entry.name, entry.inode()) for entry in entries}
        return set()

    def _read(self, path: Path, with_chunks: bool) -> Snapshot:
        snapshot = read_snapshot(storage.real_path(path))
        if with_chunks:
            check_chunks(self, snapshot.details["chunks"])
        return snapshot

    def _find(self, choice: str) -> Path:
        steps, best = self.listed(), self.listed("best")
        named = {path.name: path for path in steps + best} | {str(step_in_name(path)): path for path in steps}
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
            raise ConfigError(
                f"There is no snapshot {choice!r} directly in {storage.real_path(self)}. It has: {known}. "
                "Other choices are last, best and first. Leave it out for the chosen policy."
            )
        return named[choice]


def step_in_name(path: Path) -> int:
    """The step of the snapshot in this folder."""
    return int(path.name.partition("-")[2])


def details_if_sound(path: Path) -> dict:
    """A snapshot's record, or nothing if that cannot be read."""
    with contextlib.suppress(SnapshotError):
        return read_details(path)
    return {}


def _last_undiverged(paths: list[Path], member: int | None) -> Path | None:
    for path in reversed(paths):
        diverged = details_if_sound(path).get("diverged", [])
        if not all(diverged if member is None else diverged[member : member + 1]):
            return path
    return None
