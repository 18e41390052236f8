"""Makes the folder of a new run, and leaves it free for another try if training never begins."""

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
from corral.runs.folder import SPREAD_RECORD, FolderInUse, RunFolder

_EARLIER_TRY = re.compile(r"failed-start-\d+")
_MADE_BY_A_START = re.compile(
    r"logs|lock|snapshots|incidents|events\.jsonl|config\.toml|run\.json|\..*\.partial"
    r"|deployment\.json|motion\.safetensors|teacher|spread\.json|workspace|group-\d+(\.toml)?"
)


@contextlib.contextmanager
def new_run(config: Config) -> Iterator[RunFolder]:
    """A locked folder with the settings in it. A start that fails leaves only what explains a crash."""
    existed = bool(config.out and storage.is_folder(config.out))
    folder = RunFolder(new_folder(config))
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(folder.locked())
            folder.write_config(config)
            yield folder
        except FolderInUse:
            raise
        except BaseException as error:
            with contextlib.suppress(OSError, SnapshotError):  # The error in hand is the one to report.
                _undo_start(folder, existed, error)
            raise


def new_folder(config: Config) -> Path:
    """Make `out`, or a new folder in the default place, with `logs` in it."""
    path = Path(config.out) if config.out else _new_path(config)
    try:
        if config.out and _holds_failed_start(path):
            with RunFolder(path).lock_only():
                set_aside([entry for entry in _entries(path) if entry.name != "lock"], path)
        elif path.exists() and _entries(path):
            raise FileExistsError
        (path / "logs").mkdir(parents=True)  # Of two runs that race for one folder, only one gets past this.
    except (FileExistsError, NotADirectoryError):
        if not config.out and path.is_dir():  # Commands that start in the same second choose the same name.
            return new_folder(config)
        raise _taken(path) from None
    except OSError as error:
        raise ConfigError(f"Cannot create {path}: {error.strerror}. Choose another out.") from None
    if not config.out:
        ray_jobs.warn_of_default_place(path)
    return path


def require_free(path: Path) -> None:
    """Refuse an `out` that `new_folder` would refuse as taken, and change nothing."""
    if path.is_file() or (path.is_dir() and _entries(path) and not _holds_failed_start(path)):
        raise _taken(path)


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


def remove_start(path: Path) -> None:
    """Remove what a start made in its folder, and nothing that someone else put there."""
    for entry in _entries(path):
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
    remove_start(files)
    if not existed and not folder.is_deleted:
        folder.path.rmdir()


def _holds_failed_start(path: Path) -> bool:
    if not any((path / record).is_file() for record in ("run.json", SPREAD_RECORD)):
        return False
    has_nothing_else = all(_MADE_BY_A_START.fullmatch(entry.name) for entry in _entries(path))
    runs = [path, *filter(Path.is_dir, path.glob("group-*"))]
    return has_nothing_else and not any(
        run.has_started or run.snapshots.oldest_first() for run in map(RunFolder, runs)
    )


def _entries(path: Path) -> list[Path]:
    return [entry for entry in path.iterdir() if not _EARLIER_TRY.fullmatch(entry.name)]


def _new_path(config: Config) -> Path:
    name = re.sub(r"[^\w.-]+", "-", import_name(config.first_env) or "env").strip("-.")[:100]
    stem = f"{name}-{config.record.title.lower()}-{time.strftime('%Y%m%d-%H%M%S')}"
    parent = ray_jobs.default_parent()
    paths = (parent / (stem if copy == 1 else f"{stem}-{copy}") for copy in itertools.count(1))
    return next(path for path in paths if not storage.is_folder(path))
