"""Ends workers and everything that they started, even when their parent was killed without warning.

Run as a script, this is the reaper: a tiny process that reads "+PID" and "-PID" lines, and kills the workers
still listed once its parent is gone. It must be a process: `PDEATHSIG` follows the spawning thread and misses
grandchildren, and a thread in the worker never runs while native code holds the GIL.
"""

import contextlib
import os
import select
import signal
import sys

MARKER = "CORRAL_WORKER"
"""A variable with a value unique to each worker. It finds descendants that left the worker's process group."""


def kill_trees(tokens: dict[int, str]) -> None:
    """Kill the process group of each worker (by process id), and every process that inherited its token."""
    for group in tokens:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    entries = {f"{MARKER}={token}".encode() for token in tokens.values()}
    for name in os.listdir("/proc") if tokens and sys.platform == "linux" else []:  # noqa: PTH208
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{int(name)}/environ", "rb") as file:  # noqa: PTH123
            if not entries.isdisjoint(file.read().split(b"\0")):
                os.kill(int(name), signal.SIGKILL)


def watch(parent: int | None) -> None:
    tokens: dict[int, str] = {}
    pending = b""
    while True:
        if select.select([0], [], [], 0.5)[0]:
            data = os.read(0, 1 << 16)
            if not data:
                break
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                pid, _, token = line[1:].decode().partition(" ")
                if line.startswith(b"+"):
                    tokens[int(pid)] = token
                else:
                    tokens.pop(int(pid), None)
        elif parent and os.getppid() != parent:  # A fork of the dead parent may be holding the pipe open.
            break
    kill_trees(tokens)


if __name__ == "__main__":
    if sys.argv[1:]:
        watch(int(sys.argv[1]))
    elif os.fork() == 0:
        watch(None)
