"""Policies at the seats of games. G is the number of games, and A that of the seats in one."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from corral.data.games import MOVES, AgentStatus, Game, Group
from corral.data.shared import Arrays, Layout
from corral.policy import noise
from corral.policy.acting import PopulationPolicy, Weights, extras_layout
from corral.policy.parameters import NetworkLoader
from corral.policy.spec import PolicySpec

NOBODY = -1
"""As a seat's player: these policies leave it alone."""
MATCHUP = "lineup"
"""The name under which a fragment records each step's `Matchup`."""
ODDS = "league.odds"
ERA = "league.era"
"""Among the weights of a league: each member's odds [P, 1 + players] of each `guest`, and the present `era` [P]."""


def prefix_of(group: int) -> str:
    """What the names of a group's arrays start with. The first group's are named as a lone agent's."""
    return f"group{group}." if group else ""


def own_arrays(arrays: Arrays, group: int) -> Arrays:
    """One group's part of a game's weights or state, under a lone agent's names."""
    if group == 0:
        return {name: array for name, array in arrays.items() if not name.startswith(("group", "league."))}
    prefix = prefix_of(group)
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


class Matchup(NamedTuple):
    """Who plays a game beside the member that owns it. With all zeros, that member has every seat.

    A *player* is a row of the weights: first come the members, and then any past selves.
    """

    guest: np.ndarray
    """0 for none, or else 1 + the player that has the other sides."""
    side: np.ndarray
    """The owner's."""
    era: np.ndarray
    """The league's when the game began."""

    @classmethod
    def of_table(cls, table: np.ndarray) -> "Matchup":
        return cls(*(table[..., column].astype(np.int64) for column in range(len(cls._fields))))

    def owned_seats(self, game: Game) -> np.ndarray:
        """[..., A] where the owner itself plays. It learns from these seats, and from no others."""
        return (self.guest == 0)[..., None] | (game.side_of_seat == self.side[..., None])


_MATCHUP_WIDTH = len(Matchup._fields)


class AgentPolicies:
    """Chooses the actions of those seats that are to move, each by its group's policy and its player's weights."""

    def __init__(
        self,
        game: Game,
        specs: Sequence[PolicySpec],
        bind: NetworkLoader | None,
        noise_keys: np.ndarray,
        device: str = "cpu",
    ) -> None:
        """`noise_keys` [G] has one for each game."""
        self._game = game
        self._specs = specs
        self._keys = noise.bits(noise_keys, 0, len(game.agents))
        self._policies = [PopulationPolicy(spec, bind, np.zeros(1, int), device=device) for spec in specs]
        self._positions = [spec.positions_in(group._asdict()) for spec, group in self._pairs()]
        widths = [len(group.agents) * spec.memory_width for spec, group in self._pairs()]
        self._memory_columns = [
            slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(widths)])
        ]
        self.memory_width = sum(widths)

    def load(self, weights: Weights) -> None:
        for number, policy in enumerate(self._policies):
            policy.load(own_arrays(weights, number))

    def move(
        self,
        observations: Sequence[np.ndarray],
        players: np.ndarray,
        memory: np.ndarray,
        actions: Sequence[np.ndarray],
        step: int | None,
    ) -> Arrays:
        """Write the movers' actions into `actions`, and return what learning needs of them, [G, seats, ...] by group.

        Args:
            players: [G, A] each seat's row of the weights, or `NOBODY`.
            memory: [G, memory_width], which is advanced in place.
            step: the position of the noise with which actions are drawn. With None, they are the most likely ones.
        """
        status = AgentStatus.within(observations).status
        moves = (status & MOVES).astype(bool) & (players != NOBODY)
        extras = {}
        for number, (spec, group) in enumerate(self._pairs()):
            shape = (len(status), len(group.agents))
            own_memory = memory[:, self._memory_columns[number]].reshape(*shape, spec.memory_width)
            if spec.memory_width:
                own_memory[status[:, group.seats] > MOVES] = 0  # An agent that comes back starts afresh.
            seats = np.nonzero(moves[:, group.seats])
            if not len(seats[0]):
                continue
            own_players = players[:, group.seats][seats]
            order = np.argsort(own_players, kind="stable")
            seats = (seats[0][order], seats[1][order])

            policy = self._policies[number]
            policy.seat(own_players[order], self._keys[:, group.seats][seats], own_memory[seats])
            leaves = observations[group.observations]
            seen = [
                None if position is None else leaves[position][seats] for position in self._positions[number]
            ]
            chosen, recorded = _act(policy, seen, step)
            own_memory[seats] = policy.memory
            for array, values in zip(actions[group.actions], chosen, strict=True):
                array[seats] = values
            for name, values in recorded.items():
                table = extras[prefix_of(number) + name] = np.zeros((*shape, *values.shape[1:]), values.dtype)
                table[seats] = values
        return extras

    def _pairs(self) -> list[tuple[PolicySpec, Group]]:
        return list(zip(self._specs, self._game.groups, strict=True))


