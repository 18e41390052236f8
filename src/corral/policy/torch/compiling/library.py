"""Compiles C++ into a shared library, and keeps that in the user's cache.

A library is named by the hash of its whole source and of the compiler's command. A run always records its function
anew, so a changed class, setting or torch gives another source, or else the very same program.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from corral import fused
from corral.policy.torch.compiling.inspection import Unrepeatable

_HEADERS = (Path(fused.__file__).parent / "core/simd.hpp", Path(__file__).with_name("kernels.hpp"))
_FLAGS = ("-std=c++17", "-O2", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-w")
_INSTRUCTIONS = {
    "avx2": ("-mavx2", "-mfma"),
    "avx512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma", "-mprefer-vector-width=512"),
}
_MOST_KEPT = 1000
"""A library takes about 50 kB."""


def load(text: str) -> ctypes.CDLL:
    """The library of a source that may use kernels.hpp."""
    source = "\n".join([*(header.read_text() for header in _HEADERS), "using namespace corral;", text])
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *_FLAGS, *_INSTRUCTIONS.get(fused.instruction_set() or "", ()), "-shared", "-fPIC"]
    name = hashlib.sha256(repr((platform.machine(), command, source)).encode()).hexdigest()
    try:
        with _cache() as folder:
            file = folder / f"{name}.so"
            with contextlib.suppress(OSError):  # It is not there yet, or is damaged.
                if _checksum(file.read_bytes()[:-32]) == file.read_bytes()[-32:]:
                    file.touch()
                    return ctypes.CDLL(str(file))
            _compile(command, source, file)
            return ctypes.CDLL(str(file))
    except OSError as error:
        if shutil.which(compiler[0]) is None:
            raise Unrepeatable(
                f"it needs a C++ compiler, such as g++, and there is no {compiler[0]}"
            ) from None
        raise Unrepeatable(f"its library cannot be stored or loaded: {error}") from None


def _compile(command: list[str], source: str, file: Path) -> None:
    """The library ends in its own checksum, since loading one that is cut short kills the process."""
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / "built.so"
        # In a session of its own, so that Ctrl-C lets the update finish as it would have.
        run = subprocess.run(
            [*command, "-x", "c++", "-", "-o", str(built)],
            input=source,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        if run.returncode:
            errors = [line for line in run.stderr.splitlines() if "error" in line] or [run.stderr.strip()]
            raise Unrepeatable(f"{command[0]} could not build it, and said: {errors[0][:300]}")
        data = built.read_bytes()
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
        partial.write(data + _checksum(data))
    Path(partial.name).replace(file)
    with contextlib.suppress(OSError):  # Another run may be tidying too.
        for old in sorted(file.parent.iterdir(), key=lambda one: -one.stat().st_mtime)[_MOST_KEPT:]:
            old.unlink()


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@contextlib.contextmanager
def _cache() -> Iterator[Path]:
    """The cache's folder, if only this user can write to it, and else a temporary one.

    It is named by a descriptor, so that nobody can put another in its place after the check.
    """
    with contextlib.ExitStack() as stack:
        folder = None
        with contextlib.suppress(OSError, RuntimeError):
            chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
            usual = (chosen if chosen.is_absolute() else Path.home() / ".cache") / "corral/programs"
            usual.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(usual, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            status, opened = os.fstat(descriptor), Path(f"/proc/self/fd/{descriptor}")
            if status.st_uid == os.geteuid() and not status.st_mode & 0o022 and os.access(opened, os.W_OK):
                folder = opened
        yield folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
