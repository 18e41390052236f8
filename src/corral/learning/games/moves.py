"""Turns a fragment of games into a fragment of one group's own moves, which reads as a lone agent's would.

A move lasts from an agent's turn to its next turn, or to the end of its episode, and earns all that is paid meanwhile.
So a fragment may end in the middle of one. That move is kept, and becomes the seat's first in the next fragment.

Time is counted in columns here: 0 is the kept move, 1 to T are the steps, and T + 1 is the last observation.
"""

import math
from typing import NamedTuple

import numpy as np

from corral.data import spaces
from corral.data.games import MOVES, TERMINATED, AgentStatus, Game
from corral.data.shared import Arrays, Layout
from corral.learning.fragment import Fragment
from corral.policy.seats import MATCHUP, Matchup, own_arrays


class GameOutcomes(NamedTuple):
    """What each step of a fragment of games led to."""

    standing: AgentStatus
    """[P, N, T, A] after the step: at a game's end, that game's."""
    is_cut: np.ndarray
    """[P, N, T] where a crash or a NaN ended the game, with no result."""
    matchup: Matchup
    """[P, N, T]."""

    @classmethod
    def of(cls, games: Fragment) -> "GameOutcomes":
        ended = games.ended
        following, final = (
            AgentStatus.within(games.observations),
            AgentStatus.within(games.final_observations),
        )
        after = AgentStatus(
            *(np.where(ended[..., None], *pair) for pair in zip(final, _later(following), strict=True))
        )
        # After a NaN the final observation is the last good one, in which somebody was still to move.
        is_cut = ~games.valid | (ended & (after.status & MOVES).any(axis=-1))
        return cls(after, is_cut, Matchup.of_table(games.extras[MATCHUP]))


def _later(standing: AgentStatus) -> list[np.ndarray]:
    return [array[:, :, 1:] for array in standing]


class _Moves(NamedTuple):
    """[n] each, in order of member, game, seat and time."""

    member: np.ndarray
    game: np.ndarray
    seat: np.ndarray
    column: np.ndarray
    """In which it was made."""
    last_column: np.ndarray
    """Of the steps that it lasted through."""
    reward: np.ndarray
    is_over: np.ndarray
    """Whether the seat's next turn or the end of its episode has come, so that the move can be learned from."""
    ends_episode: np.ndarray

    def pick(self, chosen: np.ndarray) -> "_Moves":
        return _Moves(*(array[chosen] for array in self))

    @property
    def seats(self) -> tuple[np.ndarray, ...]:
        return self.member, self.game, self.seat

    def at(self, step: np.ndarray) -> tuple[np.ndarray, ...]:
        """An index into arrays [P, N, T, seats]."""
        return self.member, self.game, step, self.seat


