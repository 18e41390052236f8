"""Runs a command and notes the library in which any of its processes dies: `python tracer.py FD COMMAND...`.

Python's own crash dump stops at the last Python frame, and a debugger is rarely installed where simulators run.
So this is the least of a debugger: it follows every thread and child with ptrace, and passes each signal on.
Where ptrace is forbidden, the command runs all the same. The findings go to descriptor FD as JSON lines.
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import struct
import sys
from pathlib import Path

_CONTINUE, _SEIZE = 7, 0x4206
_FOLLOW_CHILDREN = 0x2 | 0x4 | 0x8  # fork, vfork and clone
_ALL_THREADS = 0x40000000
_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_MESSENGERS = ("libc.so", "libc-", "libpthread", "libstdc++", "libgcc_s", "ld-linux")
"""Libraries that abort or fault on behalf of their caller."""
_STACK_BYTES = 4096


def faulting_library(thread: int) -> str | None:
    """The file of the stopped thread's instruction, or of the nearest return address outside `_MESSENGERS`."""
    folder = Path("/proc", str(thread))
    *_, stack_pointer, instruction = (folder / "syscall").read_text().split()
    code = []
    for line in (folder / "maps").read_text().splitlines():
        span, permissions, *_, file = line.split(maxsplit=5)
        if "x" in permissions and file.startswith("/"):
            code.append((range(*(int(edge, 16) for edge in span.split("-"))), file))
    stack = b""
    with contextlib.suppress(OSError), (folder / "mem").open("rb", buffering=0) as memory:
        stack = os.pread(memory.fileno(), _STACK_BYTES, int(stack_pointer, 16))
    addresses = [int(instruction, 16), *(word for (word,) in struct.iter_unpack("P", stack))]
    files = [file for address in addresses for span, file in code if address in span]
    return next((file for file in files if not Path(file).name.startswith(_MESSENGERS)), None)


def main() -> None:
    report, command = os.fdopen(int(sys.argv[1]), "w", buffering=1), sys.argv[2:]
    os.set_inheritable(report.fileno(), False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    wait_end, go_end = os.pipe()
    child = os.fork()
    if child == 0:
        os.read(wait_end, 1)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        try:
            os.execvp(command[0], command)
        except OSError as error:
            sys.exit(f"Cannot run {command[0]}: {error.strerror}")

    def ptrace(*arguments: int) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).ptrace(*map(ctypes.c_long, arguments))

    ptrace(_SEIZE, child, 0, _FOLLOW_CHILDREN)
    os.write(go_end, b"!")
    libraries: dict[int, str | None] = {}
    while True:
        thread, status = os.waitpid(-1, _ALL_THREADS if sys.platform == "linux" else 0)
        if os.WIFSTOPPED(status):
            number = 0 if status >> 16 else os.WSTOPSIG(status)  # The high bits mark ptrace's own stops.
            if number in _FATAL and thread not in libraries:  # A crash handler raises the signal again.
                with contextlib.suppress(OSError, ValueError, struct.error):
                    libraries[thread] = faulting_library(thread)
            ptrace(_CONTINUE, thread, 0, number)
            continue
        code, library = os.waitstatus_to_exitcode(status), libraries.pop(thread, None)
        if -code in _FATAL and library:
            print(json.dumps({"crash": code, "library": library}), file=report)
        if thread == child:
            print(json.dumps({"status": code}), file=report)
            return


if __name__ == "__main__":
    main()
