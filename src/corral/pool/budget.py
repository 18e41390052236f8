"""How often workers may be replaced."""

import collections

WINDOW_S = 3600.0


class RestartBudget:
    """Allows so many restarts in any hour: that stops a crash loop, and survives a daily crash for ever."""

    def __init__(self, restarts: int) -> None:
        self._restarts = restarts
        self._times_s: collections.deque[float] = collections.deque()
        self._stalled_s = 0.0
        self._causes: set[str] = set()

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