def _act(policy: PopulationPolicy, seen: list, step: int | None) -> tuple[list, Arrays]:
    if step is None:
        return policy.choose(seen), {}
    policy.begin(step, 1)
    return policy.act(seen, np.zeros(len(policy.memory), bool), 0)


class GamePolicy:
    """The collector's policy for games that belong to the given members. It draws each game's matchup at its start."""

    def __init__(
        self, game: Game, movers: AgentPolicies, owners: np.ndarray, matchup_keys: np.ndarray
    ) -> None:
        """`owners` [G] indexes the weights."""
        self.memory = np.zeros((len(owners), _MATCHUP_WIDTH + movers.memory_width), np.float32)
        """Each game's matchup, and then its seats' recurrent states. So both outlive a worker, and are in snapshots."""
        self._game = game
        self._movers = movers
        self._owners = owners
        self._matchup_keys = matchup_keys

    def load(self, weights: Weights) -> None:
        self._movers.load(weights)
        self._odds = weights[ODDS][self._owners].cumsum(axis=1) if ODDS in weights else None
        self._eras = weights[ERA][self._owners] if ERA in weights else None

    def begin(self, first_step: int, steps: int) -> None:
        self._first_step = first_step
        self._draws = noise.uniform(self._matchup_keys, first_step, steps, width=2)
        self._players: np.ndarray | None = None

    def act(self, observations: Sequence[np.ndarray], starts: np.ndarray, step: int) -> tuple[list, Arrays]:
        matchups = self.memory[:, :_MATCHUP_WIDTH]
        if starts.any():
            self.memory[starts] = 0
            if self._odds is not None:
                matchups[starts] = self._drawn(step)[starts]
                self._players = None
        if self._players is None:
            matchup = Matchup.of_table(matchups)
            owned = matchup.owned_seats(self._game)
            self._players = np.where(owned, self._owners[:, None], matchup.guest[:, None] - 1)
        actions = self._game.blank_actions(len(starts))
        seats_memory = self.memory[:, _MATCHUP_WIDTH:]
        extras = self._movers.move(
            observations, self._players, seats_memory, actions, self._first_step + step
        )
        return actions, extras | {MATCHUP: matchups}

    def _drawn(self, step: int) -> np.ndarray:
        """[G, 3] the matchups of games that begin at this step."""
        assert self._odds is not None and self._eras is not None
        for_guest, for_side = self._draws[:, step].T
        guest = np.count_nonzero(self._odds < for_guest[:, None] * self._odds[:, -1:], axis=1)
        side = (for_side.astype(float) * len(self._game.sides)).astype(int)
        return np.stack(Matchup(guest, side, self._eras), axis=1)


def game_extras(game: Game, specs: Sequence[PolicySpec]) -> Layout:
    """What `GamePolicy.act` gives beside the actions, for one game and one step."""
    layout: Layout = {MATCHUP: ((_MATCHUP_WIDTH,), "f4")}
    for number, (spec, group) in enumerate(zip(specs, game.groups, strict=True)):
        for name, (shape, dtype) in extras_layout(spec).items():
            layout[prefix_of(number) + name] = ((len(group.agents), *shape), dtype)
    return layout


def game_memory_width(game: Game, specs: Sequence[PolicySpec]) -> int:
    pairs = zip(specs, game.groups, strict=True)
    return _MATCHUP_WIDTH + sum(len(group.agents) * spec.memory_width for spec, group in pairs)
