"""Keeps a worker awake between requests, for as long as they come in quick succession."""

from __future__ import annotations

import os
import select
import socket
import time

_AWAKE_S = 0.001
_MOST_SLEEPS = 128


class Vigil:
    """Polls for the next request for a moment, before the worker goes to sleep on its socket.

    Waking costs more than a cheap step. Worse, a kernel may wake all workers on their waker's core, as in
    virtual machines, and they then step one after another. A worker that stays awake keeps a core of its own.

    The trainer may need that core between steps. So polling gives way to whatever else can run, and each
    wait in vain doubles the number of requests before the next try.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._sleeps_left = 0
        self._sleeps_after_miss = 1

    def keep(self) -> None:
        """Returns when the connection can be read, or when it is time to sleep."""
        if self._sleeps_left:
            self._sleeps_left -= 1
            return
        deadline = time.perf_counter() + _AWAKE_S
        while not self._poller.poll(0):
            if time.perf_counter() > deadline:
                self._sleeps_left = self._sleeps_after_miss
                self._sleeps_after_miss = min(2 * self._sleeps_after_miss, _MOST_SLEEPS)
                return
            os.sched_yield()
        self._sleeps_after_miss = self._sleeps_after_miss // 2 or 1
