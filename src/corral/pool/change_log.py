"""The calls that have changed a pool's envs, in order and in bounded memory, for the workers that replace others."""

import collections
import dataclasses
import itertools
import pickle
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import cloudpickle

from corral.host.envs.call_effects import ANSWERED, ASSIGNED, READ, UNSEEN
from corral.pool.worker import Request

MOST_BYTES = 16_000_000
_BYTES_PER_CHANGE = 400
"""What a change takes beside its arguments."""
_LATEST_ANSWERED = 100
_ANSWERED_BYTES = 1_000_000
"""Of each method that seems only to read, no more calls than these two allow are kept."""


@dataclasses.dataclass(slots=True, eq=False)
class Change:
    """One request of `Host.call`, with its arguments as they were at the time."""

    operation: str
    name: str
    envs: Sequence[int]
    arguments: bytes | list[Any]
    """One for all the envs or one for each. They are pickled, unless an inline env got what cannot be."""
    is_required: bool = True
    """False for a call that may only have read, so that it does no harm if it fails on a new env."""
    times: int = 1

    @classmethod
    def of(cls, operation: str, name: str, arguments: Mapping[int, Any]) -> Self:
        envs, values = tuple(arguments), list(arguments.values())
        span = range(envs[0], envs[0] + len(envs))
        if all(value is values[0] for value in values):
            values = values[:1]
        try:
            kept: bytes | list[Any] = cloudpickle.dumps(values)
        except Exception:
            kept = values
        return cls(operation, name, span if envs == tuple(span) else envs, kept)

    @property
    def size_bytes(self) -> int:
        return _BYTES_PER_CHANGE + len(self.arguments)

    def requests(self, rows: slice) -> Iterator[Request]:
        """For the worker that holds these rows."""
        for _ in range(self.times):
            values = pickle.loads(self.arguments) if isinstance(self.arguments, bytes) else self.arguments
            pairs = zip(self.envs, itertools.cycle(values))
            share = {env - rows.start: value for env, value in pairs if rows.start <= env < rows.stop}
            if not share:
                return
            yield Request("call", (self.operation, self.name, share))

    def is_same_as(self, other: "Change") -> bool:
        is_same_call = (self.operation, self.name, self.envs) == (other.operation, other.name, other.envs)
        return is_same_call and isinstance(self.arguments, bytes) and self.arguments == other.arguments


class ChangeLog:
    """Keeps as little as brings a new env to the same state.

    An assignment takes the place of an earlier one, unless another change between the two may have built on it.
    Of the calls that seem only to read, each method's latest are kept, in case they act in native code.
    All other changes are kept, until there are too many.
    """

    def __init__(self) -> None:
        self.overflowed_by: str | None = None
        """The method whose call there was no room for. The log is then empty, and of no more use."""
        self._changes: dict[Change, None] = {}
        """An ordered set."""
        self._assignments: dict[Hashable, dict[int, Change]] = {}
        """Since the last other change: by what was assigned and by env, the change that holds."""
        self._answered: dict[str, list[Change]] = collections.defaultdict(list)
        self._assigning: set[str] = set()
        """The methods that have been seen to assign. If one changes nothing, the values were there already."""
        self._latest: Change | None = None
        self._size_bytes = 0
        self._largest: dict[str, int] = collections.defaultdict(int)
        """By name. One change of each is free, however large."""

    def __iter__(self) -> Iterator[Change]:
        return iter(list(self._changes))

    def add(self, operation: str, name: str, arguments: Mapping[int, Any], effect: str) -> None:
        """`operation` is the one that repeats the call, and `effect` is one of `call_effects`."""
        if effect == READ or not arguments or self.overflowed_by:
            return
        change = Change.of(operation, name, arguments)
        if effect == ANSWERED or (effect == UNSEEN and name in self._assigning):
            self._add_answered(change)
        elif effect.startswith(ASSIGNED):
            self._assigning.add(name)
            self._add_assignment(change, (operation, name, effect))
        elif self._latest and self._latest.is_same_as(change):
            self._latest.times += 1
        else:
            self._add_other(change)
            if self._size_bytes > MOST_BYTES + sum(self._largest.values()):
                self._overflow(name)

    def add_in_full(self, operation: str, name: str, arguments: Mapping[int, Any], effect: str) -> None:
        """For a caller that limits its calls itself. None is left out that may have had an effect."""
        if effect != READ and arguments:
            change = Change.of(operation, name, arguments)
            change.is_required = effect != ANSWERED
            self._add_other(change)

    def _add_answered(self, change: Change) -> None:
        change.is_required = False
        latest = self._answered[change.name]
        latest.append(change)
        self._changes[change] = None
        while len(latest) > 1 and (
            len(latest) > _LATEST_ANSWERED or sum(one.size_bytes for one in latest) > _ANSWERED_BYTES
        ):
            self._changes.pop(latest.pop(0), None)  # An interrupt may have kept it out.

    def _add_assignment(self, change: Change, key: Hashable) -> None:
        by_env = self._assignments.setdefault(key, {})
        earlier = set(by_env.values())
        by_env.update(dict.fromkeys(change.envs, change))
        for outdated in earlier - set(by_env.values()):
            self._changes.pop(outdated, None)
            self._size_bytes -= outdated.size_bytes
        self._append(change)
        self._latest = None

    def _add_other(self, change: Change) -> None:
        self._assignments.clear()
        self._append(change)
        self._latest = change

    def _append(self, change: Change) -> None:
        self._changes[change] = None
        self._size_bytes += change.size_bytes
        self._largest[change.name] = max(self._largest[change.name], change.size_bytes)

    def _overflow(self, name: str) -> None:
        self.overflowed_by = name
        self._changes.clear()
        self._answered.clear()
        self._latest = None
