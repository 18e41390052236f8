"""Versioned JSON files, and writes that a crash cannot leave half done."""

import collections
import contextlib
import itertools
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from corral.config import values
from corral.config.settings import checked
from corral.errors import ConfigError, SnapshotError

FORMAT = 3
"""The version of every file that Corral writes. A change that an older reader would misread must raise it."""
_LINES_AT_ONCE = 256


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
        raise SnapshotError(f"Cannot read {real_path(file)}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise SnapshotError(f"{file} is damaged, or was not written by Corral.") from None
    if version > FORMAT:
        raise SnapshotError(
            f"{file} has format {version}, and this Corral reads up to {FORMAT}. Upgrade Corral."
        )
    return {**record, "format": version}


def read_lines(file: Path, last: int | None = None) -> Iterator[dict[str, Any]]:
    """The records of a log, or of its `last` lines, without any line that is unfinished, or is no JSON object."""
    try:
        with file.open("rb") as stream:
            lines = iter(stream if last is None else collections.deque(stream, last))
            while some := list(itertools.islice(lines, _LINES_AT_ONCE)):
                yield from (record for record in _parsed_lines(some) if isinstance(record, dict))
    except FileNotFoundError:
        return
    except OSError as error:
        raise SnapshotError(f"Cannot read {real_path(file)}: {error.strerror}.") from None


def _parsed_lines(lines: list[bytes]) -> list[Any]:
    """Many lines are parsed far more quickly together, unless one is damaged."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(b"[" + b",".join(lines) + b"]")
    return [record for line in lines for record in _parsed_lines([line])] if len(lines) > 1 else []


def is_number(value: Any) -> bool:
    """Whether a value from a log can be computed with."""
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def given_path(name: str, value: Any) -> Path:
    """The argument `name` as a path, or an error that says why it is none."""
    return Path(checked(name, value, values.path))


# Unlike those of `Path`, these three raise nothing for a folder that is forbidden, or a loop of links.
def real_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(path))


def is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: str | Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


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
            partial.unlink(missing_ok=True)  # In another's folder it may be a link.
            with partial.open("xb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
        flush_folder(file.parent)


def output_file(name: str | Path, *suffixes: str) -> Path:
    """A file that the user asked for. Insisting on its suffix keeps a slip from overwriting something else."""
    file = given_path("The file", name)
    if file.suffix not in suffixes:
        raise ConfigError(f"{name} must end in {' or '.join(suffixes)}.")
    if not is_folder(file.parent):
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
            f"Cannot write {real_path(target)}: {error.strerror}. What was saved before is intact."
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
