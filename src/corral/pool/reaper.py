"""Ends workers and everything that they started, even when their parent was killed without warning.

Run as a script, this is the reaper: a tiny process that reads "+TOKEN PID" and "-TOKEN" lines from a socket,
keeps the listed workers' logs short, and kills those still listed once its parent is gone.
It must be a process: `PDEATHSIG` follows the spawning thread and misses
grandchildren, and a thread in the worker never runs while native code holds the GIL.
"""

import contextlib
import os
import resource
import select
import signal
import socket
import sys

MARKER = "CORRAL_WORKER"
"""A variable with a number unique to each worker. It finds descendants that left the worker's process group."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""What a scheduler sends to every process of a job. The reaper survives them, and tells its parent."""
LOG_LIMIT_BYTES = 16 << 20
LOG_KEPT_BYTES = 1 << 20

_RLIMIT_LOCKS = 10
_TICK_S = 0.1
_MOST_SWEEPS = 10


def kill_trees(tokens: dict[int, str]) -> None:
    """Kill the process group of each worker (by process id), and every process that inherited its token."""
    for group in tokens:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    if not tokens or sys.platform != "linux":
        return
    wanted, killed = set(tokens.values()), set(tokens)
    for _ in range(_MOST_SWEEPS):  # A descendant may start another one during a sweep.
        pids = {int(name) for name in os.listdir("/proc") if name.isdecimal()}  # noqa: PTH208
        found = {pid for pid in pids - killed if _has_token(pid, wanted)}
        if not found:
            return
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= found


def _has_token(pid: int, tokens: set[str]) -> bool:
    """A worker passes its token on in its environment, and in a resource limit that has no effect."""
    with contextlib.suppress(OSError):
        if str(resource.prlimit(pid, _RLIMIT_LOCKS)[0]) in tokens:
            return True
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:  # noqa: PTH123
        entries = {f"{MARKER}={token}".encode() for token in tokens}
        return not entries.isdisjoint(file.read().split(b"\0"))
    return False


def trim_log(descriptor: int) -> None:
    """Cut the middle out of a log that has passed its limit. It must be open for reading and appending."""
    with contextlib.suppress(OSError):
        if os.fstat(descriptor).st_size > LOG_LIMIT_BYTES:
            os.utime(descriptor)  # This waits for a write that is under way, whose end the cut would lose.
            size = os.fstat(descriptor).st_size
            end = os.pread(descriptor, LOG_KEPT_BYTES, size - LOG_KEPT_BYTES)
            os.ftruncate(descriptor, LOG_KEPT_BYTES)
            os.write(descriptor, b"\n[Corral removed output here, to keep this log short.]\n" + end)


def watch(parent: int | None) -> None:
    connection = socket.socket(fileno=0)

    def tell_parent(*_: object) -> None:
        with contextlib.suppress(OSError):
            connection.send(b"!", socket.MSG_DONTWAIT)

    for number in STOP_SIGNALS:
        signal.signal(number, tell_parent)
    pids: dict[str, int] = {}
    logs: dict[str, list[int]] = {}
    while True:
        if select.select([connection], [], [], _TICK_S)[0]:
            line, descriptors = _read_line(connection)
            if not line:
                break
            token, _, pid = line[1:].partition(" ")
            if line.startswith("+"):
                pids[token] = int(pid)
                logs[token] = descriptors
            else:
                pids.pop(token, None)
                for log in logs.pop(token, ()):
                    os.close(log)
        elif parent and os.getppid() != parent:  # A fork of the dead parent may be holding the socket open.
            break
        else:
            for own in logs.values():
                for log in own:
                    trim_log(log)
    kill_trees({pid: token for token, pid in pids.items()})


def _read_line(connection: socket.socket) -> tuple[str, list[int]]:
    """A line, which is empty at the end, and the descriptors that came with it."""
    try:
        first, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        line = first
        while first and not line.endswith(b"\n"):
            first = connection.recv(1)
            line += first
    except ConnectionError:
        return "", []
    return line.decode().strip(), descriptors


if __name__ == "__main__":
    if sys.argv[1:]:
        watch(int(sys.argv[1]))
    elif os.fork() == 0:
        watch(None)
