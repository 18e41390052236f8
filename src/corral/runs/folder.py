"""The run folder: its settings, its events and its incidents."""

import contextlib
import fcntl
import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from corral import storage
from corral.algorithms.config import Config
from corral.config import credentials, trust
from corral.config.env_kwargs import left_out
from corral.config.envs import with_member_kwargs_apart
from corral.config.files import from_toml, overlay, read_settings, to_toml
from corral.config.population import checked_member
from corral.config.stored_defaults import with_note
from corral.errors import ConfigError, SnapshotError
from corral.pool.incident import Incident
from corral.runs import edits, ray_jobs
from corral.runs.anchor import Anchor, Inside
from corral.runs.migrations import migrated
from corral.runs.snapshots import Snapshot, read_details
from corral.runs.store import SnapshotStore
from corral.runs.stored_settings import as_written, parsed
from corral.terminal import redacted
from corral.version import VERSION

SPREAD_RECORD = "spread.json"
"""Marks the folder of a spread population, which holds a run folder for each group."""
TEACHER = "teacher"
"""A student's copy of its teacher, in the format of a snapshot."""


class FolderInUse(ConfigError):
    """Another process has the folder's lock."""


class RunFolder:
    """One run's folder on disk.

    Write through `Path(folder)`, and show `folder.path`. Once it is locked, both follow a move.
    """

    def __init__(self, path: Path) -> None:
        self._first_path = storage.real_path(path)
        self._anchor: Anchor | None = None
        self.snapshots = SnapshotStore(Inside(self, "snapshots"))

    def __fspath__(self) -> str:
        return str(Path(self._anchor or self._first_path))

    @property
    def path(self) -> Path:
        return (self._anchor.location if self._anchor else None) or self._first_path

    @property
    def is_deleted(self) -> bool:
        return self._anchor is not None and self._anchor.location is None

    @property
    def has_trained(self) -> bool:
        return Path(self, "metrics.jsonl").exists()

    @property
    def has_started(self) -> bool:
        """Whether a run got as far as training. Its simulators were built, and its first snapshot written."""
        events = storage.read_lines(Path(self, "events.jsonl"))
        return self.has_trained or any(event.get("event") == "start" for event in events)

    @property
    def finished_at(self) -> int | None:
        """The step at which the run reached its end. None if it has not, or was resumed since."""
        events = storage.read_lines(Path(self, "events.jsonl"))
        turns = [event for event in events if event.get("event") in ("start", "resume", "finish")]
        return turns[-1].get("step") if turns and turns[-1]["event"] == "finish" else None

    @property
    def logs(self) -> Path:
        return Path(self, "logs")

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Open a run's folder, or of a spread population the group that has the best member."""
        folder = cls(storage.given_path("The run folder", path))
        if group_names(folder.path):
            return max(cls.open_all(path), key=_best_score)
        if folder.path.parent.name == "snapshots" and storage.is_file(folder.path / "snapshot.json"):
            raise ConfigError(
                f"{path} is one snapshot of a run. Name the run's folder, {folder.path.parent.parent}, "
                f"and set snapshot to {folder.path.name}."
            )
        if not storage.is_file(folder.path / "run.json"):
            raise ConfigError(
                f"{path} is not a run folder: it has no run.json. Name a folder that training made."
            )
        folder.record()
        return folder

    @classmethod
    def open_all(cls, path: str | Path) -> list[Self]:
        """The run, or the groups of a spread population that have started."""
        path = storage.given_path("The run folder", path)
        groups = [path / name for name in group_names(path)] or [path]
        started = [group for group in groups if storage.is_file(group / "run.json")]
        return [cls.open(group) for group in started or groups]

    @classmethod
    def open_several(cls, paths: Iterable[str | Path], whole_spreads: bool = True) -> list[Self]:
        """Each run once, however often it is named. Of a spread population all groups, or else the best."""
        found = [one for path in paths for one in (cls.open_all(path) if whole_spreads else [cls.open(path)])]
        return list({one.path: one for one in found}.values())

    def is_locked(self) -> bool:
        if not self.path.is_dir():
            return False
        with contextlib.suppress(FolderInUse), RunFolder(self.path).lock_only():
            return False
        return True

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for a run that trains in it. One in which results would not last is refused."""
        with self.lock_only():
            ray_jobs.require_lasting(self.path)
            yield

    @contextlib.contextmanager
    def lock_only(self) -> Iterator[None]:
        """Hold the folder's lock, or raise `FolderInUse`.

        The system drops the lock when its process ends, however that happens, so none is ever stale.
        """
        self._anchor = Anchor(self.path)
        try:
            with storage.writing(self.path / "lock"):
                lock = Path(self, "lock").open("a")  # noqa: SIM115  (only the opening counts as a write)
            with lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise FolderInUse(
                        f"{self.path} is in use by another process. Wait for that to end, stop it, or copy the folder."
                    ) from None
                yield
        finally:
            self._first_path = self.path
            self._anchor = None

    def write_config(
        self,
        config: Config,
        assumed: Mapping[str, str] | None = None,
        provenance: Mapping[str, Any] | None = None,
        is_default: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """Write `config.toml`, and a copy of it in `run.json` by which later edits are found.

        Every setting is written, so a later change of a default cannot change this run. `provenance` is that
        of the env's description. `is_default` tells by a setting's full key whether Corral chose its value.
        """
        settings = as_written(config)
        unsaved = [key for key, value in settings.items() if value is None]
        contents = to_toml({key: value for key, value in settings.items() if key not in unsaved})
        contents = with_note(contents, is_default, unsaved)
        as_tables = {"member_env_kwargs": config.member_env_kwargs, "eval_env_kwargs": config.eval_env_kwargs}
        risks = trust.risks_in(settings | as_tables)
        record = {
            "corral": VERSION,
            "unsaved": unsaved + [f"env_kwargs.{key}" for key in left_out(settings["env_kwargs"])],
            "assumed": {topic: redacted(text) for topic, text in (assumed or {}).items()},
            "provenance": provenance or {},
            "trained_with": contents.decode(),
            "signatures": trust.signatures_of([trust.FOLDER, *risks]),
        }
        # In this order, a kill between the two leaves an older folder as it was: see `migrated`.
        storage.write_atomically(Path(self, "config.toml"), contents)
        storage.write_record(Path(self, "run.json"), record)

    def settings(self) -> dict[str, Any]:
        """What `config.toml` says, in the terms of the present format."""
        return migrated(read_settings(self.path / "config.toml"), self.record()["format"])

    def config_text(self) -> str:
        """`config.toml` as it stands, to show. An older or an edited one has secrets, which this does not."""
        text = (self.path / "config.toml").read_text(encoding="utf-8-sig", errors="replace")
        credentials.note(text.splitlines())
        with contextlib.suppress(ConfigError):
            self.settings()  # Reading them notes their secrets.
        return redacted(text)

    def unsaved(self) -> list[str]:
        """The settings that could not be written down."""
        return self.record()["unsaved"]

    def assumed(self) -> dict[str, str]:
        """What Corral took for granted about the env, by topic."""
        return self.record()["assumed"]

    def unsigned_settings(self, given: Mapping[str, Any]) -> list[trust.Risk]:
        """What `config.toml` would have run and this user has not signed, unless `given` takes its place."""
        written = {key.replace("-", "_") for key in self.settings()}
        settings = {key: value for key, value in vars(self.written_config()).items() if key in written}
        return trust.unsigned(trust.risks_in(settings, with_member_kwargs_apart(given)), self.record())

    def written_config(self) -> Config:
        """What `config.toml` says, to look at. It may not be enough to build the env."""
        return self._parsed(self.settings(), "config.toml")

    def trained_config(self) -> Config:
        """The settings as they were when the run last trained, as far as the folder knows."""
        record = self.record()
        if not record["trained_with"]:
            return self.written_config()
        settings = from_toml(record["trained_with"], self.path / "run.json")
        return self._parsed(migrated(settings, record["format"]), "run.json")

    def edits(self) -> list[edits.Edit]:
        """How `config.toml` was changed since the run last trained, in what matters to learning."""
        return edits.between(self.trained_config(), self.written_config())

    def config_with(self, changes: Mapping[str, Any], unneeded: Collection[str] = ()) -> Config:
        """What `config.toml` says, with `changes`, which must supply all that it could not hold and is needed."""
        changes = with_member_kwargs_apart(changes)
        settings = overlay(self.settings(), changes)
        # The `Config` itself names any entries of `env_kwargs` that are missing.
        if missing := [key for key in self.unsaved() if "." not in key and key not in (*changes, *unneeded)]:
            raise ConfigError(
                f"This run was started from Python, and its {' and '.join(missing)} could not be written down. "
                f"Use it from Python, and pass {', '.join(f'{key}=...' for key in missing)} again."
            )
        self.written_config()  # A mistake in the file is reported as one.
        return Config.from_mapping(settings)

    def read_config(self, changes: Mapping[str, Any]) -> Config:
        """The settings for an evaluation. An edit of `config.toml` is refused, or named in a warning."""
        config = self.config_with(changes, unneeded=("callbacks", "critic", "extra_loss", "symmetry"))
        edits.require_evaluable([edit for edit in self.edits() if edit.key not in changes])
        return config

    def chosen_member(self, snapshot: Snapshot, member: int | str | None) -> int:
        """The member that was given, or else the best. One that has diverged is refused."""
        diverged = snapshot.details["diverged"]
        member = snapshot.best_member if member is None else checked_member(member, len(diverged))
        if diverged[member]:
            advice = self.snapshots.advice_after_divergence(member)
            others = "" if all(diverged) else " Or choose another member."
            raise SnapshotError(
                f"Member {member} diverged by step {snapshot.step:,}, so it has no policy. {advice}{others}"
            )
        return member

    def record_event(self, kind: str, step: int, **details: Any) -> None:
        details = {key: redacted(one) if isinstance(one, str) else one for key, one in details.items()}
        event = {"event": kind, "step": step, "time": time.time(), **details}
        storage.append(Path(self, "events.jsonl"), (storage.to_json(event) + "\n").encode())

    def record_incident(self, incident: Incident, step: int, replaced: bool) -> Path:
        file = incident.save_in(Path(self, "incidents"))
        self.record_event(
            "incident", step, summary=incident.headline, replaced=replaced, file=f"incidents/{file.name}"
        )
        return self.path / "incidents" / file.name

    def record(self) -> dict[str, Any]:
        """What `run.json` holds."""
        file = self.path / "run.json"
        defaults: dict[str, Any] = {"unsaved": [], "assumed": {}, "provenance": {}, "trained_with": ""}
        record = defaults | storage.read_record(file)
        is_sound = (
            isinstance(record["unsaved"], list)
            and all(isinstance(key, str) for key in record["unsaved"])
            and isinstance(record["assumed"], dict)
            and isinstance(record["provenance"], dict)
            and all(isinstance(one, dict) for one in record["provenance"].values())
            and isinstance(record["trained_with"], str)
        )
        if not is_sound:
            raise SnapshotError(f"{file} is damaged. Undo any edit, or restore it from a backup.")
        return record

    def _parsed(self, settings: Mapping[str, Any], name: str) -> Config:
        try:
            return parsed(settings, self.unsaved())
        except ConfigError as error:
            raise ConfigError(f"{self.path / name} was edited, or is damaged. {error}") from None


def group_names(path: str | Path) -> list[str]:
    """The groups of a spread population. Any other folder has none."""
    file = storage.given_path("The run folder", path) / SPREAD_RECORD
    if not storage.is_file(file):
        return []
    names = storage.read_record(file).get("groups")
    if not (isinstance(names, list) and names and all(re.fullmatch(r"group-\d+", str(one)) for one in names)):
        raise SnapshotError(f'{file} is damaged. Its groups must be a list such as ["group-0", "group-1"].')
    return names


def _best_score(folder: RunFolder) -> float:
    for path in reversed(folder.snapshots.listed()):
        with contextlib.suppress(SnapshotError):
            return max((one for one in read_details(path)["standings"] if one is not None), default=-math.inf)
    return -math.inf
