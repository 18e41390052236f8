"""Sends requests to workers, and waits for their answers, their deaths and their deadlines at once."""

import select
import time
from collections.abc import Container, Mapping
from typing import Any

from corral.pool.shield import Shield
from corral.pool.worker import Request, Worker, WorkerFailed

_CHECK_INTERVAL_S = 0.1
_CHECK_INTERVAL_MS = round(1000 * _CHECK_INTERVAL_S)
_FINISH_TIMEOUT_S = 1.0


class Switchboard:
    """Each worker has at most one open request. Its outcome is the result, or a `WorkerFailed`."""

    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self.busy: set[int] = set()
        self._workers: dict[int, Worker] = {}
        self._poller = select.poll()
        self._polled: dict[int, int] = {}
        """The busy workers, by the descriptor that is polled for each."""
        self._next_check = 0.0
        self._asked_at: dict[int, float] = {}

    def submit(self, index: int, request: Request) -> None:
        self._asked_at[index] = time.monotonic()
        self._workers[index].send(request)
        self._watch(index)

    def wait(self) -> dict[int, Any]:
        """The outcomes of all busy workers that have one, waiting for the first."""
        outcomes: dict[int, Any] = {}
        while self.busy and not outcomes:
            outcomes = self._receive_ready()
            if time.monotonic() >= self._next_check:
                outcomes.update(self._check())
        return outcomes

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """The outcomes of these requests. Other open requests stay open."""
        others = set(self.busy)
        for index in others:
            self._settle(index)
        for index, request in requests.items():
            self.submit(index, request)
        outcomes = self._wait_for_all()
        for index in others:
            self._watch(index)
        return outcomes

    def require(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """As `ask`, but a failure is raised."""
        outcomes = self.ask(requests)
        for _, outcome in sorted(outcomes.items()):
            if isinstance(outcome, WorkerFailed):
                raise outcome
        return outcomes

    def _wait_for_all(self) -> dict[int, Any]:
        outcomes: dict[int, Any] = {}
        while self.busy:
            outcomes.update(self.wait())
        return outcomes

    def _rejoin(self, leaving_out: Container[int] = ()) -> None:
        """Trust nothing that is known of open requests, and await the workers' last outcomes again."""
        self._shield.run(lambda: None)  # A start or a kill may still be under way.
        self.busy.clear()
        self._polled.clear()
        self._poller = select.poll()
        for index, worker in self._workers.items():
            if index not in leaving_out:
                worker.rejoin()
                self._watch(index)

    def _finish_requests(self) -> list[WorkerFailed]:
        """Kill the workers that do not become idle, and return the failures of those that were thought to be.

        One that was busy gets only a moment, since nobody wants its answer any more.
        """
        was_busy = set(self.busy)
        self._rejoin()
        deadline = time.monotonic() + _FINISH_TIMEOUT_S
        outcomes: dict[int, Any] = {}
        while self.busy & was_busy and time.monotonic() < deadline:
            outcomes.update(self._receive_ready())
        for index in self.busy & was_busy:
            self._settle(index)
            self._kill(index)
        outcomes.update(self._wait_for_all())
        unreachable = {
            index: outcome
            for index, outcome in outcomes.items()
            if isinstance(outcome, WorkerFailed) and outcome.incident.cause in ("hang", "lost")
        }
        for index in unreachable:
            self._kill(index)
        return list(unreachable.values())

    def _kill(self, index: int) -> None:
        def kill() -> None:
            if index in self._workers:
                self._workers.pop(index).kill()

        self._shield.run(kill)

    def _receive_ready(self) -> dict[int, Any]:
        if self._polled:
            events = self._poller.poll(_CHECK_INTERVAL_MS)
            ready = [self._polled[descriptor] for descriptor, _ in events]
        else:
            ready = sorted(self.busy)
        outcomes = {}
        for index in ready:
            try:
                outcomes[index] = self._workers[index].receive()
            except WorkerFailed as failure:
                outcomes[index] = failure
            self._settle(index)
        return outcomes

    def _check(self) -> dict[int, WorkerFailed]:
        self._next_check = time.monotonic() + _CHECK_INTERVAL_S
        failures = {}
        for index in sorted(self.busy):
            try:
                self._workers[index].check()
            except WorkerFailed as failure:
                failures[index] = failure
                self._settle(index)
        return failures

    def _watch(self, index: int) -> None:
        """Count a worker as busy, and poll for its answer."""
        self.busy.add(index)
        descriptor = self._workers[index].descriptor
        if descriptor is not None:
            self._polled[descriptor] = index
            self._poller.register(descriptor, select.POLLIN)

    def _settle(self, index: int) -> None:
        """Stop waiting for a worker: the reverse of `_watch`."""
        self.busy.discard(index)
        descriptor = self._workers[index].descriptor
        if descriptor is not None:
            del self._polled[descriptor]
            self._poller.unregister(descriptor)
