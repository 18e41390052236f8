"""Takes the folder that a command trains in, and leaves it free for another try if training never begins."""

import contextlib
import itertools
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from corral import storage
from corral.algorithms.config import Config
from corral.errors import ConfigError, SnapshotError
from corral.pool.recipes import import_name
from corral.runs import ray_jobs
from corral.runs.folder import SPREAD_RECORD, RunFolder

_EARLIER_TRY = re.compile(r"failed-start-\d+")
_MADE_BY_A_START = re.compile(
    r"logs|lock|snapshots|incidents|events\.jsonl|config\.toml|run\.json|command\.json|\..*\.partial"
    r"|deployment\.json|motion\.safetensors|teacher|spread\.json|workspace|group-\d+(\.toml)?"
)


@contextlib.contextmanager
def taken_folder(config: Config) -> Iterator[RunFolder]:
    """`out`, or a new folder in the default place, locked. Unless it `holds_run`, it is ready for a new one.

    A start that fails leaves only what explains a crash.
    """
    existed = bool(config.out and storage.is_folder(config.out))
    folder = RunFolder(_made_folder(config))
    with folder.lock_only():
        if holds_run(folder.path):
            ray_jobs.require_lasting(folder.path)
            yield folder
            return
        try:
            ray_jobs.require_lasting(folder.path)
            clear(folder)
            yield folder
        except BaseException as error:
            with contextlib.suppress(OSError, SnapshotError):  # The error in hand is the one to report.
                _undo_start(folder, existed, error)
            raise


def clear(folder: RunFolder) -> None:
    """Make a locked folder ready for a new run. What it has is set aside, in an order that a kill may cut short."""
    entries = [entry for entry in _entries(folder.path) if entry.name != "lock"]
    entries.sort(
        key=lambda entry: (bool(_MADE_BY_A_START.fullmatch(entry.name)), entry.name != "events.jsonl")
    )
    set_aside(entries, folder.path)
    with storage.writing(folder.logs):
        folder.logs.mkdir()


def holds_run(path: Path) -> bool:
    """Whether a run has got far enough in this folder to have something to lose. So may a spread's groups."""
    runs = map(RunFolder, [path, *filter(Path.is_dir, path.glob("group-*"))])
    return has_record(path) and any(run.has_started or run.snapshots.oldest_first() for run in runs)


def require_usable(path: Path) -> None:
    """Refuse an `out` that holds anything but a run, or what a start left that never got to train."""
    if not path.is_dir():
        if path.exists():
            raise _taken(path)
        return
    names = [entry.name for entry in _entries(path)]
    # A start makes its lock first, so that whenever it is killed, its files can be told from the user's own.
    is_of_a_start = ("lock" in names or has_record(path)) and all(map(_MADE_BY_A_START.fullmatch, names))
    if names and not is_of_a_start and not holds_run(path):
        raise _taken(path)


def has_record(path: Path) -> bool:
    """Whether this is the folder of a run or of a spread population."""
    return any(storage.is_file(path / record) for record in ("run.json", SPREAD_RECORD))


def _made_folder(config: Config) -> Path:
    path = Path(config.out) if config.out else _new_path(config)
    try:
        if config.out:
            require_usable(path)
        path.mkdir(parents=True, exist_ok=bool(config.out))
    except (FileExistsError, NotADirectoryError):
        if not config.out and path.is_dir():  # Commands that start in the same second choose the same name.
            return _made_folder(config)
        raise _taken(path) from None
    except OSError as error:
        raise ConfigError(f"Cannot create {path}: {error.strerror}. Choose another out.") from None
    if not config.out:
        ray_jobs.warn_of_default_place(path)
    return path


def _taken(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} is not an empty folder, and is never overwritten. Remove it, or choose another out."
    )


def set_aside(entries: list[Path], folder: Path) -> None:
    """Move what a failed start left into a new `failed-start-N` in `folder`."""
    names = (folder / f"failed-start-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    with storage.writing(aside):
        for entry in entries:
            aside.mkdir(exist_ok=True)
            entry.rename(aside / entry.name)


def _remove_start(path: Path) -> None:
    """Remove what a start made in its folder, and nothing that someone else put there."""
    for entry in sorted(_entries(path), key=lambda entry: entry.name == "lock"):
        if not _MADE_BY_A_START.fullmatch(entry.name):
            continue
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _undo_start(folder: RunFolder, existed: bool, error: BaseException) -> None:
    files = Path(folder)
    if folder.has_started:
        return
    shutil.rmtree(files / "snapshots", ignore_errors=True)
    is_refusal = isinstance(error, ConfigError | KeyboardInterrupt)
    has_output = any(log.stat().st_size for log in files.glob("logs/*"))
    if any(files.glob("incidents/*.json")) or (has_output and not is_refusal):
        error.add_note(f"What the simulators left is in {folder.path}. Another try may use the same folder.")
        return
    _remove_start(files)
    if not existed and not folder.is_deleted:
        folder.path.rmdir()


def _entries(path: Path) -> list[Path]:
    return [entry for entry in path.iterdir() if not _EARLIER_TRY.fullmatch(entry.name)]


def _new_path(config: Config) -> Path:
    name = re.sub(r"[^\w.-]+", "-", import_name(config.first_env) or "env").strip("-.")[:100]
    stem = f"{name}-{config.record.title.lower()}-{time.strftime('%Y%m%d-%H%M%S')}"
    parent = ray_jobs.default_parent()
    paths = (parent / (stem if copy == 1 else f"{stem}-{copy}") for copy in itertools.count(1))
    return next(path for path in paths if not storage.is_folder(path))
