"""Starts processes that cannot outlive this one."""

import contextlib
import os
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from corral.pool import reaper


class Warden:
    """Starts each process in a session of its own, away from the terminal's Ctrl-C, and tells the reaper."""

    def __init__(self, disowns_reaper: bool = False) -> None:
        """Ray kills the children of an actor that exits, so there the reaper must not be one."""
        self._tokens: dict[int, str] = {}
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, *[str(os.getpid())] * (not disowns_reaper)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def start(self, command: Sequence[str], variables: Mapping[str, str], **options: Any) -> subprocess.Popen:
        token = uuid.uuid4().hex
        process = subprocess.Popen(
            command,
            env={**variables, reaper.MARKER: token},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )
        self._tokens[process.pid] = token
        self._tell(f"+{process.pid} {token}")
        return process

    def kill(self, process: subprocess.Popen) -> None:
        """End the process and all its descendants. Returns even if a driver holds it in the kernel."""
        if process.pid in self._tokens:
            reaper.kill_trees({process.pid: self._tokens.pop(process.pid)})
            self._tell(f"-{process.pid}")
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=2)

    def close(self) -> None:
        reaper.kill_trees(self._tokens)
        while self._tokens:
            self._tell(f"-{self._tokens.popitem()[0]}")
        self._reaper.kill()
        self._reaper.communicate()

    def _tell(self, line: str) -> None:
        assert self._reaper.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())
