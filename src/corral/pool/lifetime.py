"""Starts processes that cannot outlive this one."""

import contextlib
import math
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import IO, Any

from corral.data import channel
from corral.pool import reaper

_STOP_GRACE_S = 1.0


class Warden:
    """Starts each process in a session of its own, away from the terminal's Ctrl-C, and tells the reaper."""

    def __init__(self, disowns_reaper: bool = False) -> None:
        """Ray kills the children of an actor that exits, so there the reaper must not be one."""
        self._tokens: dict[int, str] = {}
        self._stopped_at = self._waited_until = -math.inf
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", reaper.__file__, *[str(os.getpid())] * (not disowns_reaper)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def start(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        log: IO[bytes] | None = None,
        **options: Any,
    ) -> subprocess.Popen:
        """With `log`, a file open for reading and appending, the output goes there and is kept short."""
        token = str(1 << 60 | secrets.randbits(60))
        if log:
            options.update(stdout=log, stderr=log)
        process = subprocess.Popen(
            command,
            env={**variables, reaper.MARKER: token},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )
        self._tokens[process.pid] = token
        self._tell(f"+{token} {process.pid}", log)
        return process

    def kill(self, process: subprocess.Popen) -> None:
        """End the process and all its descendants. Returns even if a driver holds it in the kernel."""
        if process.pid in self._tokens:
            reaper.kill_trees({process.pid: self._tokens[process.pid]})
            self._tell(f"-{self._tokens.pop(process.pid)}")
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=2)

    def saw_stop(self, since: float) -> bool:
        """Whether the reaper too was sent a signal to stop after that time, as the whole job then was.

        A job's processes get theirs one by one, so this waits a moment. That also gives this process the
        time to get its own, and to be interrupted here. Workers that die together share one wait.
        """
        if time.monotonic() > self._waited_until + _STOP_GRACE_S:
            time.sleep(_STOP_GRACE_S)
            self._waited_until = time.monotonic()
        with contextlib.suppress(BlockingIOError, ConnectionError):
            if self._socket.recv(1 << 16, socket.MSG_DONTWAIT):
                self._stopped_at = time.monotonic()
        return self._stopped_at > since

    def close(self) -> None:
        reaper.kill_trees(self._tokens)
        while self._tokens:
            self._tell(f"-{self._tokens.popitem()[1]}")
        self._socket.close()
        self._reaper.kill()
        self._reaper.wait()

    def _tell(self, line: str, log: IO[bytes] | None = None) -> None:
        with contextlib.suppress(OSError):
            if log:
                channel.send_descriptor(self._socket, log.fileno(), f"{line}\n".encode())
            else:
                self._socket.sendall(f"{line}\n".encode())
