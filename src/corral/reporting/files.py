"""Reads a run's own files. A folder may come from anyone, so a link in it could lead to the reader's private files."""

import contextlib
import os
import stat
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from corral import storage
from corral.errors import ConfigError
from corral.runs.folder import SPREAD_RECORD, group_names

_NEEDED = ("run.json", "command.json", "config.toml", "metrics.jsonl", "events.jsonl")


def open_inside(folder: Path, name: str | Path) -> BinaryIO:
    """Open a regular file below a folder. Raises OSError for anything else, or if any part of `name` is a link."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in str(path):
        raise OSError(f"{name} is not inside the run.")
    with contextlib.ExitStack() as stack:
        found = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, found)
        for part in path.parts:
            # A named pipe would wait for a writer, were it not for the last flag.
            found = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=found)
            stack.callback(os.close, found)
        if not stat.S_ISREG(os.fstat(found).st_mode):
            raise OSError(f"{name} is no regular file.")
        return os.fdopen(os.dup(found), "rb")


def is_inside(folder: Path, name: str | Path) -> bool:
    """Whether `open_inside` can open it."""
    with contextlib.suppress(OSError, UnicodeError), open_inside(folder, name):
        return True
    return False


def require_own_records(path: str | Path) -> None:
    """Refuse a run, or a spread population, whose settings or logs are not regular files inside it."""
    folder = storage.real_path(storage.given_path("The run folder", path))
    _require_inside(folder, SPREAD_RECORD)
    for group in group_names(folder) or [""]:
        for name in _NEEDED:
            _require_inside(folder, Path(group, name))


def _require_inside(folder: Path, name: str | Path) -> None:
    if os.path.lexists(folder / name) and not is_inside(folder, name):
        raise ConfigError(
            f"Cannot read {folder / name}: it is behind a link, is no regular file, or is forbidden. "
            "A report reads only the run's own files. If you made the link, put the file itself in its place."
        )
