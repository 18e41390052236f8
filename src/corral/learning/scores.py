"""Counts each member's steps and episodes, and keeps its latest results."""

import numpy as np

from corral.config.population import score_name
from corral.host.data.shared import Arrays
from corral.learning.fragment import Fragment

WINDOW = 32
"""A member's score is the mean over this many of its latest episodes."""

_FEWEST_IN_ROUND = 4
_MOST_INFO_KEYS = 64


class Scores:
    """An episode that a crash cut short is not scored, nor is one that another policy began."""

    def __init__(self, members: int, envs: int, wanted_key: str = "") -> None:
        """The info's `wanted_key` is kept however many others there are."""
        self._wanted = f"info/{wanted_key}"
        self.state: Arrays = {
            "steps": np.zeros(members, np.int64),
            "episodes": np.zeros(members, np.int64),
            "non_finite": np.zeros(members, np.int64),
            "episodes_before_round": np.zeros(members, np.int64),
            "inherited": np.zeros((members, envs), bool),
            **{f"running.{name}": np.zeros((members, envs)) for name in ("return", "length")},
            **{f"recent.{name}": np.full((members, WINDOW), np.nan) for name in ("return", "length")},
        }

    def add(self, fragment: Fragment) -> None:
        members, envs, _ = fragment.reward.shape
        self.state["steps"] += np.count_nonzero(fragment.valid, axis=(1, 2))
        self.state["non_finite"] += fragment.non_finite.sum(axis=1)
        ends = np.nonzero(fragment.ended)
        totals = {
            name: _episode_totals(self.state[f"running.{name}"], values, ends)
            for name, values in (("return", fragment.reward), ("length", fragment.valid))
        }
        if len(ends[0]) == 0:
            return
        # Each member's scored episodes, oldest first, so that the newest stay in its window.
        order = np.lexsort((ends[1], ends[2], ends[0]))
        is_first = np.diff(ends[0] * envs + ends[1], prepend=-1) != 0
        counted = fragment.valid[ends] & ~(is_first & self.state["inherited"][ends[:2]])
        self.state["inherited"][ends[:2]] = False
        order = order[counted[order]]
        member, env, step = (axis[order] for axis in ends)
        rank = np.arange(len(member)) - np.searchsorted(member, member)
        counts = np.bincount(member, minlength=members)
        kept = rank >= counts[member] - WINDOW
        places = (member[kept], (self.state["episodes"][member] + rank)[kept] % WINDOW)
        self.state["episodes"] += counts
        results = {name: values[order][kept] for name, values in totals.items()}
        if fragment.final_infos:
            keys = zip((member * envs + env)[kept].tolist(), step[kept].tolist(), strict=True)
            infos = [fragment.final_infos.get(key, {}) for key in keys]
            for name in sorted({name for info in infos for name in info}):
                results[f"info/{name}"] = np.array([info.get(name, np.nan) for info in infos])
                has_room = len(self.state) < _MOST_INFO_KEYS or f"info/{name}" == self._wanted
                if f"recent.info/{name}" not in self.state and has_room:
                    self.state[f"recent.info/{name}"] = np.full((members, WINDOW), np.nan)
        for name, recent in self._recent().items():
            recent[places] = results.get(name, np.nan)

    def forget_episodes(self) -> None:
        for name in ("running.return", "running.length", "inherited"):
            self.state[name][:] = 0

    def forget_member(self, member: int) -> None:
        """Another policy has taken this member's place."""
        self.state["inherited"][member] = self.state["running.length"][member] > 0
        for recent in self._recent().values():
            recent[member] = np.nan

    def begin_round(self) -> None:
        self.state["episodes_before_round"][:] = self.state["episodes"]

    def of_round(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """[P] the mean of `return` or an info key, and its standard error. NaN with under two episodes.

        Only this round's episodes count, so that a member is not held to how it played long ago. If those are
        few, some earlier ones are added.
        """
        episodes, recent = self.state["episodes"], self._recent().get(score_name(key), np.nan)
        ages = (episodes[:, None] - 1 - np.arange(WINDOW)) % WINDOW
        wanted = np.maximum(episodes - self.state["episodes_before_round"], _FEWEST_IN_ROUND)
        values = np.where(ages < wanted[:, None], recent, np.nan)
        count = np.count_nonzero(~np.isnan(values), axis=1)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            mean = np.where(count > 1, np.nansum(values, axis=1) / count, np.nan)
            squares = np.nansum((values - mean[:, None]) ** 2, axis=1)
            return mean, np.sqrt(squares / (count * (count - 1)))

    def means(self) -> Arrays:
        """[P] by name: `return`, `length` and `info/<key>`. NaN where there is no episode yet."""
        with np.errstate(invalid="ignore"):
            return {
                name: np.nansum(recent, axis=1) / np.count_nonzero(~np.isnan(recent), axis=1)
                for name, recent in self._recent().items()
            }

    def _recent(self) -> Arrays:
        return {key[7:]: array for key, array in self.state.items() if key.startswith("recent.")}


def _episode_totals(running: np.ndarray, values: np.ndarray, ends: tuple[np.ndarray, ...]) -> np.ndarray:
    """The sum of `values` [P, N, T] over each episode that `ends`. `running` [P, N] carries the unfinished ones."""
    sums = running[..., None] + values.cumsum(axis=-1)
    at_ends, rows = sums[ends], ends[0] * running.shape[1] + ends[1]
    follows = np.diff(rows, prepend=-1) == 0
    is_last = np.diff(rows, append=-1) != 0
    running[:] = sums[..., -1]
    running[ends[0][is_last], ends[1][is_last]] -= at_ends[is_last]
    return at_ends - np.where(follows, np.roll(at_ends, 1), 0)
