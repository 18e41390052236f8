"""What a run has made of its envs by now, so that an evaluation's envs can be made the same."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from corral.collection.curricula import Curricula
from corral.collection.env_calls import EnvCall
from corral.collection.feed import Feed
from corral.collection.seating import Seating
from corral.config.literals import from_literal, to_literal
from corral.host.data.shared import Arrays
from corral.pool.supervisor import Pool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conditions:
    """The calls that a run has made on its envs, and where the envs' own curricula stand."""

    calls: Sequence[EnvCall]
    curricula: Arrays
    """Those of batched simulators."""
    env_states: np.ndarray | None
    """[members, envs, ...] those of single envs, if they keep one."""

    @classmethod
    def of(cls, feed: Feed) -> Self:
        states = feed.position().get("env_state")
        return cls(
            calls=tuple(feed.log.calls),
            curricula=feed.curricula.stored(),
            env_states=None if states is None else feed.seating.by_member(states).copy(),
        )

    def repeat_calls(self, pool: Pool, members: Sequence[int]) -> None:
        """On a pool that has the same number of envs for each of these members, member after member."""
        seating = Seating(len(members), pool.size // len(members), seed=0)
        for call in self.calls:
            for own in _for_members(call, members):
                own.make(pool, seating, is_repeat=True)

    def restore_states(self, pool: Pool, arrays: Arrays, members: Sequence[int]) -> None:
        """Bring such a pool's curricula to where the run's stand. They may move on while episodes are played."""
        Curricula(pool).restore(self.curricula)
        if self.env_states is not None and "env_state" in arrays:
            states = self.env_states[members, : pool.size // len(members)]
            arrays["env_state"][:] = np.concatenate(states)
            arrays["env_state_is_given"][:] = True


def _for_members(call: EnvCall, members: Sequence[int]) -> Iterator[EnvCall]:
    """The call as it is in a population of just these members."""
    if call.is_shaping:
        weights = from_literal(call.arguments)
        yield dataclasses.replace(call, arguments=str(to_literal([weights[member] for member in members])))
    elif call.member is None:
        yield call
    else:
        seats = [seat for seat, member in enumerate(members) if member == call.member]
        yield from (dataclasses.replace(call, member=seat) for seat in seats)
