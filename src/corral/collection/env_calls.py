"""The calls that a run has made on its envs, as a snapshot keeps them. A resumed run makes them again, in order."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from corral.collection.allocation import EnvAllocation
from corral.config import credentials
from corral.config.literals import from_literal, to_literal
from corral.config.search import SHAPING
from corral.errors import ConfigError, SimulatorError, also, warn
from corral.host.envs.call_effects import ANSWERED, ASSIGNED, READ
from corral.host.simulators import shaping
from corral.host.single.operations import STEER, STEER_AGAIN
from corral.learning.learner import Learner
from corral.pool import calls
from corral.pool.supervisor import Pool
from corral.terminal import printable

SHAPING_METHOD = shaping.METHOD
MOST_CALLS = 100_000
MOST_CHARACTERS = 16_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvCall:
    """One call of a method of the envs, as plain data that a snapshot can keep."""

    method: str
    arguments: str
    """As Python text: (positional, keywords), or for reward weights a table for each member."""
    member: int | None = None
    is_shaping: bool = False
    fragment: int = 0
    """The first fragment that came after it."""
    is_required: bool = False
    """Whether it is known to have changed the envs, so that new envs cannot do without it."""

    @classmethod
    def of(cls, method: str, positional: tuple, keywords: Mapping[str, Any], member: int | None) -> Self:
        text = to_literal((positional, dict(keywords)))
        if text is None:
            raise ConfigError(
                f"The arguments of {method!r} must be ordinary data of at most 2 MB, such as numbers, text, lists, "
                "dicts and NumPy arrays, because a resumed run repeats the call."
            )
        # The method's name may show that its argument is a password.
        concealed = credentials.concealed({method: from_literal(text)})[method]
        return cls(method=method, arguments=str(to_literal(concealed)), member=member)

    @classmethod
    def of_shaping(cls, learner: Learner) -> Self:
        weights = [reward_weights(learner, member) for member in range(learner.members)]
        return cls(
            method=SHAPING_METHOD, arguments=str(to_literal(weights)), is_shaping=True, is_required=True
        )

    def make_first(self, pool: Pool, allocation: EnvAllocation) -> tuple[list[Any], Self]:
        """Make a new call. Returns each env's result, and the call as it is to be kept.

        The workers must be idle. One that fails is replaced, which ends its episodes.
        """
        results, effect = self._run(pool, allocation, STEER)
        return results, dataclasses.replace(self, is_required=effect not in (READ, ANSWERED))

    def make(self, pool: Pool, allocation: EnvAllocation, is_repeat: bool = False) -> None:
        """Make a call that was kept. With `is_repeat`, the envs' stored states have its effect already."""
        try:
            self._run(pool, allocation, STEER_AGAIN if is_repeat else STEER)
        except (ConfigError, SimulatorError) as error:
            if pool.closed or self.is_shaping:
                raise
            problem = printable(f"The run's call of {self.method!r} failed when it was repeated. {error}")
            if self.is_required:
                advice = (
                    "It had changed the envs, so let it work on an env that has just been built or reset."
                )
                raise ConfigError(f"{problem} {advice}") from None
            warn(problem)

    def _run(self, pool: Pool, allocation: EnvAllocation, operation: str) -> tuple[list[Any], str | None]:
        """Each env's result, and the call's effect."""
        given = credentials.revealed(from_literal(self.arguments))
        credentials.require_revealed({self.method: given})
        if self.is_shaping:
            by_row = {row: given[member] for row, member in enumerate(allocation.owners)}
            return self._send_shaping(pool, by_row), ASSIGNED
        rows = range(pool.size) if self.member is None else allocation.rows_of(self.member)
        call = calls.Call(pool, operation, self.method, dict.fromkeys(rows, (*given, self.fragment > 0)))
        call.run(pool.replace)
        try:
            return call.results(), call.effect
        except AttributeError as error:
            message = f"{error}. Training.call needs a method of the env or a wrapper."
            raise also(ConfigError(message), AttributeError) from None

    def _send_shaping(self, pool: Pool, by_row: Mapping[int, Any]) -> list[Any]:
        try:
            return calls.call(pool, "call_each", self.method, by_row, pool.replace)
        except AttributeError as error:
            raise ConfigError(
                f"{error}. To have its reward shaped, the env needs a method {self.method}(weights), "
                "which takes a dict."
            ) from None


class CallLog:
    """A run's calls in order, up to a limit on their number and size."""

    def __init__(self, stored: Iterable[Mapping[str, Any]] = ()) -> None:
        self.calls: list[EnvCall] = []
        self._count = 0
        self._characters = 0
        """Of the user's own calls. Reward weights are Corral's, and have no limit."""
        for fields in stored:
            self.add(EnvCall(**fields))

    def require_room(self, call: EnvCall) -> None:
        is_full = self._count >= MOST_CALLS or self._characters + len(call.arguments) > MOST_CHARACTERS
        if is_full and not call.is_shaping:
            raise ConfigError(
                f"A run repeats all its calls after a crash or a resume, so it can make {MOST_CALLS:,} of them, with "
                f"{MOST_CHARACTERS // 1_000_000} MB of arguments. Call only when something changes."
            )

    def add(self, call: EnvCall) -> None:
        self.calls.append(call)
        if not call.is_shaping:
            self._count += 1
            self._characters += len(call.arguments)

    def stored(self) -> Sequence[Mapping[str, Any]]:
        return [vars(call) for call in self.calls]


def reward_weights(learner: Learner, member: int) -> dict[str, float]:
    settings = learner.settings_of(member)
    return {name.removeprefix(SHAPING): one for name, one in settings.items() if name.startswith(SHAPING)}
