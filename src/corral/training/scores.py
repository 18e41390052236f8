"""Counts each member's steps and episodes, and keeps its latest results."""

import numpy as np

from corral.acting.fragment import Fragment
from corral.host.shared import Arrays

WINDOW = 32
"""A member's score is the mean over this many of its latest episodes."""

_MOST_INFO_KEYS = 64


class Scores:
    """An episode that a crash cut short is not scored."""

    def __init__(self, members: int, envs: int) -> None:
        self.state: Arrays = {
            "steps": np.zeros(members, np.int64),
            "episodes": np.zeros(members, np.int64),
            **{f"running.{name}": np.zeros((members, envs)) for name in ("return", "length")},
            **{f"recent.{name}": np.full((members, WINDOW), np.nan) for name in ("return", "length")},
        }

    def add(self, fragment: Fragment) -> None:
        members, envs, _ = fragment.reward.shape
        self.state["steps"] += np.count_nonzero(fragment.valid, axis=(1, 2))
        ends = np.nonzero(fragment.ended)
        totals = {
            name: _episode_totals(self.state[f"running.{name}"], values, ends)
            for name, values in (("return", fragment.reward), ("length", fragment.valid))
        }
        if len(ends[0]) == 0:
            return
        # Each member's scored episodes, oldest first, so that the newest stay in its window.
        order = np.lexsort((ends[1], ends[2], ends[0]))
        order = order[fragment.valid[ends][order]]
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
                if f"recent.info/{name}" not in self.state and len(self.state) < _MOST_INFO_KEYS:
                    self.state[f"recent.info/{name}"] = np.full((members, WINDOW), np.nan)
        for name, recent in self._recent().items():
            recent[places] = results.get(name, np.nan)

    def forget_episodes(self) -> None:
        for name in ("return", "length"):
            self.state[f"running.{name}"][:] = 0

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
