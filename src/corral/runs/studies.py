"""Finds the runs that some folders stand for. A study is a folder with runs in it, at any depth."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from corral import storage
from corral.errors import ConfigError, warn
from corral.runs.starting import has_record, holds_run


class Named(NamedTuple):
    paths: list[Path]
    """Each is a run or a spread population, unless the user has named something else."""
    is_study: bool
    first: Path
    """The first folder, as it was named."""


def named_runs(folders: Iterable[Any]) -> Named:
    """Each of `folders` is a path, or several."""
    each = [
        storage.given_path("The run folder", path)
        for one in folders
        for path in (one if isinstance(one, Iterable) and not isinstance(one, str | bytes) else [one])
    ]
    if not each:
        raise ConfigError("No folder is given. Name a run's, or one with runs in it.")
    inside = {folder: [] if has_record(folder) else list(_runs_in(folder)) for folder in each}
    found = [run for runs in inside.values() for run in runs]
    waiting = [run for run in found if not holds_run(run)]
    if waiting == found:  # Then opening them says what is wrong.
        waiting = []
    if waiting:
        warn(f"These runs have not begun to train, and are left out: {', '.join(map(str, waiting))}.")
    paths = [run for folder, runs in inside.items() for run in runs or [folder] if run not in waiting]
    return Named(paths, is_study=bool(found), first=each[0])


def _runs_in(folder: Path) -> Iterator[Path]:
    """A link is followed only if it leads straight to a run."""
    for parent, names, _ in os.walk(folder):
        names[:] = sorted((one for one in names if not re.match(r"\.|failed-start-\d+$", one)), key=_natural)
        runs = [name for name in names if has_record(Path(parent, name))]
        names[:] = [name for name in names if name not in runs]
        yield from (Path(parent, name) for name in runs)


def _natural(name: str) -> str:
    """So that `seed-2` comes before `seed-10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
