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
    name = hashlib.sha256(repr((platform.machine(), command, source)).encode()).hexdigest() + ".so"
    with _cache() as cache:
        if cache:
            with contextlib.suppress(OSError):  # It is not there yet, or is damaged.
                return _opened(cache / name)
        if shutil.which(compiler[0]) is None:
            raise Unrepeatable(f"it needs a C++ compiler, such as g++, and there is no {compiler[0]}")
        try:
            with tempfile.TemporaryDirectory() as folder:
                built = _compile(command, source, Path(folder) / name)
                if cache:
                    with contextlib.suppress(OSError):  # Its disk is full, or lets no code run.
                        return _opened(_stored(built, cache))
                return ctypes.CDLL(str(built))
        except OSError as error:
            raise Unrepeatable(f"its library cannot be built or loaded: {error}") from None


def _compile(command: list[str], source: str, file: Path) -> Path:
    # In a session of its own, so that Ctrl-C lets the update finish as it would have.
    run = subprocess.run(
        [*command, "-x", "c++", "-", "-o", str(file)],
        input=source,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    if run.returncode:
        errors = [line for line in run.stderr.splitlines() if "error" in line] or [run.stderr.strip()]
        raise Unrepeatable(f"{command[0]} could not build it, and said: {errors[0][:300]}")
    return file


def _stored(built: Path, cache: Path) -> Path:
    """A copy in the cache. It ends in its own checksum, since loading one that is cut short kills the process."""
    file, data = cache / built.name, built.read_bytes()
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        partial = Path(folder) / built.name
        partial.write_bytes(data + _checksum(file, data))
        partial.replace(file)
    with contextlib.suppress(OSError):  # Another run may be tidying too.
        for old in sorted(cache.glob("*.so"), key=lambda one: -one.stat().st_mtime)[_MOST_KEPT:]:
            old.unlink()
    return file


def _opened(file: Path) -> ctypes.CDLL:
    data = file.read_bytes()
    if _checksum(file, data[:-32]) != data[-32:]:
        raise OSError(f"{file} is damaged")
    file.touch()
    return ctypes.CDLL(str(file))


def _checksum(file: Path, data: bytes) -> bytes:
    """It covers the name, so that one library cannot pass for another."""
    return hashlib.sha256(file.name.encode() + data).digest()


@contextlib.contextmanager
def _cache() -> Iterator[Path | None]:
    """The cache's folder, if only this user can write to it.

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
        yield folder
