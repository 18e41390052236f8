"""More updates where the envs are slow: as many as fit into the time for which a learner has waited for them."""

import contextlib
import math
import time
from collections.abc import Iterator


class SpareTime:
    """Times a learner's rounds of updates, and the waits between them."""

    def __init__(self) -> None:
        self._update_s = math.inf
        self._ended = time.monotonic()

    def affordable_updates(self) -> int:
        """How many would take as long as the wait since the last round. None do until a round has been timed."""
        return int((time.monotonic() - self._ended) / self._update_s)

    @contextlib.contextmanager
    def timing(self, updates: int) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._ended = time.monotonic()
        if updates and self._ended > started:
            self._update_s = (self._ended - started) / updates
