"""Translates a trainer's configuration key by key, so that whatever nobody asked for is listed as not taken."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import inspect
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable

_DEEPEST = 8
"""Objects may refer to one another in a circle."""


class Translation:
    """A configuration's keys are dotted paths, in which `*` stands for any text.

    Where a value is read from several keys, the first that is set decides. Another with the same value is taken too.
    """

    def __init__(self, origin: str, config: Any) -> None:
        self._config = config
        self._given = dict(_entries(config, ()))
        self._left = dict(self._given)
        self._disagreed: set[str] = set()
        self._defaults: dict[str, Any] = {"origin": origin}
        self._sources: dict[str, str] = {}

    def peek(self, *keys: str) -> Any:
        """The value of the first of these keys that is set, or None. It is not taken by that."""
        return next((self._given[key] for key in _matching(self._given, keys)), None)

    def original(self, key: str) -> Any:
        """A key's value as the configuration holds it, such as a function."""
        return functools.reduce(
            lambda table, name: (_fields(table) or {})[name], key.split("."), self._config
        )

    def names_in(self, table: str) -> list[str]:
        """The keys of a table."""
        inside = (key[len(table) + 1 :] for key in self._given if key.startswith(f"{table}."))
        return list(dict.fromkeys(key.partition(".")[0] for key in inside))

    def take(self, name: str, *keys: str, convert: Callable[[Any], Any] = lambda value: value) -> None:
        """Set Corral's `name` from a key. If `convert` cannot make sense of the value, the key is not taken."""
        key = next(iter(_matching(self._given, keys)), None)
        if key is None:
            return
        with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):
            self.set(name, convert(self._given[key]))
            self._sources[name] = key
            self.agree(keys, self._given[key])

    def set(self, name: str, value: Any) -> None:
        """For what the trainer always does. `name` is a key of the result, or `ppo.NAME`. None sets nothing."""
        section, _, setting = name.rpartition(".")
        if value is not None:
            (self._defaults.setdefault(section, {}) if section else self._defaults)[setting] = value

    def agree(self, keys: str | tuple[str, ...], *values: Any) -> None:
        """With one of these values a key says what Corral does anyway. With any other it is listed, even if false."""
        for key in _matching(self._left, [keys] if isinstance(keys, str) else keys):
            if self._left[key] in values:
                del self._left[key]
            else:
                self._disagreed.add(key)

    def skip(self, *keys: str) -> None:
        """These keys and tables mean nothing for learning here."""
        for key in _matching(self._left, [*keys, *(f"{table}.*" for table in keys)]):
            del self._left[key]

    def result(self) -> dict[str, Any]:
        not_taken = {
            key: value for key, value in self._left.items() if key in self._disagreed or _is_on(value)
        }
        return {**self._defaults, "sources": self._sources, "not_taken": not_taken}


def _matching(keys: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """In the order of the patterns."""
    return list(dict.fromkeys(key for one in patterns for key in keys if fnmatch.fnmatchcase(key, one)))


def _is_on(value: Any) -> bool:
    return value is not False and value not in ("", "none", "None", [], {})


def _entries(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Each dotted key that is set, with its value as plain data."""
    fields = _fields(value) if len(path) < _DEEPEST else None
    if value is None or type(value).__name__ == "_MISSING_TYPE":
        return
    if not fields:
        yield ".".join(path), _plain(value) if fields is None else {}
        return
    for name, part in fields.items():
        if not str(name).startswith("_"):
            yield from _entries(part, (*path, str(name)))


def _fields(value: Any) -> Mapping[str, Any] | None:
    """The entries of a table, be it a dict, an object or legged_gym's nested classes. None for a single value."""
    if isinstance(value, Mapping):
        return value
    is_class = inspect.isclass(value)
    if dataclasses.is_dataclass(value) and not is_class:
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, (str, numbers.Number)) or hasattr(value, "shape") or not hasattr(value, "__dict__"):
        return None
    if callable(value) and not is_class:
        return None
    own = {} if is_class else vars(value)
    found = {name: getattr(value, name, None) for name in dir(value) if not name.startswith("_")}
    return {name: one for name, one in found.items() if name in own or not inspect.isroutine(one)}


def _plain(value: Any) -> Any:
    """What another Python can read without the trainer's package."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(part) for name, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(part) for part in value]
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        return "".join(value)  # Isaac Lab has a subclass, which imports what it names.
    return f"{value.__module__}:{value.__qualname__}" if inspect.isfunction(value) else type(value).__name__
