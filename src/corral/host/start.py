"""A worker's first code, run by file path: `python start.py PORTABLE CONTROL PROGRESS MEMORY STACKS`.

PORTABLE is 1 if the parent is another interpreter. The rest are file descriptors.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import importlib.util
import os
import resource
import signal
import sys
import types
from pathlib import Path

_RLIMIT_LOCKS = 10


def arm_stack_dumps(descriptor: int) -> None:
    """Write the Python stack on a fatal signal, on a native `exit`, and when asked with SIGURG."""
    faulthandler.enable(descriptor)
    # SIGURG is ignored by default, so it is harmless once the interpreter has removed this handler.
    faulthandler.register(signal.SIGURG, descriptor)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGURG), None)


def mark_descendants() -> None:
    """Put this worker's token into a limit that Linux ignores, where `corral.pool.reaper` looks for it.

    Every descendant inherits it, even one with a session of its own and a clean environment.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            _, hard = resource.getrlimit(_RLIMIT_LOCKS)
            resource.setrlimit(_RLIMIT_LOCKS, (int(os.environ["CORRAL_WORKER"]), hard))


def main() -> None:
    gc.disable()
    portable, *descriptors = [int(word) for word in sys.argv[1:]]
    del sys.argv[1:]  # Some simulators parse the command line.
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    arm_stack_dumps(descriptors.pop())
    mark_descendants()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # As an exception, it would pass for the env's own.

    host = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if entry != str(host)]
    if portable:
        # Another Python gets the package without its `__init__`, and imports only `host` and `data`.
        package = "corral_host"
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(host.parent)]
    else:
        package = "corral"
        spec = importlib.util.spec_from_file_location(package, host.parent / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[package] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[package])
    server = importlib.import_module(".host.serve", package)
    # These modules stay, so searching them for garbage would only slow the start and the exit. The user's come later.
    gc.freeze()
    gc.enable()
    server.serve(bool(portable), *descriptors)


if __name__ == "__main__":
    main()
