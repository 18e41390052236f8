"""What the supervisor needs of a worker, whatever carries its messages."""

import dataclasses
from typing import Any, Protocol

from corral.host import progress
from corral.pool.incident import Incident


@dataclasses.dataclass(frozen=True, slots=True)
class Request:
    """A call of one method of the worker's entry object. One that is kept is encoded only once."""

    method: str
    arguments: tuple = ()
    encoded: dict[bool, bytes] = dataclasses.field(default_factory=dict, compare=False)
    shares_first: bool = False
    """Whether other workers may get the very same first argument, which then crosses a network only once."""


class WorkerFailed(Exception):
    def __init__(
        self,
        incident: Incident,
        refusal: bool = False,
        stalled_s: float = 0.0,
        shared_cause: str | None = None,
    ) -> None:
        self.incident = incident
        self.refusal = refusal
        """The request was mistaken, so no replacement could do better."""
        self.stalled_s = stalled_s
        self.shared_cause = shared_cause
        """Names what fails several workers at once, such as a lost node. Together they count as one restart."""


class Worker(Protocol):
    """Takes one request at a time. Any failure is a `WorkerFailed` from `receive` or `check`."""

    descriptor: int | None
    """Readable when `receive` will not wait. None if it never waits."""
    pid: int | None

    def send(self, request: Request) -> None: ...

    def receive(self) -> Any: ...

    def check(self, timeout_s: float | None = None) -> None:
        """Notice a death or a hang. Called often while a request is open."""

    def let_exit(self, timeout_s: float) -> None:
        """Give a worker that has closed its envs the time to run its exit handlers."""

    def kill(self) -> None: ...


def whereabouts(tracker: progress.Progress, index: int, first_env: int) -> dict[str, Any]:
    """The fields of an incident that say where it happened."""
    _, phase, env = tracker.words
    return {
        "worker": index,
        "env": None if env == progress.NO_ENV else first_env + env,
        "phase": progress.PHASES[phase],
    }
