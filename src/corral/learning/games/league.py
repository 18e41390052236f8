"""Self-play's league: who meets whom, how that went, and the frozen past selves.

Its *players* are the P members, and after them K places for past selves.
"""

from typing import Any

import numpy as np

from corral.data.games import Game
from corral.data.shared import Arrays
from corral.devices.memory_account import Need, Use
from corral.learning.fragment import Fragment
from corral.learning.games import ratings
from corral.learning.games.moves import GameOutcomes
from corral.policy.acting import Weights
from corral.policy.noise import Stream, generator_at
from corral.policy.seats import ERA, ODDS

PREFIX = "league."
RATING = "rating"
"""The one array of its state that a copy of a member takes along."""
UPDATES_BETWEEN_FREEZES = 10

_FROZEN = f"{PREFIX}frozen."
_MIRROR_SHARE = 0.5
"""Of a member's games, those in which it has every seat, and so learns from all of them."""
_LEAST_WEIGHT = 0.02
"""Even an opponent that always loses is met now and then, so that it is not forgotten how to beat it."""
_REMEMBERED_GAMES = 500
"""A result fades by 1/e over this many further games of its member, which has changed meanwhile."""


def needs(members: int, past_selves: int, policy_bytes: int) -> list[Need]:
    """The memory of a league, for one group's policy."""
    results_bytes = 2 * 8 * members * (members + past_selves)
    purpose, fix = f"A league with {past_selves:,} past selves", "Lower past_selves or population."
    return [
        Need(purpose, Use.STATE, past_selves * policy_bytes + results_bytes, fix),
        Need(purpose, Use.ACTING, past_selves * policy_bytes, fix),
    ]


class League:
    def __init__(self, game: Game, weights: Weights, past_selves: int, seed: int) -> None:
        """`weights` are the members' first."""
        self._game = game
        self._seed = seed
        self._members = members = len(weights["parameters"])
        players = members + past_selves
        self._ratings = np.zeros(members)
        self._errors = np.full(members, np.inf)
        self._past_ratings = np.zeros(past_selves)
        self._origins = np.full((past_selves, 2), -1)
        """Each past self's member and step, or -1 for an empty place."""
        self._points = np.zeros((members, players))
        self._games = np.zeros((members, players))
        """In the games that each member owns."""
        self._era = np.zeros(1, np.int64)
        """How often a player has been replaced."""
        self._since = np.zeros(players, np.int64)
        """The era from which each player has had its place. A game from before then was another's."""
        self._frozen = {
            name: np.zeros((past_selves, *one.shape[1:]), one.dtype) for name, one in weights.items()
        }
        own = ("errors", "past_ratings", "origins", "points", "games", "era", "since")
        self.state: Arrays = {
            RATING: self._ratings,
            **{PREFIX + name: getattr(self, f"_{name}") for name in own},
        }
        self.state |= {_FROZEN + name: array for name, array in self._frozen.items()}
        self.begin_with(weights)

    def begin_with(self, weights: Weights) -> None:
        """The untrained first member is the first past self, and its rating of 0 fixes the scale."""
        self._freeze(0, weights, member=0, step=0)

    def seated(self, weights: Weights) -> Weights:
        """The members' weights, then the past selves', and all that decides who meets whom."""
        players = {name: np.concatenate([own, self._frozen[name]]) for name, own in weights.items()}
        return players | {ODDS: self._odds(), ERA: self._era.repeat(self._members)}

    def standings(self) -> tuple[np.ndarray, np.ndarray]:
        """[P] the members' ratings and their standard errors. NaN for one that has had no rated game."""
        is_rated = self._both_ways()[1].any(axis=1)
        return np.where(is_rated, self._ratings, np.nan), np.where(is_rated, self._errors, np.nan)

    def record(self, games: Fragment, outcomes: GameOutcomes) -> None:
        """Rate the games that two players have played from start to end."""
        ends = np.nonzero(games.ended & ~outcomes.is_cut & (outcomes.matchup.guest > 0))
        guest, side, era = (column[ends] for column in outcomes.matchup)
        owner, opponent = ends[0], guest - 1
        is_whole = era >= np.maximum(self._since[owner], self._since[opponent])
        if not is_whole.any():
            return
        points = self._game.outcome(outcomes.standing.earned[ends], side)[is_whole]
        pairs = (owner[is_whole], opponent[is_whole])
        fading = np.exp(-np.bincount(pairs[0], minlength=self._members) / _REMEMBERED_GAMES)[:, None]
        for table, values in ((self._points, points), (self._games, 1)):
            table *= fading
            np.add.at(table, pairs, values)
        self._ratings[:], self._errors[:] = ratings.fitted(
            self._ratings, self._past_ratings, *self._both_ways()
        )

    def freeze_if_due(self, updates: int, step: int, weights: Weights, diverged: np.ndarray) -> None:
        """Add the best member to the past selves. Once all places are taken, it gets a random one."""
        if updates % UPDATES_BETWEEN_FREEZES or diverged.all():
            return
        empty = np.flatnonzero(self._origins[:, 0] < 0)
        place = (
            empty[0]
            if len(empty)
            else generator_at(self._seed, Stream.LEAGUE, updates).integers(len(self._origins))
        )
        self._freeze(int(place), weights, int(np.where(diverged, -np.inf, self._ratings).argmax()), step)

    def forget_player(self, player: int) -> None:
        """Another has taken its place."""
        for table in (self._points, self._games):
            table[:, player] = table[player : player + 1] = 0
        self._era += 1
        self._since[player] = self._era[0]

    def table(self) -> dict[str, Any]:
        """For the report: the `players`, and each member's recent `points` and `games` against each."""
        points, games = self._both_ways()
        past = [place for place in np.argsort(-self._origins[:, 1]).tolist() if self._origins[place, 0] >= 0]
        players = [
            {"member": one, "step": None, "rating": self._ratings[one]} for one in range(self._members)
        ]
        for place in past:
            member, step = self._origins[place].tolist()
            players.append({"member": member, "step": step, "rating": self._past_ratings[place]})
        columns = [*range(self._members), *(self._members + place for place in past)]
        return {
            "players": players,
            "points": points[:, columns].round(2),
            "games": games[:, columns].round(2),
        }

    def _freeze(self, place: int, weights: Weights, member: int, step: int) -> None:
        for name, frozen in self._frozen.items():
            frozen[place] = weights[name][member]
        self._past_ratings[place] = self._ratings[member]
        self._origins[place] = member, step
        self.forget_player(self._members + place)

    def _both_ways(self) -> tuple[np.ndarray, np.ndarray]:
        """[P, P + K] the members' points and games, with those in which they were guests."""
        points, games = self._points.copy(), self._games.copy()
        among = np.s_[:, : self._members]
        points[among] += (self._games[among] - self._points[among]).T
        games[among] += self._games[among].T
        return points, games

    def _odds(self) -> np.ndarray:
        """[P, 1 + P + K] of no guest, and of each player: by the square of the share of points lost to it."""
        points, games = self._both_ways()
        share = (points + 1) / (games + 2)
        weights = (1 - share) ** 2 + _LEAST_WEIGHT
        weights[:, self._members :] *= self._origins[:, 0] >= 0
        np.fill_diagonal(weights, 0)
        weights *= (1 - _MIRROR_SHARE) / weights.sum(axis=1, keepdims=True)
        return np.concatenate([np.full((self._members, 1), _MIRROR_SHARE), weights], axis=1)
