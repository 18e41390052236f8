"""Serves consecutive rows of a batched host to other processes, from inside the simulator's own worker."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import select
import socket
import struct
import time
from pathlib import Path
from typing import Any, Sequence, Tuple

import numpy as np

from ..data import channel, steps
from . import progress
from .batched.host import BatchedHost
from .envs.call_effects import READ
from .single.operations import CALL

HOLDER = "holder"
"""A shared array. At a part's first row it has the ticket of the link that is attached, 0, or `LATE`."""
LATE = -1
STEP_REQUEST = channel.encode(("step", ()), portable=True)
NO_REPLY = channel.encode((True, None), portable=True)

SentCall = Tuple[str, bytes, str]
"""A method's name, the part's message, and the call's effect."""

_TICK_MS = 100


@dataclasses.dataclass
class _Client:
    connection: socket.socket
    rows: slice = dataclasses.field(default_factory=lambda: slice(0))
    ticket: int = 0
    same_step: bool = False
    info_format: str = ""
    unsent: bytes = b""


class Server:
    """Steps when every attached part has sent actions. A part attaches with its first reset."""

    def __init__(
        self,
        host: BatchedHost,
        memory: int,
        address: str,
        edges: Sequence[int],
        portable: bool,
        deadline_s: float,
    ) -> None:
        """`memory` is the descriptor of the step arrays, and `edges` are the rows at which parts begin and end."""
        self._host = host
        self._memory = memory
        self._portable = portable
        self._deadline_s = deadline_s
        self._address = Path(address)
        self._parts = [slice(start, stop) for start, stop in zip(edges, edges[1:])]
        self._holder = host.arrays[HOLDER]
        self._commands = host.arrays["command"]
        self._poller = select.poll()
        self._clients: dict[int, _Client] = {}
        self._attached: dict[int, _Client] = {}
        """By the part's first row."""
        self._sent: set[int] = set()
        """The first rows of the parts that have sent their actions for the next step."""
        self._first_sent_at = 0.0
        self._held: tuple[_Client, Any] | None = None
        """A client whose call is on its way into the owner's log, and the reply that it waits for."""
        self._holder[:] = 0
        self._host.reset(np.ones(len(self._holder), bool), {})
        self._listener = socket.socket(socket.AF_UNIX)
        self._address.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):  # The owner has closed already.
            self._listener.bind(str(self._address))
            self._listener.listen(len(self._parts) + 64)
            self._poller.register(self._listener, select.POLLIN)

    def run(self) -> SentCall | None:
        """Serve until the owner removes the socket, or has a call to keep. After that it runs this again."""
        if self._held:
            self._answer(*self._held, "call")
            self._held = None
        next_check = 0.0
        while True:
            now = time.monotonic()
            if now >= next_check:
                next_check = now + _TICK_MS / 1000
                if not self._address.exists():
                    break
                self._drop_late(now)
            if self._sent and len(self._sent) == len(self._attached):
                self._step()
            self._host.progress.enter(progress.IDLE)
            for descriptor, events in self._poller.poll(_TICK_MS):
                if descriptor == self._listener.fileno():
                    self._accept(self._listener)
                elif descriptor in self._clients and (call := self._serve(self._clients[descriptor], events)):
                    return call
        self._listener.close()
        for client in list(self._clients.values()):
            self._drop(client)
        return None

    def _accept(self, listener: socket.socket) -> None:
        client = _Client(listener.accept()[0])
        self._clients[client.connection.fileno()] = client
        self._poller.register(client.connection, select.POLLIN)
        with contextlib.suppress(OSError):  # The next poll finds that it has gone.
            # A client that stops in the middle of a message holds the others up for no longer than this.
            client.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 1, 0))
            channel.send_descriptor(client.connection, self._memory)

    def _serve(self, client: _Client, events: int) -> SentCall | None:
        if events == select.POLLOUT:
            self._poller.modify(client.connection, select.POLLIN)
            self._send(client, client.unsent)
            return None
        try:
            message = channel.receive(client.connection)
            method, arguments = pickle.loads(message)
        except Exception:  # It has gone, or sent what this process cannot read.
            self._drop(client)
            return None
        first = client.rows.start
        if method == "hello":
            start, stop, client.ticket, client.same_step, client.info_format = arguments
            client.rows = slice(start, stop)
            self._answer(client, None)
        elif method == "call":
            return self._call(client, bytes(message), *arguments)
        elif method == "reset":
            self._reset(client, *arguments)
        elif self._attached.get(first) is client:
            if not self._sent:
                self._first_sent_at = time.monotonic()
            self._sent.add(first)
        else:
            self._drop(client)
        return None

    def _call(
        self, client: _Client, message: bytes, operation: str, name: str, given: dict
    ) -> SentCall | None:
        """A call that may have changed the simulator is answered only once the owner has kept it."""
        first = client.rows.start
        results, problem = self._host.call(operation, name, {first + row: given[row] for row in given})
        reply = {row - first: results[row] for row in results}, problem and (problem[0] - first, *problem[1:])
        effect = next(iter(results.values()))[1] if operation == CALL and results else READ
        if effect == READ:
            self._answer(client, reply, "call")
            return None
        self._held = client, reply
        return name, message, effect

    def _reset(self, client: _Client, own: np.ndarray, arguments: dict[str, Any]) -> None:
        first = client.rows.start
        if self._attached.get(first, client) is not client:
            self._drop(self._attached[first], client.ticket)
        self._attached[first] = client
        self._holder[first] = client.ticket
        self._host.same_step[client.rows] = client.same_step
        resets_all = len(self._attached) == 1 and own.all()  # Alone, it can disturb nobody.
        mask = np.full(len(self._holder), resets_all)
        mask[client.rows] = own
        self._host.reset(mask, arguments)
        self._answer(client, self._host.reply(client.rows, client.info_format))

    def _step(self) -> None:
        for rows in self._parts:
            if rows.start not in self._attached:
                self._commands[rows] = steps.SKIP
        self._host.advance()
        self._sent.clear()
        for client in list(self._attached.values()):
            self._answer(client, self._host.reply(client.rows, client.info_format))

    def _drop_late(self, now: float) -> None:
        if self._sent and now - self._first_sent_at > self._deadline_s:
            for first in self._attached.keys() - self._sent:
                self._drop(self._attached[first], LATE)

    def _answer(self, client: _Client, reply: Any, method: str = "step") -> None:
        self._send(
            client, NO_REPLY if reply is None else channel.encode_result(method, reply, self._portable)
        )

    def _send(self, client: _Client, data: bytes) -> None:
        """Never waits: the client may be reading another part's reply first."""
        try:
            client.unsent = data[client.connection.send(data, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            client.unsent = data
        except OSError:
            return self._drop(client)
        if client.unsent:
            self._poller.modify(client.connection, select.POLLOUT)

    def _drop(self, client: _Client, successor: int = 0) -> None:
        first = client.rows.start
        if self._attached.get(first) is client:
            self._holder[first] = successor
            self._sent.discard(first)
            del self._attached[first]
        self._poller.unregister(client.connection)
        del self._clients[client.connection.fileno()]
        client.connection.close()
