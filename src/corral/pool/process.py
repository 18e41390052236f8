"""A worker that is a fresh interpreter on this machine, and the post-mortem when it fails."""

import contextlib
import dataclasses
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from corral.config.simulators import SimulatorConfig
from corral.errors import ConfigError
from corral.host import channel, progress
from corral.host.shared import anonymous_file
from corral.pool.incident import Incident
from corral.pool.lifetime import Warden
from corral.pool.worker import Request, WorkerFailed, whereabouts

_START_SCRIPT = Path(channel.__file__).with_name("start.py")
_OUTPUT_TAIL_BYTES = 4000
_STACK_BYTES = 16_000
_UNNAMED_LOG_LIMIT_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """All that is needed to start one worker, and later its replacements."""

    index: int
    first_env: int
    config: SimulatorConfig
    variables: Mapping[str, str]
    placement: Mapping[str, str]
    recipe_placement: Mapping[str, Any]
    """The part of the placement that goes to the worker in its recipes."""
    search_path: list[str]
    folder: Path
    log_file: Path | None
    warnings: tuple[str, ...]


class ProcessWorker:
    def __init__(self, launch: Launch, memory_descriptor: int, warden: Warden) -> None:
        self._launch, self._warden = launch, warden
        self._portable = launch.config.python is not None
        self._out_of_memory_kills = _out_of_memory_kills()
        self._files = contextlib.ExitStack()
        self._log: IO[bytes] = self._files.enter_context(
            launch.log_file.open("a+b", buffering=0) if launch.log_file else tempfile.TemporaryFile("a+b", 0)  # noqa: SIM115
        )
        self._log_start = self._log.seek(0, os.SEEK_END)
        self._stacks = self._files.enter_context(anonymous_file())
        self._socket, theirs = socket.socketpair()
        self._files.enter_context(self._socket)
        # Bounds a transfer that a stopped worker leaves half done, at no cost per message.
        patience = struct.pack("ll", min(int(launch.config.step_timeout_s) + 1, 1 << 30), 0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, patience)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)
        with theirs, anonymous_file() as page:
            page.truncate(progress.PROGRESS_BYTES)
            self._progress = progress.Progress(page.fileno())
            self._files.callback(self._progress.words.release)
            self._progress.enter(progress.IMPORT)
            self._process = self._spawn(
                [theirs.fileno(), page.fileno(), memory_descriptor, self._stacks.fileno()]
            )
        self.descriptor: int | None = self._socket.fileno()
        self.pid: int | None = self._process.pid
        self._seen: list[int] = []
        self._stalled_s, self._checked_at = 0.0, time.monotonic()

    def send(self, request: Request) -> None:
        if self._portable not in request.encoded:
            request.encoded[self._portable] = channel.encode(
                (request.method, request.arguments), self._portable
            )
        self._seen = []
        try:  # noqa: SIM105  (`suppress` costs a microsecond on every step)
            self._socket.sendall(request.encoded[self._portable])
        except OSError:
            pass  # The worker is dead or stuck, which `receive` or `check` goes on to report.

    def receive(self) -> Any:
        try:
            payload = channel.receive(self._socket)
        except (EOFError, OSError):
            raise self._death() from None
        succeeded, result = pickle.loads(payload)
        if succeeded:
            return result
        incident = self._incident(cause="exception", summary=result["summary"], stack=result["stack"])
        raise WorkerFailed(incident, result["refusal"])

    def check(self, timeout_s: float | None = None) -> None:
        if self._process.poll() is not None:  # A child of the worker may be keeping the socket open.
            raise self._death()
        now, words = time.monotonic(), self._progress.words.tolist()
        # A long gap between checks may be the whole machine suspended, so it counts as one second.
        self._stalled_s = self._stalled_s + min(now - self._checked_at, 1.0) if words == self._seen else 0.0
        self._seen, self._checked_at = words, now
        starting = words[progress.PHASE] in (progress.IMPORT, progress.CONSTRUCTION)
        name = "start_timeout_s" if starting else "step_timeout_s"
        limit_s = timeout_s or getattr(self._launch.config, name)
        if self._stalled_s >= limit_s:
            advice = "" if timeout_s else f". If it is only slow, raise {name}"
            raise self._hang(f"no progress for {limit_s:g} s{advice}")
        if self._launch.log_file is None and os.fstat(self._log.fileno()).st_size > _UNNAMED_LOG_LIMIT_BYTES:
            self._log.truncate(0)

    def kill(self) -> None:
        self._warden.kill(self._process)
        self._files.close()

    def let_exit(self, timeout_s: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)

    def _spawn(self, descriptors: list[int]) -> subprocess.Popen:
        launch = self._launch
        python = launch.config.python or sys.executable
        variables = {**launch.variables, "CORRAL_SEARCH_PATH": os.pathsep.join(launch.search_path)}
        command = [python, "-u", str(_START_SCRIPT), str(int(self._portable)), *map(str, descriptors)]
        try:
            return self._warden.start(
                command,
                variables,
                cwd=launch.folder,
                pass_fds=descriptors,
                stdout=self._log,
                stderr=self._log,
            )
        except OSError as error:
            self._files.close()
            raise ConfigError(
                f"Cannot start {python}: {error.strerror}. "
                + (
                    "Give python the path of an interpreter, such as env/bin/python."
                    if self._portable
                    else ""
                )
            ) from None

    def _death(self) -> WorkerFailed:
        self.let_exit(1.0)
        status = self._process.returncode
        if status is None:
            return self._hang("it stopped in the middle of a message, or closed its connection")
        stack = _tail(self._stacks, 0, _STACK_BYTES)
        if status >= 0:
            summary = f"the process exited with status {status}"
            return WorkerFailed(
                self._incident(cause="exit", summary=summary, exit_status=status, stack=stack)
            )
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        summary = f"killed by {name} ({signal.strsignal(-status)})"
        if name == "SIGKILL":
            summary += (
                ". The kernel's out-of-memory killer has struck since this worker started: use fewer envs"
                if _out_of_memory_kills() > self._out_of_memory_kills
                else ", which leaves no stack. A job scheduler or a memory limit is the usual sender"
            )
        return WorkerFailed(self._incident(cause="signal", summary=summary, signal=name, stack=stack))

    def _hang(self, summary: str) -> WorkerFailed:
        self._process.send_signal(signal.SIGURG)
        stack = ""
        for _ in range(50):  # Until the dump has stopped growing.
            time.sleep(0.02)
            stack, before = _tail(self._stacks, 0, _STACK_BYTES), stack
            if stack and stack == before:
                break
        incident = self._incident(cause="hang", summary=summary, stack=stack)
        return WorkerFailed(incident, stalled_s=self._stalled_s)

    def _incident(self, **details: Any) -> Incident:
        return Incident(
            **whereabouts(self._progress, self._launch.index, self._launch.first_env),
            **details,
            output=_tail(self._log, self._log_start, _OUTPUT_TAIL_BYTES),
            placement=self._launch.placement,
            pid=self._process.pid,
        )


def _tail(file: IO[bytes], start: int, limit_bytes: int) -> str:
    start = max(start, os.fstat(file.fileno()).st_size - limit_bytes)
    return os.pread(file.fileno(), limit_bytes, start).decode(errors="replace")


def _out_of_memory_kills() -> int:
    with contextlib.suppress(OSError, ValueError):
        words = Path("/proc/vmstat").read_text().split()
        return int(words[words.index("oom_kill") + 1])
    return 0
