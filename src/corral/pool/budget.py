"""How often workers may be replaced."""

import collections
import math
from collections.abc import Iterable

from corral.pool.worker import WorkerFailed

WINDOW_S = 3600.0


class RestartBudget:
    """Allows so many restarts in any hour: that stops a crash loop, and survives a daily crash for ever."""

    def __init__(self, restarts: int) -> None:
        self._restarts = restarts
        self._times_s: collections.deque[float] = collections.deque()
        self._stalled_s = 0.0
        self._causes: set[str] = set()
        """The shared causes, such as a lost node, that have been charged."""
        self._struck: set[int] = set()
        """The workers whose failures the latest charged restart has covered."""
        self._dead: set[int] = set()
        self._replaced_at_s = -math.inf

    def spend_on(self, worker: int, asked_at_s: float, now_s: float, failure: WorkerFailed) -> bool:
        """As `spend`, but workers that fail together cost one restart. Any that fails again costs another.

        Together means in a request that began before the last replacement was ready, or dead by that time.
        """
        together = asked_at_s < self._replaced_at_s or worker in self._dead
        if together and self._struck and worker not in self._struck:
            self._struck.add(worker)
            return True
        allowed = self.spend(now_s, failure.stalled_s, failure.shared_cause)
        self._struck = {worker} if allowed else set()
        return allowed

    def note_replaced(self, now_s: float, dead: Iterable[int]) -> None:
        """A replacement is ready, and these other workers are dead."""
        self._replaced_at_s = now_s
        self._dead = set(dead)

    def spend(self, now_s: float, stalled_s: float = 0.0, shared_cause: str | None = None) -> bool:
        """Whether one more restart is allowed. Time lost in hangs does not count, or slow loops would pass."""
        if shared_cause in self._causes:
            return True
        self._causes.update([shared_cause] if shared_cause else [])
        self._stalled_s += stalled_s
        now_s -= self._stalled_s
        while self._times_s and self._times_s[0] <= now_s - WINDOW_S:
            self._times_s.popleft()
        if len(self._times_s) >= self._restarts:
            return False
        self._times_s.append(now_s)
        return True
