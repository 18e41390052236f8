"""One process's connection to its part of a shared simulator.

To `Hosts` it is a pool of one worker. So a part that is cut off goes through the same steps as a crashed worker.
"""

import contextlib
import dataclasses
import os
import pickle
import secrets
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import psutil

from corral.data import channel, steps
from corral.data.shared import Arrays, Layout, map_arrays
from corral.errors import ConfigError, SimulatorError, warn
from corral.host.sharing import HOLDER, LATE, STEP_REQUEST
from corral.pool.hosts import WouldDeadlock
from corral.pool.incident import Incident
from corral.pool.worker import Request, WorkerFailed, sendable

SOCKET, FAILURE = "socket", "failure.txt"
_RETRY_S = 0.02
_GRACE_MS = 500
"""Only a wait this long is checked for a deadlock. That costs steps nothing, and lets parts change threads."""

_links: "weakref.WeakSet[Link]" = weakref.WeakSet()
_links_lock = threading.RLock()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Address:
    """All that another process needs to reach a part."""

    folder: Path
    owner: int
    number: int
    rows: slice
    all_rows: int
    layout: Layout
    description: dict[str, Any]
    portable: bool
    placement: Mapping[str, str]


class Link:
    """Offers what `Hosts` needs of a `Pool`, over a socket to the simulator's worker.

    Each connection has a random ticket. The simulator keeps the ticket of a part's current holder in the shared
    `HOLDER` array, so a link sees there whether it has been dropped, or replaced by another copy of the part.
    """

    def __init__(self, address: Address, lease: object) -> None:
        """In the owner's process, `lease` keeps the simulator running."""
        self._address = address
        self._lease = lease
        self.description = address.description
        self.size = address.rows.stop - address.rows.start
        self.rows = [slice(0, self.size)]
        self.worker_of = [0] * self.size
        self.placements = [address.placement]
        self.incidents: list[Incident] = []
        self.changes = None
        """The simulator's owner keeps the log of all parts' calls."""
        self.busy: set[int] = set()
        self.closed = False
        self._socket: socket.socket | None = None
        self._ticket, self._attached = 0, False
        self._pid, self._thread = os.getpid(), threading.get_ident()
        with _links_lock:
            _links.add(self)

    def attach(self, layout: Layout, arguments: Callable[[slice], tuple]) -> Arrays:
        """The arrays are this process's own, because the simulator writes over a part that it has dropped."""
        self._arrays, self._format = map_arrays(-1, layout, self.size), arguments(self.rows[0])
        return self._arrays

    def prepare(self, request: Request, subject: str) -> Request:
        if request.method == "call" and request.arguments[0] in ("set", "update"):
            raise ConfigError("A part cannot change the simulator that it shares. Do that in the factory.")
        return sendable(request, self._address.portable, subject)

    def keep_awake(self) -> None:
        """The simulator waits for several parts, so it sleeps."""

    def settle(self) -> None:
        """After an interrupt, the connection may hold half a message. The next request makes a new one."""
        self._disconnect()

    def submit(self, _: int, request: Request) -> None:
        self._thread, self._method = threading.get_ident(), request.method
        if request.arguments:
            message = self._message(request)
        else:
            message = STEP_REQUEST
            for own, shared in self._inputs if self._holds() else ():
                shared[:] = own
        self.busy.add(0)
        try:
            assert self._socket is not None
            self._socket.sendall(message)
        except ConnectionError:
            pass  # `wait` finds the connection closed.

    def wait(self) -> dict[int, Any]:
        assert self._socket is not None
        if self._method == "step":
            self._refuse_deadlock()
        try:
            _, outcome = pickle.loads(channel.receive(self._socket))
            if self._method != "call":
                self._read(outcome)
        except (EOFError, ConnectionError):
            late = self._holder[0] == LATE
            summary = "it missed its deadline (deadline_s)" if late else "the simulator's process ended"
            cause = "hang" if late else "exit"
            outcome = WorkerFailed(Incident(worker=0, env=None, phase="step", cause=cause, summary=summary))
        self.busy.clear()
        return {0: outcome}

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        for request in requests.values():
            self.submit(0, request)
        return self.wait() if requests else {}

    def require(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        outcomes = self.ask(requests)
        if isinstance(outcomes[0], WorkerFailed):
            raise outcomes[0]
        return outcomes

    def replace(self, _: int, failure: WorkerFailed) -> None:
        name = f"Part {self._address.number} of the shared simulator"
        if self._holder[0] not in (0, LATE, self._ticket):
            raise ConfigError(f"{name} was attached by another copy of it. Call reset() to take it back.")
        self._connect()
        self.incidents = [*self.incidents[-99:], failure.incident]
        message = f"{name} was detached, because {failure.incident.summary}. It starts new episodes."
        warn(message)

    def close(self) -> None:
        self._disconnect()
        self.closed = True

    def _message(self, request: Request) -> bytes:
        """The message for a reset or a call."""
        mask = self._arrays["command"] == steps.RESET
        is_dropped = self._attached and not self._holds()
        # Only a whole reset makes up for having been dropped. After any other request, episodes must be cut.
        starts_anew = request.method == "step" and mask.all()
        if self._socket is None or self._pid != os.getpid() or (is_dropped and starts_anew):
            self._connect()
        if request.method == "call":
            return request.encode(self._address.portable)
        self._method, self._attached = "reset", True
        return channel.encode(("reset", (mask, request.arguments[1][mask.argmax()])), self._address.portable)

    def _holds(self) -> bool:
        return self._holder[0] == self._ticket

    def _read(self, reply: Any) -> None:
        """Copy the results out of the shared arrays. Raises `EOFError` if this link has been dropped."""
        if self._holds():
            is_plain_step = not reply and self._method != "reset"
            for own, shared in self._outputs if is_plain_step else self._outputs + self._episode_outputs:
                own[:] = shared
        if not self._holds():  # Then the simulator may have stepped again during the copy.
            raise EOFError

    def _connect(self) -> None:
        """Waits while the simulator is being built again."""
        self._disconnect()
        address, self._ticket = self._address, 1 + secrets.randbits(62)
        hello = ("hello", (address.rows.start, address.rows.stop, self._ticket, *self._format))
        while self._socket is None:
            self._require_served()
            connection = socket.socket(socket.AF_UNIX)
            try:
                connection.connect(str(address.folder / SOCKET))
                (memory,) = socket.recv_fds(connection, 1, 1)[1]
                with os.fdopen(memory, "rb"):
                    shared = map_arrays(memory, address.layout, address.all_rows)
                connection.sendall(channel.encode(hello, address.portable))
                channel.receive(connection)
                self._socket, self._pid = connection, os.getpid()
            except (ConnectionError, FileNotFoundError, EOFError, ValueError):
                connection.close()
                time.sleep(_RETRY_S)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._holder = shared[HOLDER][address.rows].data

        def pairs(*prefixes: str) -> list[tuple[np.ndarray, np.ndarray]]:
            """This process's arrays whose names begin so, each with this part's rows of the shared one."""
            names = [name for name in self._arrays if name.startswith(prefixes)]
            return [(self._arrays[name], shared[name][address.rows]) for name in names]

        self._inputs = pairs("command", "action.")
        self._outputs = pairs("obs.", "reward", "terminated", "truncated", "valid")
        self._episode_outputs = pairs("final_obs.", "episode")

    def _disconnect(self) -> None:
        if self._socket is not None:
            if self._pid == os.getpid():  # A forked child may have a copy, which would keep it open.
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
        self._socket, self._attached = None, False
        self.busy.clear()

    def _require_served(self) -> None:
        folder = self._address.folder
        try:
            if folder.stat().st_uid != os.geteuid():
                raise ConfigError("This simulator is shared by another user, and only they can attach to it.")
            if (folder / FAILURE).exists():
                raise SimulatorError((folder / FAILURE).read_text())
            if psutil.Process(self._address.owner).status() == psutil.STATUS_ZOMBIE:
                _gone()
        except (FileNotFoundError, psutil.NoSuchProcess):
            _gone()

    def _refuse_deadlock(self) -> None:
        """The simulator waits for every attached part, so this thread must not hold one that has not sent."""
        if not self._poller.poll(_GRACE_MS) and (unsent := self._unsent()):
            raise WouldDeadlock(
                f"Waiting for part {self._address.number} would never end: the simulator steps when every "
                f"attached part has sent actions, and this thread holds parts {unsent}, which have not. "
                "Call send() on each of them and then recv() on each, or close() those that are not in use."
            )

    def _unsent(self) -> list[int]:
        with _links_lock:
            idle = [link for link in _links if link._attached and not link.busy]
        own = (self._address.folder, self._pid, self._thread)
        return sorted(
            link._address.number
            for link in idle
            if (link._address.folder, link._pid, link._thread) == own and link._holds()
        )


def _gone() -> NoReturn:
    raise SimulatorError(
        "The shared simulator is closed, or its owner has exited. Keep the `with corral.share(...)` block "
        "open for as long as its parts are used."
    ) from None
