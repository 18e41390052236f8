"""The cores and memory that this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from corral.errors import ConfigError


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask's size, lowered to any cgroup CPU quota (rounded up)."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu", root):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be used without swapping or passing a cgroup limit."""
    available = psutil.virtual_memory().available
    for folder in _cgroups("memory", root):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(folder / "memory.stat")
            usage = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # The file cache gives way under pressure, so only anonymous and shared memory count as used.
            used = sum(usage.get(key, 0) for key in ("anon", "shmem", "total_rss"))
            available = min(available, int(limit[0]) - used)
    return max(available, 0)


def has_nvidia_driver() -> bool:
    """Whether NVIDIA's device file is there, or WSL2's. It opens nothing, so it is instant."""
    return Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()


def require_memory(needed_bytes: float, purpose: str, fix: str, available_bytes: int | None = None) -> None:
    """Refuse an allocation that would end in the out-of-memory killer."""
    available = available_memory() if available_bytes is None else available_bytes
    if needed_bytes > available:
        raise ConfigError(
            f"{purpose} would need about {needed_bytes / 1e9:,.1f} GB of memory, "
            f"and {available / 1e9:,.1f} GB is available. {fix}"
        )


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folders (version 1 or 2) and their ancestors, since any may set a limit."""
    for entry in _words(root / "proc/self/cgroup"):
        controllers, _, group = entry.partition(":")[2].partition(":")
        if controllers == "" or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (inner, *inner.parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
