"""The shared folder of decentralised PBT. Each command writes only its own part, so nothing needs a lock."""

import contextlib
import itertools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from corral import storage
from corral.data.shared import Arrays
from corral.errors import ConfigError, SnapshotError
from corral.policy.spec import changed_constant
from corral.runs.anchor import Anchor, Inside
from corral.runs.snapshots import Snapshot, policy_from_json, read_details, read_snapshot, write_snapshot
from corral.runs.store import SnapshotStore

NEWEST = 4
OLDER = 8
"""How many records a group keeps. The older ones are spread over the run, for commands that join late."""


def group_name(seed: int) -> str:
    return f"group-{seed}"


def claim(folder: Path, seed: int) -> int:
    """The first seed from this one up that no group has. It names the group, so that no two are alike."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for free in itertools.count(seed):
            with contextlib.suppress(FileExistsError):
                (folder / group_name(free)).mkdir()
                break
    except OSError as error:
        raise ConfigError(f"Cannot use {folder} as a workspace: {error.strerror}. Name a folder.") from None
    return free


class Workspace:
    """`group-SEED/step-N` is a record: a group's members after N steps, in the format of a snapshot."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._first_path = folder
        self._anchor = Anchor(folder) if storage.is_folder(folder) else None
        self._own = SnapshotStore(Inside(self, group_name(seed)))

    def __fspath__(self) -> str:
        """A workspace that is moved is followed. One that is deleted is made again, by its name."""
        return str((self._anchor.location if self._anchor else None) or self._first_path)

    def give_up(self) -> None:
        """Undo `claim`, for a run that was refused."""
        with contextlib.suppress(OSError):
            self._own.folder.rmdir()

    def publish(self, record: Snapshot) -> None:
        own = self._own
        for partial in own.folder.glob(".*.partial"):
            shutil.rmtree(partial, ignore_errors=True)
        for step, path in own.by_step().items():
            if step >= record.step:  # From before this group was killed, and resumed from an earlier step.
                own.remove(path)
        write_snapshot(own.folder / f"step-{record.step}", record)
        while len(records := own.by_step()) > NEWEST + OLDER:
            steps = np.array(list(records))[: OLDER + 2]
            gaps_if_removed = steps[2:] - steps[:-2]  # For each but the first and the last.
            own.remove(records[steps[1 + np.argmin(gaps_if_removed)]])

    def others(
        self, step: int, kind: Mapping[str, Any], on_skip: Callable[[str], None]
    ) -> dict[Path, dict[str, Any]]:
        """Of each other group, the details of the newest sound record of this `kind` that is not past `step`."""
        found = {}
        for folder in sorted(set(Path(self).glob("group-*")) - {self._own.folder}):
            for path in reversed([one for at, one in SnapshotStore(folder).by_step().items() if at <= step]):
                try:
                    details = read_details(path)
                except SnapshotError as problem:
                    on_skip(str(problem))
                    continue
                theirs = details.get("kind", {}) | {"meaning": policy_from_json(details["policy"]).meaning()}
                if differing := [key for key in kind if _differ(key, kind[key], theirs.get(key))]:
                    on_skip(f"{folder} cannot join this population: it differs in {' and '.join(differing)}.")
                else:
                    found[path] = details
                break
        return found

    def members(self, record: Path) -> Arrays:
        return read_snapshot(record).groups["learner"]


def _differ(key: str, own: Any, other: Any) -> bool:
    """Fingerprints of constants need only be close, and an older record has none."""
    return bool(changed_constant(own, other or {})) if key == "constants" else own != other
