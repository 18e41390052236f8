"""The calls that a run has made on its envs. Replacements and resumed runs get them again, in order."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from corral.collection.seating import Seating
from corral.config.literals import from_literal, to_literal
from corral.config.search import SHAPING
from corral.errors import ConfigError, also
from corral.host.envs.operations import STEER, STEER_AGAIN
from corral.learning.learner import Learner
from corral.pool import calls
from corral.pool.supervisor import Pool

SHAPING_METHOD = "set_reward_shaping"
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

    @classmethod
    def of(cls, method: str, positional: tuple, keywords: Mapping[str, Any], member: int | None) -> Self:
        text = to_literal((positional, dict(keywords)))
        if text is None:
            raise ConfigError(
                f"The arguments of {method!r} must be ordinary data of at most 2 MB, such as numbers, text, lists, "
                "dicts and NumPy arrays, because a resumed run repeats the call."
            )
        return cls(method=method, arguments=text, member=member)

    @classmethod
    def of_shaping(cls, learner: Learner) -> Self:
        weights = [reward_weights(learner, member) for member in range(learner.members)]
        return cls(method=SHAPING_METHOD, arguments=str(to_literal(weights)), is_shaping=True)

    def make(self, pool: Pool, seating: Seating, is_repeat: bool = False) -> list[Any]:
        """Make the call, and return each env's result.

        The workers must be idle. One that fails is replaced, which ends its episodes.
        """
        given = from_literal(self.arguments)
        if self.is_shaping:
            return self._send_shaping(pool, {row: given[member] for row, member in enumerate(seating.owners)})
        rows = range(pool.size) if self.member is None else seating.rows_of(self.member)
        arguments = dict.fromkeys(rows, (*given, self.fragment > 0))
        repeat = calls.Call(pool, STEER_AGAIN, self.method, arguments)
        call = repeat if is_repeat else calls.Call(pool, STEER, self.method, arguments)
        call.run(pool.replace)
        try:
            results = call.results()
        except AttributeError as error:
            message = f"{error}. Training.call needs a method of the env or a wrapper."
            raise also(ConfigError(message), AttributeError) from None
        repeat.repeat_on_replacements()
        return results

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
