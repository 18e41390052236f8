"""Runs work that must never be left half done where no KeyboardInterrupt can reach it."""

import _thread
import collections
import queue
import threading
from collections.abc import Callable


class Shield:
    """Signal handlers run only in the main thread, so each job runs in another one, in the order given.

    An interrupt ends the caller's wait, but not the job. It is done before any later one starts.
    """

    def __init__(self, uses_threads: bool) -> None:
        self._uses_threads = uses_threads
        self._jobs: collections.deque[tuple[Callable[[], object], queue.SimpleQueue]] = collections.deque()
        self._lock = threading.RLock()

    def run(self, job: Callable[[], object]) -> None:
        outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._jobs.append((job, outcome))
        if not (self._uses_threads and self._start_thread()):
            self._work()
        if error := outcome.get():
            raise error

    def _start_thread(self) -> bool:
        try:
            # `Thread.start` takes locks that an interrupt would leave held.
            _thread.start_new_thread(self._work, ())
        except RuntimeError:  # The process is at its limit, or is exiting.
            return False
        return True

    def _work(self) -> None:
        with self._lock:
            while self._jobs:
                job, outcome = self._jobs.popleft()
                try:
                    job()
                    outcome.put(None)
                except BaseException as error:
                    outcome.put(error)
