"""A worker inside this process, for debugging. It survives exceptions, but no signal and no hang."""

import contextlib
from typing import Any

from corral.host.progress import Progress
from corral.host.serve import Dispatcher, describe_failure
from corral.pool.incident import Incident
from corral.pool.worker import REPEAT_REPLY, Request, WorkerFailed, whereabouts


class InlineWorker:
    descriptor: int | None = None
    pid: int | None = None

    def __init__(self, index: int, first_env: int, memory_descriptor: int) -> None:
        self._index, self._first_env = index, first_env
        self._progress = Progress()
        self._dispatcher = Dispatcher(self._progress, memory_descriptor)
        self._request = Request("close")
        self._failure: WorkerFailed | None = None

    def send(self, request: Request) -> None:
        self._request = request

    def rejoin(self) -> None:
        self._request = REPEAT_REPLY

    def receive(self) -> Any:
        if self._request is REPEAT_REPLY:
            if self._failure:
                raise self._failure
            return None
        try:
            return self._dispatcher.run(self._request.method, self._request.arguments)
        except Exception as error:
            failure = describe_failure(error)
            where = whereabouts(self._progress, self._index, self._first_env)
            incident = Incident(
                **where, cause="exception", summary=failure["summary"], stack=failure["stack"]
            )
            self._failure = WorkerFailed.described(incident, failure)
            raise self._failure from error

    def check(self) -> None:
        """Nothing runs between requests, so there is nothing to notice."""

    def has_ended(self) -> bool:
        return False

    def let_exit(self, timeout_s: float) -> None:
        """There is no process to end."""

    def kill(self) -> None:
        if self._request.method != "close":
            self._request = Request("close")
            with contextlib.suppress(WorkerFailed):
                self.receive()
