"""Which member sits at which env. Workers divide the rows as they like, and everything else asks here."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from corral.collection.collector import RowPolicy
from corral.config.run import RunSettings
from corral.data.games import Game
from corral.data.shared import Layout
from corral.policy import seats
from corral.policy.acting import NumpyActor, PopulationPolicy, Weights, extras_layout
from corral.policy.noise import Stream, stream_keys
from corral.policy.parameters import NetworkLoader
from corral.policy.spec import PolicySpec

WeightsFor = Callable[[slice], Any]
"""The weights that the policy of some rows loads."""


class Block(NamedTuple):
    """Some members, each with the same ones of its envs."""

    members: slice
    envs: slice
    rows: slice
    """Counted from the first row that was asked about."""


@dataclass(frozen=True)
class EnvAllocation:
    """Deals the rows to the members. A row is one env among all, and member m has `envs` of them from m * envs on."""

    members: int
    envs: int
    seed: int

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """[rows] each row's member."""
        return np.repeat(np.arange(self.members), self.envs)

    def rows_of(self, member: int) -> range:
        return range(member * self.envs, (member + 1) * self.envs)

    def by_member(self, array: Any) -> Any:
        """A view [P, N, ...] of an array [rows, ...]."""
        return array.reshape(self.members, self.envs, *array.shape[1:])

    def keys(self, stream: Stream) -> np.ndarray:
        """[rows] the key of each row's own random numbers."""
        return stream_keys(self.seed, stream, self.members, self.envs).ravel()

    def blocks(self, rows: slice) -> list[Block]:
        """Consecutive rows as rectangles of members and envs."""

        def envs_of(member: int) -> slice:
            first = self.rows_of(member).start
            return slice(max(rows.start - first, 0), min(rows.stop - first, self.envs))

        blocks = []
        row = 0
        for envs, group in itertools.groupby(np.unique(self.owners[rows]).tolist(), envs_of):
            members = list(group)
            count = len(members) * (envs.stop - envs.start)
            blocks.append(Block(slice(members[0], members[-1] + 1), envs, slice(row, row + count)))
            row += count
        return blocks

    def policy(
        self,
        spec: PolicySpec,
        bind: NetworkLoader | None,
        device: str,
        rows: slice,
        numpy_actor: NumpyActor | None = None,
        compiles: bool = False,
    ) -> RowPolicy:
        """The policy of some rows. It loads what `dealt` gives for them."""
        owners = self.owners[rows]
        return PopulationPolicy(
            spec, bind, owners - owners[0], self.keys(Stream.ACTIONS)[rows], device, numpy_actor, compiles
        )

    def extras(self, spec: PolicySpec) -> Layout:
        """What that policy records for one row and one step."""
        return extras_layout(spec)

    def memory_width(self, spec: PolicySpec) -> int:
        return spec.memory_width

    def dealt(self, weights: Weights) -> WeightsFor:
        """A function that gives the weights for some rows.

        Each actor gets only the members that own its rows. Actors with the same members get the same object.
        """

        @functools.cache
        def select(first: int, last: int) -> Weights:
            return {name: array[first : last + 1] for name, array in weights.items()}

        return lambda rows: select(self.owners[rows.start], self.owners[rows.stop - 1])


@dataclass(frozen=True)
class GameAllocation(EnvAllocation):
    """Each row is a whole game. Its `Matchup` says who else sits at it, and so from which seats its owner learns."""

    game: Game

    def policy(
        self,
        spec: PolicySpec,
        bind: NetworkLoader | None,
        device: str,
        rows: slice,
        numpy_actor: NumpyActor | None = None,
        compiles: bool = False,
    ) -> RowPolicy:
        """It is never compiled, since the rows that move differ from step to step."""
        assert numpy_actor is None  # No algorithm that has one takes games.
        policies = seats.AgentPolicies(self.game, spec.groups, bind, self.keys(Stream.ACTIONS)[rows], device)
        return seats.GamePolicy(self.game, policies, self.owners[rows], self.keys(Stream.MATCHUPS)[rows])

    def extras(self, spec: PolicySpec) -> Layout:
        return seats.game_extras(self.game, spec.groups)

    def memory_width(self, spec: PolicySpec) -> int:
        return seats.game_memory_width(self.game, spec.groups)

    def dealt(self, weights: Weights) -> WeightsFor:
        """Give all the weights to every actor, since any player may be a guest at any game."""
        return lambda _: weights


def allocation_for(config: RunSettings, game: Game | None) -> EnvAllocation:
    sizes = (config.population, config.envs_per_member, config.seed)
    return GameAllocation(*sizes, game) if game else EnvAllocation(*sizes)
