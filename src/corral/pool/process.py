"""A worker that is a fresh interpreter on this machine, and the post-mortem when it fails."""

import contextlib
import dataclasses
import fcntl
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
from corral.data import channel
from corral.data.shared import anonymous_file
from corral.devices.probes import signal_name
from corral.errors import ConfigError
from corral.host import progress
from corral.pool import logs
from corral.pool.incident import Incident
from corral.pool.lifetime import Warden
from corral.pool.reaper import STOP_SIGNALS
from corral.pool.worker import REPEAT_REPLY, Request, WorkerFailed, whereabouts
from corral.terminal import redacted_bytes

_START_SCRIPT = Path(progress.__file__).with_name("start.py")
_OUTPUT_TAIL_BYTES = 4000
_STACK_BYTES = 16_000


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
    def __init__(
        self, launch: Launch, memory_descriptor: int, warden: Warden, inherits_log: bool = False
    ) -> None:
        """With `inherits_log`, this process is itself a worker, and the new one writes to the same log."""
        self._launch, self._warden = launch, warden
        self._portable = launch.config.python is not None
        self._out_of_memory_kills = _out_of_memory_kills()
        self._seen: list[int] = []
        self._plain_reply: tuple[bytes | bytearray, bytes | None] = (b"", None)
        """A payload and its result, in one attribute so that no interrupt can part them."""
        self._stalled_s = 0.0
        self._started_at = self._checked_at = time.monotonic()
        with contextlib.ExitStack() as files:
            self._log = files.enter_context(_open_log(launch.log_file, inherits_log))
            self._log_start = self._log.seek(0, os.SEEK_END)
            self._stacks = files.enter_context(anonymous_file())
            self._control, theirs = socket.socketpair()
            files.enter_context(self._control)
            self._bound_transfers(self._control)
            with theirs, anonymous_file() as page:
                page.truncate(progress.PROGRESS_BYTES)
                self._progress = progress.Progress(page.fileno())
                files.callback(self._progress.words.release)
                self._progress.enter(progress.IMPORT)
                self._connect()
                files.callback(lambda: self._socket.close())
                self._process = self._spawn(
                    [theirs.fileno(), page.fileno(), memory_descriptor, self._stacks.fileno()]
                )
            self._files = files.pop_all()
        self.pid: int | None = self._process.pid

    def send(self, request: Request) -> None:
        self._seen = []
        try:  # noqa: SIM105  (`suppress` costs a microsecond on every step)
            self._socket.sendall(request.encoded.get(self._portable) or request.encode(self._portable))
        except (ConnectionError, BlockingIOError):
            pass  # The worker is dead or stuck, which `receive` or `check` goes on to report.

    def rejoin(self) -> None:
        # A fork of this process may hold a copy, so closing is not enough.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._connect()
        self.send(REPEAT_REPLY)

    def receive(self, is_sealed: bool = False) -> Any:
        try:
            payload = channel.receive(self._socket)
        except (EOFError, ConnectionError, BlockingIOError):
            raise self._death() from None
        if payload == self._plain_reply[0]:
            return self._plain_reply[1]
        try:
            succeeded, result = pickle.loads(payload)
        except Exception as error:  # An object's own code may raise anything.
            if not is_sealed:
                self.send(Request("repeat_sealed"))
                return self.receive(is_sealed=True)
            summary = f"An env's result cannot be rebuilt outside its worker: {error}. Use plain data."
            raise WorkerFailed(self._incident(cause="exception", summary=summary), refusal=True) from None
        if succeeded:
            if type(result) in channel.PLAIN_RESULTS:
                self._plain_reply = (payload, result)
            return result
        incident = self._incident(cause="exception", summary=result["summary"], stack=result["stack"])
        raise WorkerFailed.described(incident, result)

    def check(self) -> None:
        if self.has_ended():  # A child of the worker may be keeping the socket open.
            raise self._death()
        now, words = time.monotonic(), self._progress.words.tolist()
        # A long gap between checks may be the whole machine suspended, so it counts as one second.
        self._stalled_s = self._stalled_s + min(now - self._checked_at, 1.0) if words == self._seen else 0.0
        self._seen, self._checked_at = words, now
        name = "start_timeout_s" if words[progress.PHASE] in progress.LONG_PHASES else "step_timeout_s"
        limit_s = getattr(self._launch.config, name)
        if self._stalled_s >= limit_s:
            raise self._hang(f"no progress for {limit_s:g} s. If it is only slow, raise {name}")

    def has_ended(self) -> bool:
        return self._exit_status() is not None

    def kill(self) -> None:
        self._warden.kill(self._process)
        self._files.close()
        if self._launch.log_file:
            logs.redact(self._launch.log_file)

    def let_exit(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self.has_ended() and time.monotonic() < deadline:
            time.sleep(0.005)

    def _connect(self) -> None:
        """Pass the worker a new connection. It is kept first, so that `rejoin` can always end it."""
        self._socket, theirs = socket.socketpair()
        self.descriptor: int | None = self._socket.fileno()
        self._bound_transfers(self._socket)
        with theirs, contextlib.suppress(ConnectionError, BlockingIOError):
            channel.send_descriptor(self._control, theirs.fileno())

    def _bound_transfers(self, connection: socket.socket) -> None:
        """Ends a transfer that a stopped worker leaves half done, at no cost per message."""
        patience = struct.pack("ll", min(int(self._launch.config.step_timeout_s) + 1, 1 << 30), 0)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, patience)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)

    def _exit_status(self) -> int | None:
        """As `Popen.poll`, which loses the status for good if an interrupt comes just after it was read."""
        if sys.platform == "linux":
            with contextlib.suppress(ChildProcessError):
                ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended is None:
                    return None
                return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        return self._process.poll()

    def _spawn(self, descriptors: list[int]) -> subprocess.Popen:
        launch = self._launch
        python = launch.config.python or sys.executable
        variables = {**launch.variables, "CORRAL_SEARCH_PATH": os.pathsep.join(launch.search_path)}
        command = [python, "-u", str(_START_SCRIPT), str(int(self._portable)), *map(str, descriptors)]
        try:
            return self._warden.start(command, variables, self._log, cwd=launch.folder, pass_fds=descriptors)
        except OSError as error:
            message = f"Cannot start {python}: {error.strerror}."
            if not launch.folder.is_dir():
                message = f"Cannot start a worker in {launch.folder}, because that folder is gone."
            elif self._portable and error.filename:
                message += " Give python the path of an interpreter, such as env/bin/python."
            raise ConfigError(message) from None

    def _death(self) -> WorkerFailed:
        self.let_exit(1.0)
        status = self._exit_status()
        if status is None:
            return self._hang("it stopped in the middle of a message, or closed its connection")
        stack = _tail(self._stacks, 0, _STACK_BYTES)
        if status >= 0:
            summary = f"the process exited with status {status}"
            return WorkerFailed(
                self._incident(cause="exit", summary=summary, exit_status=status, stack=stack)
            )
        name = signal_name(-status)
        summary = f"killed by {name} ({signal.strsignal(-status)})"
        if name == "SIGKILL":
            summary += (
                ". The kernel's out-of-memory killer has struck since this worker started: use fewer envs"
                if _out_of_memory_kills() > self._out_of_memory_kills
                else ", which leaves no stack. A job scheduler or a memory limit is the usual sender"
            )
        incident = self._incident(cause="signal", summary=summary, signal=name, stack=stack)
        is_stop = -status in STOP_SIGNALS and self._warden.saw_stop(self._started_at)
        return WorkerFailed(incident, is_stop=is_stop)

    def _hang(self, summary: str) -> WorkerFailed:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGURG)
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


def _open_log(file: Path | None, inherited: bool) -> IO[bytes]:
    if inherited:
        return os.fdopen(os.dup(1), "a+b", buffering=0)
    if file:
        stream = file.open("a+b", buffering=0)
        logs.make_private(file)
        return stream
    log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
    # `TemporaryFile` leaves this flag out. Without it, writes would go on beyond the end of a trimmed log.
    fcntl.fcntl(log, fcntl.F_SETFL, fcntl.fcntl(log, fcntl.F_GETFL) | os.O_APPEND)
    return log


def _tail(file: IO[bytes], start: int, limit_bytes: int) -> str:
    size = os.fstat(file.fileno()).st_size
    was_trimmed = size < start
    start = max(0 if was_trimmed else start, size - 2 * limit_bytes)  # The cut could fall inside a secret.
    data = redacted_bytes(os.pread(file.fileno(), 2 * limit_bytes, start))
    return data[-limit_bytes:].decode(errors="replace")


def _out_of_memory_kills() -> int:
    with contextlib.suppress(OSError, ValueError):
        words = Path("/proc/vmstat").read_text().split()
        return int(words[words.index("oom_kill") + 1])
    return 0
