"""Keeps training at its share of the cores when other processes want them too.

Threads that meet every few microseconds spin while they wait. Once one of them loses its core, all wait out that
turn of the scheduler at every meeting. So each engine watches for that, and then stops spinning for a while.
"""

import contextlib
import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

_WINDOW_S = 0.1
"""Many turns of the scheduler."""
_CAUTIOUS_WINDOWS = 10
"""Finding out costs up to a window, so what was found holds for this many."""
_NOTICEABLE_CORES = 0.4
"""A thread that shares its core evenly loses half of it."""
_NOTICEABLE_WAIT = 0.2
"""As a share of the time."""
_LONGEST_QUIET_S = 10
_MOST_IDLE_THREADS = 65


class Kernels:
    """The fused engine's kernels, which use fewer threads while cores are short. That changes no bit of a result."""

    def __init__(self, core: ModuleType) -> None:
        self._core = core
        self._limit, self._limit_ends = 1, 0.0
        self._wall_s = self._lost_s = 0.0

    def usable(self, threads: int) -> int:
        """How many of so many threads will have a core."""
        return min(threads, self._limit) if time.perf_counter() < self._limit_ends else threads

    def __getattr__(self, name: str) -> Callable[..., None]:
        def run(*, threads: int, **arguments: Any) -> None:
            kernel, members = getattr(self._core, name), len(arguments["parameters"])
            team_size = self.usable(threads) // members
            if team_size < 2:  # No thread waits for another.
                kernel(threads=min(threads, members), **arguments)
                return
            started, used_s = time.perf_counter(), time.process_time()
            kernel(threads=team_size * members, **arguments)
            self._note(team_size * members, time.perf_counter() - started, time.process_time() - used_s)

        return run

    def _note(self, threads: int, wall_s: float, used_s: float) -> None:
        """A team's threads never sleep, so whatever time they did not use was taken from them."""
        self._wall_s += wall_s
        self._lost_s += threads * wall_s - used_s
        if self._wall_s < _WINDOW_S:
            return
        missing = math.ceil(self._lost_s / self._wall_s - _NOTICEABLE_CORES)
        if missing > 0:
            self._limit = max(threads - missing, 1)
            self._limit_ends = time.perf_counter() + _CAUTIOUS_WINDOWS * self._wall_s
        self._wall_s = self._lost_s = 0.0


class OpenMpWatch:
    """Makes torch's threads sleep between operations while cores are short.

    Their number must stay, since it decides how sums round, and GNU OpenMP reads OMP_WAIT_POLICY only when it is
    loaded. But it hardly spins while it has more threads than there are cores. So this keeps an idle team for a time.
    """

    def __init__(self) -> None:
        self._waits_s, self._looked = _waits_s(), time.perf_counter()
        self._quiet_s = 0.0
        """How long the latest idle team was kept, or 0 if the cores have been free since."""
        self._keeper: threading.Thread | None = None

    def look(self) -> None:
        """Call it often. It does something only once a window.

        Threads that sleep may be woken on each other's core, and then wait even on a quiet machine. So it judges
        only by windows in which they spin, and makes those rarer for as long as cores stay short.
        """
        now = time.perf_counter()
        if (self._keeper and self._keeper.is_alive()) or now - self._looked < _WINDOW_S:
            return
        window_s, waits_s = now - self._looked, _waits_s()
        waited_s = [wait_s - self._waits_s.get(thread, 0) for thread, wait_s in waits_s.items()]
        self._waits_s, self._looked = waits_s, now
        if max(waited_s, default=0) <= _NOTICEABLE_WAIT * window_s:
            self._quiet_s = 0.0
            return
        self._quiet_s = min(max(_CAUTIOUS_WINDOWS * window_s, 2 * self._quiet_s), _LONGEST_QUIET_S)
        self._keeper = threading.Thread(target=self._keep_idle_team, name="corral-idle-team", daemon=True)
        self._keeper.start()

    def _keep_idle_team(self) -> None:
        """A team lasts as long as the thread that started it."""
        torch_library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        size = min(len(os.sched_getaffinity(0)) + 1, _MOST_IDLE_THREADS)
        with contextlib.suppress(AttributeError):  # This torch has no OpenMP.
            torch_library.GOMP_parallel(torch_library.omp_get_thread_num, None, size, 0)
        time.sleep(self._quiet_s)
        self._waits_s, self._looked = _waits_s(), time.perf_counter()


def _waits_s() -> dict[str, float]:
    """How long each of this process's threads has waited for a core so far. Only Linux tells."""
    waits = {}
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # It has just ended.
            waits[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waits
