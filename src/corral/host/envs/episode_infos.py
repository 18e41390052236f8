"""Sums up the numbers in an episode's infos, as `info_metrics` asks, and puts the results in its last info."""

from __future__ import annotations

import fnmatch
import math
import numbers
from collections.abc import Mapping
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from ..data.tensors import is_tensor, library_of, like, loaded_torch, sent_to, to_numpy
from . import batch_infos
from .adapters.layers import Layer
from .adapters.vector import NEXT_STEP
from .infos import as_float

Say = Callable[..., None]
"""Takes a notice's text, and an example of what the env gave."""

_NO_NUMBER = "info_metrics matches {!r}, which is not one number for each env, so it is not logged."
_NO_KEY = "info_metrics has {!r}, but no info of a first episode had such a key. If it is rare, all is well."
_MOST_KEYS_NAMED = 20


class Rules:
    """Decides which keys of the infos are wanted, and names those that cannot be had."""

    def __init__(self, rules: Sequence[Sequence[str]], say: Say) -> None:
        """Each rule is a pattern of keys and a summary. The first that matches a key holds for it."""
        self._rules = rules
        self._say = say
        self.summaries: dict[str, str | None] = {}
        """For each key so far, with None for one that is not wanted."""
        self.counted = [key for key, summary in rules if summary == "sum" and not set(key) & set("*?[")]
        """The keys whose sum is 0 in an episode that never has them."""
        self.has_checked = False

    def wanted(self, info: Mapping, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
        """Each wanted key, its value and Gymnasium's mask for it, or None. Nested keys are joined by a slash."""
        for key, value in info.items():
            if not batch_infos.is_entry(key, info):
                continue
            name = f"{prefix}{key}"
            if isinstance(value, Mapping):
                yield from self.wanted(value, f"{name}/")
                continue
            if name not in self.summaries:
                matching = (summary for pattern, summary in self._rules if _matches(name, pattern))
                self.summaries[name] = next(matching, None)
            if self.summaries[name]:
                yield name, value, info.get(f"_{key}")

    def refuse(self, name: str, value: Any) -> None:
        shape = getattr(value, "shape", None)
        self._say(
            _NO_NUMBER.format(name), f"the shape {tuple(shape)}" if shape else f"a {type(value).__name__}"
        )

    def check_patterns(self) -> None:
        """Call it once an episode has ended."""
        self.has_checked = True
        keys = ", ".join(list(self.summaries)[:_MOST_KEYS_NAMED])
        for pattern, _ in self._rules:
            if not any(_matches(name, pattern) for name in self.summaries):
                self._say(_NO_KEY.format(pattern), f"the keys {keys}" if keys else "empty infos")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


_COMBINE: dict[str, Callable[[float, float], float]] = {
    "last": lambda _, new: new,
    "sum": float.__add__,
    "mean": float.__add__,
    "max": max,
    "min": min,
}


class EpisodeInfos:
    """Takes the place of one env's `step` and `reset`. A step that lacks a key, or has NaN there, does not count."""

    def __init__(self, env: Any, rules: Rules) -> None:
        self._step = env.step
        self._reset = env.reset
        self._rules = rules
        self._totals: dict[str, float] = {}
        self._counts: dict[str, int] = {}
        env.step = self.step
        env.reset = self.reset

    def reset(self, **arguments: Any) -> Any:
        self._totals.clear()
        self._counts.clear()
        return self._reset(**arguments)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._step(action)
        if isinstance(info, Mapping):
            self._add(info)
            if terminated or truncated:
                info = {**info, **self._results()}
        return observation, reward, terminated, truncated, info

    def _add(self, info: Mapping) -> None:
        for name, value, _ in self._rules.wanted(info):
            number = _one_number(value)
            if number is None:
                self._rules.refuse(name, value)
            elif not math.isnan(number):
                combine = _COMBINE[str(self._rules.summaries[name])]
                self._totals[name] = combine(self._totals[name], number) if name in self._totals else number
                self._counts[name] = self._counts.get(name, 0) + 1

    def _results(self) -> dict[str, float]:
        if not self._rules.has_checked:
            self._rules.check_patterns()
        results = dict.fromkeys(self._rules.counted, 0.0)
        for name, total in self._totals.items():
            results[name] = total / self._counts[name] if self._rules.summaries[name] == "mean" else total
        return results


def _one_number(value: Any) -> float | None:
    if isinstance(value, numbers.Real):
        return as_float(value)
    if not hasattr(value, "shape"):
        return None
    array = to_numpy(value)
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None


class BatchEpisodeInfos(Layer):
    """The same for a batched simulator, on its device.

    Every step's info has the results so far, since the host may end an episode that the simulator does not.
    """

    def __init__(self, inner: Any, rules: Sequence[Sequence[str]]) -> None:
        super().__init__(inner)
        self._rules = Rules(rules, inner.say)
        self._totals: dict[str, Any] = {}
        self._counts: dict[str, Any] = {}
        """[rows] by key."""
        self._restarting: Any = None
        """[rows] whose next step is only a reset."""

    def reset(self, seed: int | None, options: Any) -> Any:
        self._forget(np.ones(self.rows, bool))
        self._restarting = None
        return self._inner.reset(seed, options)

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        self._forget(mask)
        if self._restarting is not None:
            self._restarting = self._restarting & ~_beside(self._restarting, mask)
        return self._inner.reset_rows(mask, options)

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, info = self._inner.step(actions)
        ended = ((terminated != 0) | (truncated != 0)).reshape(-1)
        ended = ended if is_tensor(ended) else to_numpy(ended)
        final_info = info.get("final_info")
        if final_info is not None and not isinstance(final_info, Mapping):
            final_info = self._as_columns(final_info)
        columns = self._columns(info, ended)
        if final_info is not None:
            columns = _overlaid(columns, self._columns(final_info, ended), ended)
        for name, column in columns.items():
            self._add(name, column)
        if not self._rules.has_checked and ended.any():
            self._rules.check_patterns()

        results = self._results(ended)
        info = _with_results(info, results)
        if final_info is not None:
            info["final_info"] = _with_results(final_info, results)
        self._forget(ended)
        self._restarting = ended if self._inner.autoreset == NEXT_STEP else None
        return observation, reward, terminated, truncated, info

    def _as_columns(self, infos: Any) -> dict[str, np.ndarray]:
        """Of one info for each row, or None, as Gymnasium's vector envs gave their last ones before 1.0."""
        flat = [
            {**one, **{name: value for name, value, _ in self._rules.wanted(one)}} if one else {}
            for one in infos
        ]
        names = dict.fromkeys(name for one in flat for name in one if _one_number(one[name]) is not None)
        return {name: np.array([_one_number(one.get(name)) for one in flat], float) for name in names}

    def _columns(self, info: Mapping, template: Any) -> dict[str, Any]:
        """[rows] the wanted numbers, where `template` is. NaN where a row has none."""
        library = library_of(template)
        columns = {}
        for name, value, mask in self._rules.wanted(info):
            values = value if is_tensor(value) else np.asarray(value if _may_be_numbers(value) else None)
            is_numeric = is_tensor(values) or values.dtype.kind in "biuf"
            if not is_numeric or tuple(values.shape) not in ((), (self.rows,), (self.rows, 1)):
                self._rules.refuse(name, value)
                continue
            column = _filled(template, 0.0) + _beside(template, values).reshape(-1)
            columns[name] = (
                column if mask is None else library.where(_beside(template, mask) != 0, column, np.nan)
            )
        return columns

    def _add(self, name: str, column: Any) -> None:
        library = library_of(column)
        if name not in self._totals:
            self._totals[name] = _filled(column, np.nan)
            self._counts[name] = _filled(column, 0.0)
        total, summary = self._totals[name], self._rules.summaries[name]
        counts = ~library.isnan(column)
        if self._restarting is not None:
            counts = counts & ~self._restarting
        if summary in ("sum", "mean"):
            column = library.where(library.isnan(total), column, total + column)
        elif summary != "last":
            column = (library.fmax if summary == "max" else library.fmin)(total, column)
        self._totals[name] = library.where(counts, column, total)
        self._counts[name] = self._counts[name] + counts

    def _results(self, template: Any) -> dict[str, Any]:
        results = {
            name: total / self._counts[name].clip(1) if self._rules.summaries[name] == "mean" else total
            for name, total in self._totals.items()
        }
        for name in self._rules.counted:
            results[name] = library_of(template).nan_to_num(results.get(name, _filled(template, 0.0)))
        return results

    def _forget(self, mask: Any) -> None:
        for name, total in self._totals.items():
            mask = _beside(total, mask)
            self._totals[name] = library_of(total).where(mask, np.nan, total)
            self._counts[name] = self._counts[name] * ~mask


def _may_be_numbers(value: Any) -> bool:
    return isinstance(value, numbers.Real) or hasattr(value, "shape")


def _beside(template: Any, value: Any) -> Any:
    """As `like`, but it does not wait for a GPU."""
    return sent_to(template.device, value).detach() if is_tensor(template) else like(template, value)


def _filled(template: Any, value: float) -> Any:
    if is_tensor(template):
        return loaded_torch().full(template.shape, value, device=template.device)
    return np.full(template.shape, value)


def _overlaid(under: dict[str, Any], over: dict[str, Any], mask: Any) -> dict[str, Any]:
    where, missing = library_of(mask).where, _filled(mask, np.nan)
    return {
        name: where(mask, over.get(name, missing), under.get(name, missing)) for name in {**under, **over}
    }


def _with_results(info: Mapping, results: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium's masks were about one step, so those of the results go."""
    masks = {f"_{name}" for name in results}
    return {**{key: value for key, value in info.items() if key not in masks}, **results}
