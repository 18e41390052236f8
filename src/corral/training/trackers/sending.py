"""Keeps each tracker on a thread of its own, so that one that fails or hangs never stops training."""

import collections
import contextlib
import importlib.util
import math
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np

from corral import storage
from corral.algorithms.config import Config
from corral.errors import ConfigError, SnapshotError, warn
from corral.learning.learner import Metrics
from corral.runs.folder import RunFolder
from corral.runs.stored_settings import as_flat
from corral.training.trackers.clients import TRACKERS, Client, Introduction, Point

MOST_MEMBERS = 32
"""That are sent one by one. The mean is over all."""
_MOST_WAITING = 2000
_PATIENCE_S = 30.0
"""How long a run waits for a tracker at its start, and again at its end."""
_SENDING_INTERVAL_S = 2.0
_OF_THE_RUN = ("steps_per_s", "simulation_share", "learning_share")
_MOST_CHARACTERS_SHOWN = 500
_TAKERS: dict[tuple[str, str], Path] = {}
"""By a tracker and an id from its variable, the run folder that logs there."""


def require_clients(names: Iterable[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(
                f"log_to has {name}, whose client is not installed. Run: pip install {TRACKERS[name].packages}"
            )


class _Sender(threading.Thread):
    def __init__(self, tracker: str, folder: RunFolder, config: Config) -> None:
        super().__init__(name=f"corral-{tracker}", daemon=True)
        self.tracker = tracker
        self.waiting: collections.deque[Point] = collections.deque(maxlen=_MOST_WAITING)
        self.problems: dict[str, str] = {}
        """The first of each kind. The training thread warns of them."""
        self.has_connected = threading.Event()
        self.is_ending = threading.Event()
        self.has_run_failed = False
        self._folder = folder
        self._settings = as_flat(config)

    def run(self) -> None:
        try:
            client = self._connect()
        except Exception as error:
            self._note("could not be started, so it gets nothing", error)
            return
        finally:
            self.has_connected.set()
        is_last = False
        while not is_last:
            is_last = self.is_ending.wait(_SENDING_INTERVAL_S)
            try:
                if points := [self.waiting.popleft() for _ in range(len(self.waiting))]:
                    client.send(points)
            except Exception as error:
                self._note("failed, so it lacks some rows", error)
        try:
            client.finish(self.has_run_failed)
        except Exception as error:
            self._note("could not be told that the run has ended", error)

    def _connect(self) -> Client:
        file = Path(self._folder, f"{self.tracker}.json")
        run_id = self._given_id() or _stored_id(file)
        introduction = Introduction(folder=self._folder.path, settings=self._settings, run_id=run_id)
        client = TRACKERS[self.tracker].connect(introduction)
        if run_id not in (None, client.run_id):
            source = TRACKERS[self.tracker].run_variable if self._given_id() else file.name
            self.problems["does not know this run, so it has begun a new one"] = f"{source} named {run_id}."
        storage.write_record(file, {"run_id": client.run_id})
        return client

    def _given_id(self) -> str | None:
        """The run that the tracker's variable names. Of several that one program trains, it is for the first."""
        given = os.environ.get(TRACKERS[self.tracker].run_variable)
        if given and _TAKERS.setdefault((self.tracker, given), self._folder.path) == self._folder.path:
            return given
        return None

    def _note(self, problem: str, error: Exception) -> None:
        self.problems.setdefault(problem, f"{type(error).__name__}: {str(error)[:_MOST_CHARACTERS_SHOWN]}")


class Trackers:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._senders = [_Sender(name, folder, config) for name in dict.fromkeys(config.log_to)]
        self._warned: set[str] = set()

    def start(self) -> None:
        """One after the other, since a client may ask for a key on the terminal."""
        for sender in self._senders:
            sender.start()
            if not sender.has_connected.wait(_PATIENCE_S):
                sender.problems["is slow to start, so training begins without it"] = _silence()
        self._warn()

    def log(self, step: int, metrics: Metrics) -> None:
        senders = [sender for sender in self._senders if sender.is_alive()]
        point = Point(step, time.time(), _by_name(metrics) if senders else {})
        for sender in senders:
            if len(sender.waiting) == _MOST_WAITING:
                sender.problems.setdefault("is too slow, so it lacks some rows", "Raise log_steps.")
            sender.waiting.append(point)
        self._warn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        senders = [sender for sender in self._senders if sender.is_alive()]
        for sender in senders:
            sender.has_run_failed = kind is not None and not issubclass(kind, KeyboardInterrupt)
            sender.is_ending.set()
        for sender in senders:
            sender.join(_PATIENCE_S)
            if sender.is_alive():
                sender.problems["may lack the last rows"] = _silence()
        self._warn()

    def _warn(self) -> None:
        for sender in self._senders:
            for problem, cause in list(sender.problems.items()):
                topic = f"{sender.tracker} {problem}"
                warn(f"{topic}. The run folder has all metrics. {cause}", once=self._warned, topic=topic)


def _stored_id(file: Path) -> str | None:
    with contextlib.suppress(SnapshotError, KeyError):
        return str(storage.read_record(file)["run_id"])
    return None


def _silence() -> str:
    return f"It has not answered for {_PATIENCE_S:g} seconds."


def _by_name(metrics: Metrics) -> dict[str, float]:
    """Of several members, each metric as `NAME/member_0` and so on, and as `NAME/mean`."""
    values = {}
    for name, column in metrics.items():
        if len(column) == 1 or name in _OF_THE_RUN:
            values[name] = float(column[0])
        elif name != "time" and (is_known := np.isfinite(column)).any():
            values[f"{name}/mean"] = float(column[is_known].mean())
            values |= {f"{name}/member_{m}": float(one) for m, one in enumerate(column[:MOST_MEMBERS])}
    return {name: value for name, value in values.items() if math.isfinite(value) and name != "time"}
