"""Keeps a worker awake between requests, for as long as they come in quick succession."""

from __future__ import annotations

import os
import select
import socket
import time

_AWAKE_S = 0.001
_MOST_SLEEPS = 128
_REST_PER_DELAY = 30
_LONGEST_REST_S = 1


class Vigil:
    """Polls for the next request for a moment, before the worker goes to sleep on its socket.

    Waking costs more than a cheap step. Worse, a kernel may wake all workers on their waker's core, as in
    virtual machines, and they then step one after another. A worker that stays awake keeps a core of its own.

    The trainer may need that core between steps. So polling gives way to whatever else can run, and each
    wait in vain doubles the number of requests before the next try. A busy process, though, takes the core
    for its whole turn, during which a request wakes nobody. After such a delay the worker only sleeps for a while.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._sleeps_left = 0
        self._sleeps_after_miss = 1
        self._rest_ends = 0.0

    def keep(self) -> None:
        """Returns when the connection can be read, or when it is time to sleep."""
        if self._sleeps_left:
            self._sleeps_left -= 1
            return
        started = now = time.perf_counter()
        if now < self._rest_ends:
            return
        while not self._poller.poll(0):
            if now - started > _AWAKE_S:
                self._sleeps_left = self._sleeps_after_miss
                self._sleeps_after_miss = min(2 * self._sleeps_after_miss, _MOST_SLEEPS)
                return
            os.sched_yield()
            now = time.perf_counter()
        if now - started > _AWAKE_S:
            self._rest_ends = now + min(_REST_PER_DELAY * (now - started), _LONGEST_REST_S)
        else:
            self._sleeps_after_miss = self._sleeps_after_miss // 2 or 1
