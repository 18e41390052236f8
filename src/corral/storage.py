"""Versioned JSON files, and writes that a crash cannot leave half done."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from corral.errors import ConfigError, SnapshotError

FORMAT = 2
"""The version of every file that Corral writes. A change that an older reader would misread must raise it."""


def to_json(value: Any) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    return json.dumps(_plain(value), allow_nan=False)


def write_record(file: Path, record: Mapping[str, Any]) -> None:
    write_atomically(file, (to_json({"format": FORMAT, **record}) + "\n").encode())


def read_record(file: Path) -> dict[str, Any]:
    try:
        record = json.loads(file.read_bytes())
        version = int(record["format"])
    except OSError as error:
        raise SnapshotError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError):
        raise SnapshotError(f"{file} is damaged, or was not written by Corral.") from None
    if version > FORMAT:
        raise SnapshotError(
            f"{file} has format {version}, and this Corral reads up to {FORMAT}. Upgrade Corral."
        )
    return {**record, "format": version}


def read_lines(file: Path) -> Iterator[dict[str, Any]]:
    """The records of a log, without any line that a kill or a running writer has left unfinished."""
    with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
        for line in stream:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


def tail(file: Path, limit_bytes: int) -> str:
    """The end of a log, which may not exist yet."""
    with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - limit_bytes, 0))
        return stream.read().decode(errors="replace")
    return ""


def write_atomically(file: Path, data: bytes) -> None:
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    with writing(file):
        try:
            with partial.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
        flush_folder(file.parent)


def output_file(name: str | Path, *suffixes: str) -> Path:
    """A file that the user asked for. Insisting on its suffix keeps a slip from overwriting something else."""
    file = Path(name).expanduser()
    if file.suffix not in suffixes:
        raise ConfigError(f"{name} must end in {' or '.join(suffixes)}.")
    if not file.parent.is_dir():
        raise ConfigError(f"There is no folder {file.parent}. Create it, or choose another file.")
    return file


def append(file: Path, data: bytes) -> None:
    with writing(file), file.open("ab") as stream:
        stream.write(data)


def flush_folder(folder: Path) -> None:
    """Make a rename survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnapshotError(
            f"Cannot write {target}: {error.strerror}. What was saved before is intact."
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
