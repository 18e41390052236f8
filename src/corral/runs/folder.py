"""The run folder: its settings, its events and its incidents."""

import contextlib
import dataclasses
import fcntl
import itertools
import math
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w

import corral
from corral import storage
from corral.config.files import overlay, read_settings
from corral.config.run import ALGORITHMS, Config
from corral.config.settings import Settings
from corral.errors import ConfigError, SnapshotError
from corral.pool.incident import Incident
from corral.pool.recipes import import_name, written_down
from corral.runs.migrations import migrated
from corral.runs.snapshots import read_details
from corral.runs.store import SnapshotStore

SPREAD_RECORD = "spread.json"
"""Marks the folder of a spread population, which holds a run folder for each group."""


class RunFolder:
    def __init__(self, path: Path, existed: bool = True) -> None:
        self.path = path.resolve()
        self.logs, self.snapshots = self.path / "logs", SnapshotStore(self.path / "snapshots")
        self._existed = existed

    @classmethod
    def create(cls, config: Config) -> Self:
        existed = bool(config.out and Path(config.out).exists())
        folder = cls(new_folder(config), existed)
        folder.write_config(config)
        return folder

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Of a spread population, the group that has the best member."""
        folder = cls(Path(path).expanduser())
        if group_names(folder.path):
            return max(cls.open_all(path), key=_best_score)
        if not (folder.path / "run.json").is_file():
            raise ConfigError(
                f"{path} is not a run folder: it has no run.json. Name a folder that training made."
            )
        storage.read_record(folder.path / "run.json")
        return folder

    @classmethod
    def open_all(cls, path: str | Path) -> list[Self]:
        """The run, or the groups of a spread population that have started."""
        groups = [Path(path, name).expanduser() for name in group_names(path)] or [Path(path)]
        return [cls.open(group) for group in [one for one in groups if (one / "run.json").exists()] or groups]

    def is_locked(self) -> bool:
        if not self.path.is_dir():
            return False
        with contextlib.suppress(ConfigError), self.locked():
            return False
        return True

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however that happens, so none is ever stale."""
        with storage.writing(self.path / "lock"):
            lock = (self.path / "lock").open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"{self.path} is in use by another process. Stop it, or copy the folder."
                ) from None
            yield

    def rewind(self, step: int, by_kind: Mapping[str, float]) -> None:
        """Drop what was logged after `step`, or for some kinds of event after a step of their own."""
        self.snapshots.rewind(step)
        for name in ("metrics.jsonl", "events.jsonl"):
            records = storage.read_lines(self.path / name)
            kept = (one for one in records if one["step"] <= by_kind.get(one.get("event", ""), step))
            storage.write_atomically(
                self.path / name, "".join(storage.to_json(one) + "\n" for one in kept).encode()
            )

    def discard(self) -> None:
        """Undo `create`, for a run that was refused, so that the corrected command finds the folder free."""
        for entry in self.path.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if not self._existed:
            self.path.rmdir()

    def write_config(self, config: Config) -> None:
        """Every setting is written, so a later change of a default cannot change this run."""
        left_out = ["out", *(name for name in ALGORITHMS if name != config.algo)]
        settings = {key: value for key, value in _as_written(config).items() if key not in left_out}
        unsaved = [key for key, value in settings.items() if not _fits_toml(value)]
        text = tomli_w.dumps({key: value for key, value in settings.items() if key not in unsaved})
        storage.write_atomically(self.path / "config.toml", text.encode())
        storage.write_record(self.path / "run.json", {"corral": corral.__version__, "unsaved": unsaved})

    def settings(self) -> dict[str, Any]:
        """What `config.toml` says, in the terms of the present format."""
        stored_format = storage.read_record(self.path / "run.json")["format"]
        return migrated(read_settings(self.path / "config.toml"), stored_format)

    def unsaved(self) -> list[str]:
        """The settings that could not be written down."""
        return storage.read_record(self.path / "run.json")["unsaved"]

    def read_config(self, changes: Mapping[str, Any]) -> Config:
        if missing := [key for key in self.unsaved() if key not in changes]:
            raise ConfigError(
                f"This run was started from Python, and its {' and '.join(missing)} could not be written down. "
                f"Use it from Python, and pass {', '.join(f'{key}=...' for key in missing)} again."
            )
        return Config.from_mapping(overlay(self.settings(), changes))

    def changed_by(self, config: Config) -> list[str]:
        """The settings that were written down, and that `config` has otherwise."""
        written, new = self.settings(), _as_written(config)
        return [key for key in written if key in new and written[key] != new[key]]

    def record_event(self, kind: str, step: int, **details: Any) -> None:
        event = {"event": kind, "step": step, "time": time.time(), **details}
        storage.append(self.path / "events.jsonl", (storage.to_json(event) + "\n").encode())

    def record_incident(self, incident: Incident, step: int, replaced: bool) -> Path:
        file = incident.save_in(self.path / "incidents")
        self.record_event(
            "incident", step, summary=incident.headline, replaced=replaced, file=f"incidents/{file.name}"
        )
        return file


def group_names(path: str | Path) -> list[str]:
    """Of a spread population. Any other folder has none."""
    record = Path(path, SPREAD_RECORD).expanduser()
    return storage.read_record(record)["groups"] if record.is_file() else []


def new_folder(config: Config) -> Path:
    """Make `out`, or a folder under `runs`, with `logs` in it."""
    path = Path(config.out) if config.out else _new_path(config)
    try:
        if path.exists() and any(path.iterdir()):
            raise FileExistsError
        (path / "logs").mkdir(parents=True)  # Of two runs that race for one folder, only one gets past this.
    except (FileExistsError, NotADirectoryError):
        if not config.out and path.is_dir():  # Commands that start in the same second choose the same name.
            return new_folder(config)
        raise ConfigError(
            f"{path} is not an empty folder, and is never overwritten. Remove it, or choose another out."
        ) from None
    except OSError as error:
        raise ConfigError(f"Cannot create {path}: {error.strerror}. Choose another out.") from None
    return path


def _new_path(config: Config) -> Path:
    name = re.sub(r"[^\w.-]+", "-", import_name(config.env) or "env").strip("-.")[:100]
    stem = f"{name}-{config.algo}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path("runs", stem if copy == 1 else f"{stem}-{copy}") for copy in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _best_score(folder: RunFolder) -> float:
    for path in reversed(folder.snapshots.listed()):
        with contextlib.suppress(SnapshotError):
            return max((one for one in read_details(path)["standings"] if one is not None), default=-math.inf)
    return -math.inf


def _as_written(config: Config) -> dict[str, Any]:
    named = {"num_envs": config.envs_per_member, "encoder": import_name(config.encoder)}
    return _as_mapping(config) | named | written_down(config, config.env)


def _as_mapping(settings: Settings) -> dict[str, Any]:
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return {
        key: _as_mapping(value) if isinstance(value, Settings) else value
        for key, value in values.items()
        if value is not None
    }


def _fits_toml(value: Any) -> bool:
    try:
        tomli_w.dumps({"value": value})
    except TypeError:
        return False
    return True
