"""One group of a spread population: its command on a Ray node, which is started again if it is lost."""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from corral import storage
from corral.algorithms.config import Config
from corral.config.run import LENGTHS
from corral.errors import ConfigError, CorralError, PlacementError, warn
from corral.pool import logs
from corral.pool.budget import RestartBudget
from corral.pool.cluster import connection
from corral.pool.cluster.command_actor import CommandActor
from corral.pool.cluster.silence import Place, Silences
from corral.runs.folder import RunFolder
from corral.runs.starting import set_aside

_CPU_PATIENCE_S = 10.0
_VERDICT_PATIENCE_S = 60.0

_DONE = 0
_FAILED = 1
_BAD_USAGE = 2
"""The exit statuses of the `corral` command. After any other, a group is restarted."""


class Rights(NamedTuple):
    """What a group's command gets from the user's, since its node may have another home."""

    keyring: Mapping[str, str]
    is_trusted: bool


@dataclasses.dataclass
class Group:
    """One group's `corral` command on the cluster, which is restarted if it is lost."""

    folder: RunFolder
    index: int
    name: str
    config: Config
    gpu_share: float
    modules: Any
    rights: Rights
    silences: Silences
    actor: Any = None
    is_running: bool = False
    status: int | None = None
    _place: Place | None = None
    _answer: Any = None
    _asked_at: float = 0.0

    def __post_init__(self) -> None:
        self._ray = connection.connect()
        self._budget = RestartBudget(self.config.max_restarts)

    @property
    def log(self) -> Path:
        return self.folder.path / "logs" / f"{self.name}.log"

    @property
    def news(self) -> str:
        """Its command's latest line, or what it waits for."""
        if self.is_running or self.status is not None:
            return self.last_words(1)
        return "waiting for its earlier command to end" if self._place else "waiting for Ray to place it"

    def tend(self) -> None:
        """Take one step on the way from no actor, to an actor, to a running command, to its exit status."""
        self._advance()
        # Only now, since an answer may have lain unread while another group waited for Ray's verdict on its node.
        if self._place and self.is_running:
            self.silences.check(self._place, self._asked_at)

    def _advance(self) -> None:
        ray = self._ray
        if self.actor is None:
            has_cpu = self.index < connection.total("CPU") and connection.free_cpus() >= 1
            self._ask_for_actor(reserves_cpu=has_cpu or not connection.nodes())
        if not ray.wait([self._answer], timeout=0)[0]:
            if not self._place:
                self._share_cpu_if_overdue()
            return
        try:
            answer = ray.get(self._answer)
            self._place = place = self._place or answer
            self.silences.note_answer(place)
            if not self.is_running:
                self._start()
            elif answer is None:
                self._ask_for_status()
            elif answer == _BAD_USAGE:
                raise ConfigError(self.last_words(1).removeprefix("error: "))
            elif answer in (_DONE, _FAILED):
                self.status = answer
                self.dismiss()
            else:
                self._restart(f"ended with status {answer}")
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            # A partition may break the connection and then heal. The command trains on through that.
            if self.is_running and isinstance(error, ray.exceptions.ActorUnavailableError):
                self._answer = self.actor.status.remote()
            elif self._place and connection.is_gone(self._place["node"], _VERDICT_PATIENCE_S):
                self._restart(f"was lost with the node {self._place['host']}")
            elif not self._place and self._nodes - connection.node_ids():
                self.dismiss()  # Ray chose a lost node that it had not given up on yet.
            else:
                self._restart("lost its Ray actor")

    def dismiss(self) -> None:
        if self.actor:
            self._ray.wait([self.actor.leave.remote()], timeout=3 if self.is_running else 0)
            self._ray.kill(self.actor)
        self.actor = self._place = None
        self.is_running = False

    def last_words(self, lines: int) -> str:
        return "\n".join(storage.tail(self.log, 4000).splitlines()[-lines:])

    def _ask_for_status(self) -> None:
        self._answer, self._asked_at = self.actor.status.remote(), time.monotonic()

    def _ask_for_actor(self, reserves_cpu: bool) -> None:
        """A reserved CPU tells an autoscaler that a node is wanted, or is in use."""
        self._reserves_cpu = reserves_cpu
        self._nodes = connection.node_ids()
        self._waiting_since = time.monotonic()
        self.actor, self._answer = CommandActor.place(
            self.index, int(reserves_cpu), self.gpu_share, self.modules
        )

    def _share_cpu_if_overdue(self) -> None:
        """Stop waiting for a CPU of the group's own, if the cluster has nodes and they are full."""
        if not self._reserves_cpu:
            return
        if not connection.nodes():
            self._waiting_since = time.monotonic()
        elif time.monotonic() > self._waiting_since + _CPU_PATIENCE_S:
            self.dismiss()
            self._ask_for_actor(reserves_cpu=False)

    def _start(self) -> None:
        if self.folder.is_deleted:
            raise CorralError(f"{self.folder.path} was deleted while its population trained.")
        run = RunFolder(self.folder.path / self.name)
        if run.is_locked():  # On a node that is cut off, the lost command trains on for about a minute.
            return
        workspace = self.folder.path / "workspace"
        lengths = {name: getattr(self.config, name) for name in LENGTHS}
        words = ["resume", str(run.path), *(f"--{name}={one}" for name, one in lengths.items() if one)]
        if not (run.snapshots.listed() or run.has_started):
            # A shared file system can seem empty for a moment, so even now nothing is deleted.
            for path in filter(Path.exists, (run.path, workspace / self.name)):
                set_aside([path], path.parent)
            words = ["train", "--config", f"{run.path}.toml", "--out", str(run.path)]
        storage.append(self.log, b"")
        logs.make_private(self.log)
        words += ["--workspace", str(workspace), *(["--trust"] if self.rights.is_trusted else [])]
        if problem := self._ray.get(self.actor.start.remote(words, self.log, self.rights.keyring)):
            raise PlacementError(f"{problem} Set out to a folder that all nodes share.")
        self._ask_for_status()
        self.is_running = True

    def _restart(self, what: str) -> None:
        self.dismiss()
        if self._budget.spend(time.monotonic()):
            warn(f"{self.name} {what}. It goes on from its snapshot.")
        else:
            self.status = _FAILED
            storage.append(self.log, f"It {what}, and its restarts are used up (max_restarts).\n".encode())
