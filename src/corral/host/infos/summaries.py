"""Sums up the numbers in an episode's infos as `info_metrics` asks, for one env or agent and for a batch alike."""

from __future__ import annotations

import fnmatch
import math
from typing import Any, Callable, Mapping, Sequence

from ...data.tensors import library_of
from .info_numbers import Number, name_of

_NO_NUMBER = "info_metrics matches {!r}, which is not one number for each env, so it is not logged."
_NO_KEY = "info_metrics has {!r}, but no info of a first episode had such a key. If it is rare, all is well."
_MOST_KEYS_NAMED = 20


class Rules:
    """Decides which keys of the infos are wanted, and names those that cannot be had."""

    def __init__(self, rules: Sequence[Sequence[str]], say: Callable[..., None]) -> None:
        """Each rule is a pattern of keys and a summary. The first that matches a key holds for it."""
        self._rules = [(name_of(pattern), summary) for pattern, summary in rules]
        self._say = say
        self._summaries: dict[str, str | None] = {}
        """For each key so far, with None for one that is not wanted."""
        self.counted = [key for key, summary in self._rules if summary == "sum" and not set(key) & set("*?[")]
        """The keys whose sum is 0 in an episode that never has them."""
        self.has_checked = False

    def summary_of(self, name: str) -> str | None:
        if name not in self._summaries:
            matching = (summary for pattern, summary in self._rules if _matches(name, pattern))
            self._summaries[name] = next(matching, None)
        return self._summaries[name]

    def refuse(self, name: str) -> None:
        self._say(_NO_NUMBER.format(name))

    def check_patterns(self) -> None:
        """Call it once an episode has ended."""
        if self.has_checked:
            return
        self.has_checked = True
        keys = ", ".join(list(self._summaries)[:_MOST_KEYS_NAMED])
        for pattern, _ in self._rules:
            if not any(_matches(name, pattern) for name in self._summaries):
                self._say(_NO_KEY.format(pattern), f"the keys {keys}" if keys else "empty infos")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


class Summary:
    """The wanted numbers of a running episode, as floats, or of a batch's, as arrays or tensors.

    A step that lacks a number does not count for it. For a flag's mean and minimum it counts as false.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._totals: dict[str, Any] = {}
        """NaN until the episode has had the number."""
        self._counts: dict[str, Any] = {}
        self._flags: set[str] = set()
        self._steps: Any = 0

    def add(self, numbers: Mapping[str, Number], is_step: Any = True) -> None:
        """In a batch, `is_step` is false for the rows that were only reset."""
        self._steps = self._steps + is_step
        for name, (value, is_flag) in numbers.items():
            if value is None:
                self._rules.refuse(name)
                continue
            if is_flag:
                self._flags.add(name)
            total = self._totals.get(name, math.nan)
            counts = _is_known(value) & is_step
            if name in self._totals:
                value = _where(
                    _is_known(total), _COMBINE[str(self._rules.summary_of(name))](total, value), value
                )
            self._totals[name] = _where(counts, value, total)
            self._counts[name] = self._counts.get(name, 0) + counts

    def results(self, zero: Any = 0.0) -> dict[str, Number]:
        """In a batch, `zero` has a 0 for each row."""
        results = dict.fromkeys(self._rules.counted, Number(zero, False))
        for name, total in self._totals.items():
            summary, is_flag = self._rules.summary_of(name), name in self._flags
            if summary == "mean":
                count = self._steps if is_flag else self._counts[name]
                total = total / (count + (count == 0))
            elif summary == "min" and is_flag:
                total = total * (self._counts[name] == self._steps)
            elif name in self._rules.counted:
                total = _where(_is_known(total), total, zero)
            results[name] = Number(total, is_flag)
        return results

    def forget(self, rows: Any) -> None:
        """Begin new episodes in the rows of a mask."""
        self._steps = self._steps * ~rows
        for name, total in self._totals.items():
            self._totals[name] = _where(rows, math.nan, total)
            self._counts[name] = self._counts[name] * ~rows


def _is_known(value: Any) -> Any:
    return value == value


def _where(condition: Any, chosen: Any, other: Any) -> Any:
    if isinstance(condition, bool):
        return chosen if condition else other
    return library_of(condition).where(condition, chosen, other)


_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "last": lambda _, new: new,
    "sum": lambda total, new: total + new,
    "mean": lambda total, new: total + new,
    "max": lambda total, new: _where(new > total, new, total),
    "min": lambda total, new: _where(new < total, new, total),
}
