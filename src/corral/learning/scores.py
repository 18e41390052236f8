"""Counts each member's steps and episodes, and keeps its latest results."""

import numpy as np

from corral.config.population import score_name
from corral.data.shared import Arrays
from corral.host.infos.info_numbers import name_of
from corral.host.infos.packing import FAILED, SUSPECT, UNSCORED
from corral.learning.episodes import false_if_missing, info_columns, mean_and_count, unmarked
from corral.learning.fragment import Fragment

WINDOW = 32
"""A member's score is the mean over this many of its latest episodes, or as many as it has envs if that is more."""

_FEWEST_IN_ROUND = 4
LONGEST_USUAL_EPISODE = 30_000
"""Steps. An episode that has lasted longer may never end."""
_MOST_RESULTS = 120
_SUMS = ("count", "sum", "squares")
"""Of the powers 0, 1 and 2 of the scores in a round."""
_ROUND = (*_SUMS, "whole", "failed")


class Scores:
    """Each member's counts of steps and episodes, and the results of its latest episodes.

    An episode that a NaN, an infinity or its env's crash cut short has failed. It has no info, and for the return and
    for what members are ranked by it counts as the worst of all members' latest episodes. One that another env's
    crash cut short is not scored, nor is one that another policy began.
    """

    def __init__(self, members: int, envs: int, wanted_key: str = "return", sign: float = 1) -> None:
        """Members are ranked by `wanted_key` times `sign`. That key is kept however many others there are."""
        self._wanted = score_name(name_of(wanted_key))
        self._sign = sign
        self.first_dropped: str | None = None
        """The first key of the infos for which there was no room."""
        window = max(WINDOW, envs)
        self.state: Arrays = {
            "steps": np.zeros(members, np.int64),
            "episodes": np.zeros(members, np.int64),
            "failed_episodes": np.zeros(members, np.int64),
            "non_finite": np.zeros(members, np.int64),
            "episodes_before_round": np.zeros(members, np.int64),
            "inherited": np.zeros((members, envs), bool),
            **{f"running.{name}": np.zeros((members, envs)) for name in ("return", "length")},
            **{f"recent.{name}": np.full((members, window), np.nan) for name in ("return", "length")},
            **{f"round.{name}": np.zeros(members) for name in _ROUND},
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
        columns, flags = unmarked({**fragment.final_columns, **_columns_at(fragment, ends)})
        is_unscored, failed, is_suspect = (
            columns.pop(mark, np.zeros(len(member))) == 1 for mark in (UNSCORED, FAILED, SUSPECT)
        )
        if is_suspect.any():
            failed |= _worst_of_each_crash(is_suspect, member, step, totals["return"])
        is_first = np.diff(member * envs + env, prepend=-1) != 0
        counted = (fragment.valid[ends] | failed) & ~(is_first & self.state["inherited"][member, env])
        counted &= ~self._unsettled()[member] & ~is_unscored
        self.state["inherited"][member, env] = False
        # Each member's scored episodes, oldest first, so that the newest stay in its window.
        order = np.lexsort((env, step, member))
        order = order[counted[order]]
        failed = failed[order]
        results = {name: values[order] for name, values in totals.items()}
        if failed.any():
            results["failed"] = failed.astype(float)
        for key, values in columns.items():
            values = np.where(failed, np.nan, values[order])
            if not np.isnan(values).all():
                results[f"info/{key}"] = values
        self._score(member[order], results, failed)
        for name in (f"info/{key}" for key in sorted(flags)):
            if f"recent.{name}" in self.state and f"flag.{name}" not in self.state:
                self.state[f"flag.{name}"] = np.ones(len(self.state["steps"]), bool)

    def add_crash(self, envs: np.ndarray) -> None:
        """Charge a crash that is in no fragment. It cut the running episodes of a mask [P, N]."""
        member = np.flatnonzero(envs.any(axis=1))
        env = np.where(envs, self.state["running.return"], np.inf)[member].argmin(axis=1)
        results = {name: self.state[f"running.{name}"][member, env] for name in ("return", "length")}
        self._score(member, results | {"failed": np.ones(len(member))}, np.ones(len(member), bool))

    def _unsettled(self) -> np.ndarray:
        """[P] whether a member with many envs still plays an episode that another policy began.

        Until then only its short episodes have had the time to end, and hundreds of those would rank it last.
        """
        inherited = self.state["inherited"]
        has_many = inherited.shape[1] > WINDOW
        is_awaited = inherited & (self.state["running.length"] < LONGEST_USUAL_EPISODE) & has_many
        return np.count_nonzero(is_awaited, axis=1) > 0

    def _score(self, member: np.ndarray, results: Arrays, failed: np.ndarray) -> None:
        """Take in some episodes' results by name. `member` is in rising order, and each one's are oldest first."""
        members, window = self.state["recent.return"].shape
        rank = np.arange(len(member)) - np.searchsorted(member, member)
        counts = np.bincount(member, minlength=members)
        kept = rank >= counts[member] - window
        places = (member[kept], (self._played()[member] + rank)[kept] % window)
        failures = np.bincount(member[failed], minlength=members)
        for total, in_round, new in (
            ("episodes", "whole", counts - failures),
            ("failed_episodes", "failed", failures),
        ):
            self.state[total] += new
            self.state[f"round.{in_round}"] += new
        if len(member):
            for name in results:
                self._make_room_for(name)
        for name, recent in self._recent().items():
            recent[places] = results[name][kept] if name in results else np.nan

        ranked = results.get(self._wanted, np.full(len(member), np.nan))
        is_known = ~np.isnan(ranked) & ~failed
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
        self.state["episodes_before_round"][:] = self._played()
        self._forget_round(slice(None))

    def awaits_episodes(self, per_env: int) -> np.ndarray:
        """[P] whether a member has yet to finish this many episodes for each env in this round.

        One that plays an episode which may never end is not waited for.
        """
        new = self._played() - self.state["episodes_before_round"]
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
        window = self.state["recent.return"].shape[1]
        wanted = np.maximum(self._played() - self.state["episodes_before_round"], _FEWEST_IN_ROUND)
        values = np.where(self._ages() < wanted[:, None], self._scored(self._wanted), np.nan)
        count = np.count_nonzero(~np.isnan(values), axis=1)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            mean = np.where(count > 1, np.nansum(values, axis=1) / count, np.nan)
            squares = np.nansum((values - mean[:, None]) ** 2, axis=1)
            all_count, all_sum, all_squares = self._sums_of_round()
            has_more = (all_count > window) & self._has_whole_episode()
            count = np.where(has_more, all_count, count)
            mean = np.where(has_more, all_sum / all_count, mean)
            squares = np.where(has_more, np.maximum(all_squares - all_sum * mean, 0), squares)
            return mean, np.sqrt(squares / (count * (count - 1)))

    def mean_of(self, key: str) -> np.ndarray:
        """[P] the recent mean of the return, or of a key of the infos. NaN where no episode has it."""
        return mean_and_count(self._scored(score_name(name_of(key))))[0]

    def mean_of_latest(self, key: str, episodes: int) -> np.ndarray:
        """[P] the same over just that many of the latest episodes."""
        values = self._scored(score_name(name_of(key)))
        return mean_and_count(np.where(self._ages() < episodes, values, np.nan))[0]

    def failures(self) -> tuple[np.ndarray, np.ndarray]:
        """[P] how many of the latest episodes failed, and how many those are."""
        return self._failed().sum(axis=1), self._is_played().sum(axis=1)

    def error(self, key: str) -> np.ndarray:
        """[P] the standard error of `mean_of`. NaN with under two episodes."""
        values = self._scored(score_name(name_of(key)))
        mean, count = mean_and_count(values)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            return np.sqrt(np.nansum((values - mean[:, None]) ** 2, axis=1) / (count * (count - 1)))

    def info_keys(self) -> list[str]:
        return [name.removeprefix("info/") for name in self._recent() if name.startswith("info/")]

    def means(self) -> Arrays:
        """[P] by name: `return`, `length` and `info/<key>`. NaN where there is no episode yet."""
        names = [name for name in dict.fromkeys([*self._recent(), self._wanted]) if name != "failed"]
        return {name: mean_and_count(self._values(name))[0] for name in names} | {
            "return": self.mean_of("return")
        }

    def columns(self) -> Arrays:
        """[P] by name, for a row of metrics."""
        columns = {name if "/" in name else f"{name}_mean": means for name, means in self.means().items()}
        _, episodes = self.failures()
        for key in self.info_keys():
            count = (~np.isnan(self._values(f"info/{key}"))).sum(axis=1)
            if (count < episodes).any():
                columns[f"info_count/{key}"] = count
        columns |= {"episodes": self.state["episodes"], "transitions": self.state["steps"]}
        return columns | {
            name: self.state[name] for name in ("non_finite", "failed_episodes") if self.state[name].any()
        }

    def _values(self, name: str) -> np.ndarray:
        """[P, window] a result of the latest episodes. NaN where there is none."""
        values = self.state.get(f"recent.{name}")
        if values is None:
            values = np.full(self.state["recent.return"].shape, np.nan)
        return (
            np.where(self._is_played(), false_if_missing(values), np.nan) if self._is_flag(name) else values
        )

    def _scored(self, name: str) -> np.ndarray:
        """The same, with the worst value for the episodes that failed. A member with no others has no score."""
        if "recent.failed" not in self.state:
            return self._values(name)
        values = np.where(self._failed(), self._worst(name), self._values(name))
        return np.where(self._has_whole_episode()[:, None], values, np.nan)

    def _worst(self, name: str) -> float:
        sign = self._sign if name == self._wanted else 1
        return float(sign * np.fmin.reduce(sign * self._values(name), axis=None))

    def _sums_of_round(self) -> list[np.ndarray]:
        """`_SUMS` of what members are ranked by, with missing flags and failures as `_scored` has them."""
        sums = [self.state[f"round.{name}"] for name in _SUMS]
        if self._is_flag(self._wanted):
            sums[0] = np.maximum(sums[0], self.state["round.whole"])
        failures, worst = self.state["round.failed"], np.float64(self._worst(self._wanted))
        return [
            np.where(failures > 0, total + failures * worst**power, total) for power, total in enumerate(sums)
        ]

    def _is_flag(self, name: str) -> bool:
        """What members are ranked by passes for one until some episode has it."""
        return f"flag.{name}" in self.state or (name == self._wanted and f"recent.{name}" not in self.state)

    def _played(self) -> np.ndarray:
        return self.state["episodes"] + self.state["failed_episodes"]

    def _ages(self) -> np.ndarray:
        """[P, window] how many episodes have ended since each of the latest."""
        window = self.state["recent.return"].shape[1]
        return (self._played()[:, None] - 1 - np.arange(window)) % window

    def _is_played(self) -> np.ndarray:
        return ~np.isnan(self.state["recent.return"])

    def _failed(self) -> np.ndarray:
        return self._values("failed") == 1

    def _has_whole_episode(self) -> np.ndarray:
        return np.asarray((self._is_played() & ~self._failed()).any(axis=1))

    def _make_room_for(self, name: str) -> None:
        """Keep a window of this result from now on, unless there are too many already."""
        if f"recent.{name}" in self.state:
            return
        if name in (self._wanted, "failed") or len(self._recent()) < _MOST_RESULTS:
            self.state[f"recent.{name}"] = np.full(self.state["recent.return"].shape, np.nan)
        elif self.first_dropped is None:
            self.first_dropped = name

    def _forget_round(self, members: int | slice) -> None:
        for name in _ROUND:
            self.state[f"round.{name}"][members] = 0

    def _recent(self) -> Arrays:
        return {
            key.removeprefix("recent."): array
            for key, array in self.state.items()
            if key.startswith("recent.")
        }


def flags_in(state: Arrays) -> list[str]:
    """The keys of the infos that have shown themselves to be flags, by the `state` of some `Scores`."""
    return [name.removeprefix("flag.info/") for name in state if name.startswith("flag.info/")]


def _columns_at(fragment: Fragment, ends: tuple[np.ndarray, ...]) -> Arrays:
    if not fragment.final_infos:
        return {}
    member, env, step = ends
    keys = zip((member * fragment.reward.shape[1] + env).tolist(), step.tolist(), strict=True)
    return info_columns([fragment.final_infos.get(key, {}) for key in keys])


def _worst_of_each_crash(
    is_suspect: np.ndarray, member: np.ndarray, step: np.ndarray, earned: np.ndarray
) -> np.ndarray:
    """One episode caused a crash, and not all that it cut. So each member is charged one: the one that earned least."""
    suspects = np.flatnonzero(is_suspect)
    suspects = suspects[np.argsort(earned[suspects], kind="stable")]
    _, first = np.unique(np.stack([member[suspects], step[suspects]]), axis=1, return_index=True)
    return np.isin(np.arange(len(member)), suspects[first])


def _episode_totals(running: np.ndarray, values: np.ndarray, ends: tuple[np.ndarray, ...]) -> np.ndarray:
    """The sum of `values` [P, N, T] over each episode that `ends`. `running` [P, N] carries the unfinished ones."""
    member, env, _ = ends
    sums = running[..., None] + values.cumsum(axis=-1)
    at_ends = sums[ends]
    running[:] = sums[..., -1]
    if len(member) == 0:
        return at_ends
    rows = member * running.shape[1] + env
    follows = rows[1:] == rows[:-1]
    is_last = np.append(~follows, True)
    running[member[is_last], env[is_last]] -= at_ends[is_last]
    at_ends[1:] -= np.where(follows, at_ends[:-1], 0)
    return at_ends
