"""Counts each member's steps and episodes, and keeps its latest results."""

import numpy as np

from corral.config.population import score_name
from corral.host.data.shared import Arrays
from corral.host.envs.infos import UNSCORED
from corral.learning.episodes import info_columns, unmarked
from corral.learning.fragment import Fragment

WINDOW = 32
"""A member's score is the mean over this many of its latest episodes, or as many as it has envs if that is more."""

_FEWEST_IN_ROUND = 4
LONGEST_USUAL_EPISODE = 30_000
"""Steps. An episode that has lasted longer may never end."""
_MOST_INFO_KEYS = 128
_SUMS = ("count", "sum", "squares")
"""Of the powers 0, 1 and 2 of the scores in a round."""


class Scores:
    """Each member's counts of steps and episodes, and the results of its latest episodes.

    An episode that a crash cut short is not scored, nor is one that another policy began.
    """

    def __init__(self, members: int, envs: int, wanted_key: str = "return", counts_all: bool = True) -> None:
        """The info's `wanted_key` is kept however many others there are.

        Without `counts_all`, as in older runs, nothing looks at more than `WINDOW` episodes.
        """
        self._wanted = score_name(wanted_key)
        self._counts_all = counts_all
        self.first_dropped: str | None = None
        """The first key of the infos for which there was no room."""
        window = max(WINDOW, envs) if counts_all else WINDOW
        self.state: Arrays = {
            "steps": np.zeros(members, np.int64),
            "episodes": np.zeros(members, np.int64),
            "non_finite": np.zeros(members, np.int64),
            "episodes_before_round": np.zeros(members, np.int64),
            "inherited": np.zeros((members, envs), bool),
            **{f"running.{name}": np.zeros((members, envs)) for name in ("return", "length")},
            **{f"recent.{name}": np.full((members, window), np.nan) for name in ("return", "length")},
            **{f"round.{name}": np.zeros(members) for name in _SUMS},
        }

    def add(self, fragment: Fragment) -> None:
        """Count a fragment's steps, and score the episodes that ended in it."""
        envs = fragment.reward.shape[1]
        self.state["steps"] += np.count_nonzero(fragment.valid, axis=(1, 2))
        self.state["non_finite"] += fragment.non_finite.sum(axis=1)
        ends = np.nonzero(fragment.ended)
        totals = {
            name: _episode_totals(self.state[f"running.{name}"], values, ends)
            for name, values in (("return", fragment.reward), ("length", fragment.valid))
        }
        member, env, step = ends
        if len(member) == 0:
            return
        # Each member's scored episodes, oldest first, so that the newest stay in its window.
        order = np.lexsort((env, step, member))
        is_first = np.diff(member * envs + env, prepend=-1) != 0
        counted = fragment.valid[ends] & ~(is_first & self.state["inherited"][member, env])
        counted &= ~self._unsettled()[member]
        self.state["inherited"][member, env] = False
        order = order[counted[order]]
        results = {name: values[order] for name, values in totals.items()}
        member, env, step = (axis[order] for axis in ends)
        columns = {key: values[order] for key, values in fragment.final_columns.items()}
        if fragment.final_infos:
            keys = zip((member * envs + env).tolist(), step.tolist(), strict=True)
            columns = info_columns([fragment.final_infos.get(key, {}) for key in keys])
        results |= {
            f"info/{key}": one for key, one in unmarked(columns)[0].items() if not np.isnan(one).all()
        }
        is_whole = results.pop(f"info/{UNSCORED}", np.zeros(len(member))) != 1
        self._score(member[is_whole], {name: values[is_whole] for name, values in results.items()})

    def _unsettled(self) -> np.ndarray:
        """[P] whether a member with many envs still plays an episode that another policy began.

        Until then only its short episodes have had the time to end, and hundreds of those would rank it last.
        """
        inherited = self.state["inherited"]
        has_many = self._counts_all and inherited.shape[1] > WINDOW
        is_awaited = inherited & (self.state["running.length"] < LONGEST_USUAL_EPISODE) & has_many
        return np.count_nonzero(is_awaited, axis=1) > 0

    def _score(self, member: np.ndarray, results: Arrays) -> None:
        """Take in some episodes' results by name. `member` is in rising order, and each one's are oldest first."""
        members, window = self.state["recent.return"].shape
        rank = np.arange(len(member)) - np.searchsorted(member, member)
        counts = np.bincount(member, minlength=members)
        kept = rank >= counts[member] - window
        places = (member[kept], (self.state["episodes"][member] + rank)[kept] % window)
        self.state["episodes"] += counts
        if len(member):
            for name in results:
                self._make_room_for(name)
        for name, recent in self._recent().items():
            recent[places] = results[name][kept] if name in results else np.nan

        ranked = results.get(self._wanted, np.full(len(member), np.nan))
        is_known = ~np.isnan(ranked)
        with np.errstate(over="ignore"):
            for power, name in enumerate(_SUMS):
                self.state[f"round.{name}"] += np.bincount(
                    member[is_known], ranked[is_known] ** power, members
                )

    def forget_episodes(self, envs: np.ndarray | slice = slice(None)) -> None:
        """Drop the running episodes of all envs, or of those in a mask [P, N]."""
        for name in ("running.return", "running.length", "inherited"):
            self.state[name][envs] = 0

    def forget_member(self, member: int) -> None:
        """Drop a member's results, since another policy has taken its place."""
        self.state["inherited"][member] = self.state["running.length"][member] > 0
        for recent in self._recent().values():
            recent[member] = np.nan
        self._forget_round(member)

    def begin_round(self) -> None:
        self.state["episodes_before_round"][:] = self.state["episodes"]
        self._forget_round(slice(None))

    def awaits_episodes(self, per_env: int) -> np.ndarray:
        """[P] whether a member has yet to finish this many episodes for each env in this round.

        One that plays an episode which may never end is not waited for.
        """
        new = self.state["episodes"] - self.state["episodes_before_round"]
        is_endless = self.state["running.length"].max(axis=1) >= LONGEST_USUAL_EPISODE
        return (new < per_env * self.state["inherited"].shape[1]) & ~is_endless

    def is_newcomer(self) -> np.ndarray:
        """[P] whether a member has played fewer episodes than it has envs. The first to end are its shortest."""
        recent = self.state["recent.return"]
        wanted = min(self.state["inherited"].shape[1], recent.shape[1])
        return np.count_nonzero(~np.isnan(recent), axis=1) < wanted

    def of_round(self) -> tuple[np.ndarray, np.ndarray]:
        """[P] the mean of what members are ranked by, and its standard error. NaN with under two episodes.

        Only this round's episodes count, so that a member is not held to how it played long ago. If those are
        few, some earlier ones are added.
        """
        episodes, window = self.state["episodes"], self.state["recent.return"].shape[1]
        ages = (episodes[:, None] - 1 - np.arange(window)) % window
        wanted = np.maximum(episodes - self.state["episodes_before_round"], _FEWEST_IN_ROUND)
        values = np.where(ages < wanted[:, None], self._recent().get(self._wanted, np.nan), np.nan)
        count = np.count_nonzero(~np.isnan(values), axis=1)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            mean = np.where(count > 1, np.nansum(values, axis=1) / count, np.nan)
            squares = np.nansum((values - mean[:, None]) ** 2, axis=1)
            if self._counts_all:
                all_count, all_sum, all_squares = (self.state[f"round.{name}"] for name in _SUMS)
                has_more = all_count > window
                count = np.where(has_more, all_count, count)
                mean = np.where(has_more, all_sum / all_count, mean)
                squares = np.where(has_more, np.maximum(all_squares - all_sum * mean, 0), squares)
            return mean, np.sqrt(squares / (count * (count - 1)))

    def means(self) -> Arrays:
        """[P] by name: `return`, `length` and `info/<key>`. NaN where there is no episode yet."""
        with np.errstate(invalid="ignore"):
            return {
                name: np.nansum(recent, axis=1) / np.count_nonzero(~np.isnan(recent), axis=1)
                for name, recent in self._recent().items()
            }

    def _make_room_for(self, name: str) -> None:
        """Keep a window of this result from now on, unless there are too many already."""
        if f"recent.{name}" in self.state:
            return
        if len(self.state) < _MOST_INFO_KEYS or name == self._wanted:
            self.state[f"recent.{name}"] = np.full(self.state["recent.return"].shape, np.nan)
        elif self.first_dropped is None:
            self.first_dropped = name

    def _forget_round(self, members: int | slice) -> None:
        for name in _SUMS:
            self.state[f"round.{name}"][members] = 0

    def _recent(self) -> Arrays:
        return {
            key.removeprefix("recent."): array
            for key, array in self.state.items()
            if key.startswith("recent.")
        }


def _episode_totals(running: np.ndarray, values: np.ndarray, ends: tuple[np.ndarray, ...]) -> np.ndarray:
    """The sum of `values` [P, N, T] over each episode that `ends`. `running` [P, N] carries the unfinished ones."""
    member, env, _ = ends
    sums = running[..., None] + values.cumsum(axis=-1)
    at_ends = sums[ends]
    rows = member * running.shape[1] + env
    follows = np.diff(rows, prepend=-1) == 0
    is_last = np.diff(rows, append=-1) != 0
    running[:] = sums[..., -1]
    running[member[is_last], env[is_last]] -= at_ends[is_last]
    return at_ends - np.where(follows, np.roll(at_ends, 1), 0)