class OwnMoves:
    def __init__(
        self, game: Game, number: int, extras: Layout, shape: tuple[int, int], multiple: int
    ) -> None:
        """For the game's `number`th group, whose policy records `extras`, in `shape` = (P, N) games.

        The fragments that it makes have a `multiple` of so many steps.
        """
        self._game = game
        self._number = number
        self._group = group = game.groups[number]
        self._multiple = multiple
        self._seats = (*shape, len(group.agents))
        self._extras = list(extras)
        leaves = spaces.leaves(group.observation_space)
        forms = {f"obs.{position}": (leaf.shape, leaf.dtype) for position, leaf in enumerate(leaves)}
        forms |= extras | {"reward": ((), "f8"), "exists": ((), "?")}
        self.kept: Arrays = {
            name: np.zeros((*self._seats, *own), dtype) for name, (own, dtype) in forms.items()
        }
        """[P, N, seats, ...] each seat's unfinished move. These arrays are changed in place."""

    def forget(self, members: list[int] | slice = slice(None)) -> None:
        self.kept["exists"][members] = False

    def take(self, games: Fragment, outcomes: GameOutcomes) -> Fragment:
        """The moves that the members made themselves, [P, N * seats, L, ...]: a row for each seat.

        A row has its moves that are over, then the observation that the last of them led to, and then padding.
        """
        moves = self._find(games, outcomes)
        rows = np.ravel_multi_index(moves.seats, self._seats)
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)  # Each move's within its row.
        length = self._multiple * math.ceil((places[moves.is_over].max(initial=0) + 1) / self._multiple)
        members = self._seats[0]

        def as_table(values: np.ndarray, chosen: np.ndarray = moves.is_over) -> np.ndarray:
            table = np.zeros((math.prod(self._seats), length, *values.shape[1:]), values.dtype)
            table[rows[chosen], places[chosen]] = values
            return table.reshape(members, -1, *table.shape[1:])

        shown = self._padded(moves, rows, places, length)
        tables = self._tables(games)
        over = moves.pick(moves.is_over)
        last_step = over.last_column - 1
        is_cut = over.ends_episode & outcomes.is_cut[over.member, over.game, last_step]
        status = self._answers(outcomes.standing.status, over)
        terminated = over.ends_episode & ~is_cut & (status & TERMINATED).astype(bool)
        ends = moves.is_over & moves.ends_episode
        counts = np.bincount(over.member[~is_cut], minlength=members)
        fragment = Fragment(
            observations=[
                self._read(name, tables[name], shown) for name in tables if name.startswith("obs.")
            ],
            final_observations=[as_table(leaf, ends) for leaf in self._finals(games, moves.pick(ends))],
            actions=(),
            extras={name: self._read(name, tables[name], shown)[:, :, :-1] for name in self._extras},
            reward=as_table(np.where(is_cut, 0, over.reward)),
            terminated=as_table(terminated),
            truncated=as_table(over.ends_episode & ~terminated),
            valid=as_table(~is_cut),
            non_finite=games.non_finite.repeat(self._seats[2], axis=1),
            final_infos={},
            final_columns={},
            infos={key: as_table(self._answers(table, over)) for key, table in games.infos.items()},
            version=games.version,
            filled=np.maximum(counts, 1) / (math.prod(self._seats[1:]) * length),
            padding=~as_table(over.is_over),
        )
        self._keep(moves.pick(~moves.is_over & (moves.column <= games.reward.shape[2])), tables)
        return fragment

    def _find(self, games: Fragment, outcomes: GameOutcomes) -> _Moves:
        """Every own move from column 0 on. A turn at the last observation is one too, which is never over."""
        seats = self._group.seats
        steps = games.reward.shape[2]
        is_to_move = (AgentStatus.within(games.observations).status[..., seats] & MOVES).astype(bool)
        is_to_move[:, :, :-1] &= outcomes.matchup.owned_seats(self._game)[..., seats]
        game_has_ended = games.ended | outcomes.is_cut
        has_ended = (outcomes.standing.status[..., seats] > MOVES) | game_has_ended[..., None]
        paid = np.where(outcomes.is_cut[..., None], 0, outcomes.standing.reward[..., seats])

        def columns(first: np.ndarray, by_step: np.ndarray) -> np.ndarray:
            """[P, N, seats, T + 2]."""
            table = np.zeros((*self._seats, steps + 2), by_step.dtype)
            table[..., 0] = first
            table[..., 1 : 1 + by_step.shape[2]] = by_step.swapaxes(2, 3)
            return table

        moves = columns(self.kept["exists"], is_to_move)
        index = np.nonzero(moves)
        *seat, column = index
        next_end = _next_true(columns(np.array(False), has_ended))[index]
        next_move = _next_true(moves)[(*seat, column + 1)]
        ends_episode = next_end < next_move
        last_column = np.minimum(np.where(ends_episode, next_end, next_move - 1), steps)
        rewards = columns(self.kept["reward"], paid)
        sums = rewards.cumsum(axis=-1)
        return _Moves(
            *seat,  # type: ignore[misc]
            column=column,
            last_column=last_column,
            reward=rewards[index] + (sums[(*seat, np.maximum(last_column, column))] - sums[index]),
            is_over=ends_episode | (next_move <= steps + 1),
            ends_episode=ends_episode,
        )

    def _padded(self, moves: _Moves, rows: np.ndarray, places: np.ndarray, length: int) -> _Moves:
        """[P, N * seats, L + 1] the move to show at each place.

        Where a row has run out, others of the member's are repeated, so that the normaliser sees only real ones.
        """
        members = self._seats[0]
        size = math.prod(self._seats[1:]) * (length + 1)
        counts = np.bincount(moves.member, minlength=members)[:, None]
        firsts = counts.cumsum(axis=0) - counts
        chosen = np.where(counts > 0, firsts + np.arange(size) % np.maximum(counts, 1), len(rows))
        chosen.reshape(-1, length + 1)[rows, places] = np.arange(len(rows))
        # The blank is for a member with no move at all, which learns nothing from this fragment.
        with_blank = _Moves(*(np.append(array, array.dtype.type(0)) for array in moves))
        return with_blank.pick(chosen.reshape(members, -1, length + 1))

    def _tables(self, games: Fragment) -> Arrays:
        """[P, N, T or T + 1, seats, ...] by the names of what is kept."""
        leaves = games.observations[self._group.observations]
        extras = own_arrays(games.extras, self._number)
        return {f"obs.{position}": leaf for position, leaf in enumerate(leaves)} | {
            name: extras[name] for name in self._extras
        }

    def _read(self, name: str, table: np.ndarray, moves: _Moves) -> np.ndarray:
        """What stood in a table when these moves were made. For those in column 0, that has been kept."""
        values = table[moves.at(np.clip(moves.column - 1, 0, table.shape[2] - 1))]
        was_kept = moves.column == 0
        values[was_kept] = self.kept[name][moves.pick(was_kept).seats]
        return values

    def _answers(self, table: np.ndarray, over: _Moves) -> np.ndarray:
        """For moves that are over, what a table [P, N, T, all seats] has at the step in which each ended."""
        return table[..., self._group.seats][over.at(over.last_column - 1)]

    def _finals(self, games: Fragment, moves: _Moves) -> list[np.ndarray]:
        """The last observations of the episodes that these moves ended. An agent's may end before its game."""
        step = moves.last_column - 1
        with_game = games.ended[moves.member, moves.game, step]
        finals = []
        own = self._group.observations
        for leaf, final in zip(games.observations[own], games.final_observations[own], strict=True):
            values = leaf[moves.at(step + 1)]
            values[with_game] = final[moves.at(step)][with_game]
            finals.append(values)
        return finals

    def _keep(self, unfinished: _Moves, tables: Arrays) -> None:
        for name, table in tables.items():
            self.kept[name][unfinished.seats] = self._read(name, table, unfinished)
        self.kept["reward"][unfinished.seats] = unfinished.reward
        self.forget()
        self.kept["exists"][unfinished.seats] = True


def _next_true(table: np.ndarray) -> np.ndarray:
    """For each column of the last axis and one more, the first from there on that is true, or else the width."""
    width = table.shape[-1]
    own = np.full((*table.shape[:-1], width + 1), width)
    own[..., :-1] = np.where(table, np.arange(width), width)
    return np.minimum.accumulate(own[..., ::-1], axis=-1)[..., ::-1]
