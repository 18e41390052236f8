"""What the supervisor needs of a worker, whatever carries its messages."""

import dataclasses
import functools
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from corral.data import channel
from corral.errors import ConfigError
from corral.host import progress
from corral.pool.incident import Incident

EXIT_TIMEOUT_S = 3.0
"""For a worker's exit handlers, once its envs are closed."""


@dataclasses.dataclass(frozen=True, slots=True)
class Request:
    """A call of one method of the worker's entry object. One that is kept is encoded only once."""

    method: str
    arguments: tuple = ()
    encoded: dict[bool, bytes] = dataclasses.field(default_factory=dict, compare=False)
    shares_first: bool = False
    """Whether other workers may get the very same first argument, which then crosses a network only once."""
    is_plain: bool = False
    """Whether it holds only arrays and built-in types, which plain pickle writes several times more quickly."""

    def encode(self, portable: bool) -> bytes:
        if portable not in self.encoded:
            encode = channel.encode_reply if self.is_plain else channel.encode
            self.encoded[portable] = encode((self.method, self.arguments), portable)
        return self.encoded[portable]


REPEAT_REPLY = Request("repeat_reply")


@dataclasses.dataclass(eq=False)
class WorkerFailed(Exception):
    incident: Incident
    refusal: bool = False
    """The request was mistaken, so no replacement could do better."""
    stalled_s: float = 0.0
    shared_cause: str | None = None
    """Names what fails several workers at once, such as a lost node. Together they count as one restart."""
    types: Sequence[tuple[str, str]] = ()
    """The module and name of an exception's class, and of its bases."""
    is_stop: bool = False
    """The worker was ended by a signal that the whole job got, which is no fault of its own."""
    refusal_if_repeated: str | None = None
    """Names a mistake that would explain the failure, unless that was chance."""
    onset: str | None = None
    """If an env returned a bad value early in its worker's life, how early."""

    @classmethod
    def described(cls, incident: Incident, failure: Mapping[str, Any]) -> "WorkerFailed":
        """For an exception in the worker, of which `describe_failure` made `failure`."""
        return cls(
            incident,
            failure["refusal"],
            types=failure["types"],
            refusal_if_repeated=failure["refusal_if_repeated"],
            onset=failure["onset"],
        )


class Worker(Protocol):
    """Takes one request at a time. Any failure is a `WorkerFailed` from `receive` or `check`."""

    descriptor: int | None
    """Readable when `receive` will not wait. None if it never waits."""
    pid: int | None

    def send(self, request: Request) -> None: ...

    def receive(self) -> Any: ...

    def rejoin(self) -> None:
        """Forget any message under way. The next `receive` gives the outcome of the last request that ran.

        It may be called in any state, also after it was itself interrupted. `descriptor` may change.
        """

    def check(self) -> None:
        """Notice a death or a hang. Called often while a request is open."""

    def has_ended(self) -> bool:
        """Whether it is known to be dead."""

    def let_exit(self, timeout_s: float) -> None:
        """Give a worker that has closed its envs the time to run its exit handlers."""

    def kill(self) -> None: ...


def sendable(request: Request, portable: bool, subject: str) -> Request:
    """The request, encoded. `subject` names what in it is the user's."""
    try:
        request.encode(portable)
    except (TypeError, AttributeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise ConfigError(
            f"{subject} cannot be sent to a worker's process: {error}. Pass plain data, and create "
            "locks, open files and simulator handles inside the env."
        ) from None
    return request


def known_types(names: Iterable[tuple[str, str]]) -> list[type[Exception]]:
    """Those of a worker's exception classes, given by module and name, that this process has loaded too."""
    found = []
    for module, name in names:
        kind: Any = functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
        )
        # A StopIteration would end the caller's loop in silence.
        if isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, StopIteration):
            found.append(kind)
    return found


def whereabouts(tracker: progress.Progress, index: int, first_env: int) -> dict[str, Any]:
    """The fields of an incident that say where it happened."""
    _, phase, env = tracker.words
    return {
        "worker": index,
        "env": None if env == progress.NO_ENV else first_env + env,
        "phase": progress.PHASES[phase],
    }
