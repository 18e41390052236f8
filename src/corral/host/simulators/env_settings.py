"""Lays `env_kwargs` over the configuration of an Isaac Lab or mjlab task, in which objects, dicts and lists nest."""

from __future__ import annotations

import copy
import difflib
import enum
import inspect
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from ...data.refusal import Refusal

_MOST_SHOWN = 20


class _Mistake(Exception):
    """Says what is wrong with a setting."""


def apply(config: Any, settings: Mapping[str, Any], task: str) -> None:
    """`settings` name parts of `config`, with dots or as nested tables."""
    for given, table in settings.items():
        for name, value in _dotted(given, table, _found(config, given)):
            try:
                field, part = _changed(config, name, value, task, holder=None)
            except _Mistake as mistake:
                raise Refusal(f"env_kwargs has {name!r}, but {mistake}") from None
            setattr(config, field, part)


def for_play(settings: Mapping[str, Any], in_training: Any, in_play: Any) -> dict[str, Any]:
    """`settings` without those of the terms that the play configuration drops, such as pushes and curricula."""
    return {
        name: value
        for given, table in settings.items()
        for name, value in _dotted(given, table, _found(in_training, given))
        if _is_object(value) or not _is_dropped(name, in_training, in_play)
    }


def _is_dropped(path: str, before: Any, after: Any) -> bool:
    parts, kept = _parts(before), _parts(after)
    name = _first_name(parts, path)
    if name is None:
        return False
    if name not in kept or (kept[name] is None and _is_object(parts[name])):
        return True
    return _is_dropped(path[len(name) + 1 :], parts[name], kept[name])


def _changed(owner: Any, path: str, value: Any, place: str, holder: Any) -> tuple[str, Any]:
    """The name of the part of `owner` at which `path` starts, and that part with the value in it.

    All on the way is copied, since a task may use one object twice, as for a term of its actor and of its critic.
    """
    parts = _parts(owner)
    name = _first_name(parts, path)
    if name is None:
        is_new_term = _is_object(value) and "." not in path
        if isinstance(owner, dict) and (is_new_term or path in _arguments_of(holder)):
            return path, value
        raise _Mistake(f"{place} has no such setting.{_choices(path, list(parts))}")
    part = parts[name]
    if path == name:
        return name, _fitted(name, value, part)
    inner_place = name if holder is None else f"{place}.{name}"
    field, inner = _changed(part, path[len(name) + 1 :], value, inner_place, holder=owner)
    return name, _with_part(part, field, inner)


def _parts(owner: Any) -> dict[str, Any]:
    if isinstance(owner, Mapping):
        return {str(name): part for name, part in owner.items()}
    if isinstance(owner, (list, tuple)):
        return {str(index): part for index, part in enumerate(owner)}
    names = [name for name in dir(owner) if not name.startswith("_")] if _is_object(owner) else []
    parts = {name: getattr(owner, name, None) for name in names}
    return {name: part for name, part in parts.items() if not inspect.ismethod(part)}


def _first_name(parts: Mapping[str, Any], path: str) -> str | None:
    """A key may have dots of its own, as a pattern of joints has."""
    return max((name for name in parts if f"{path}.".startswith(f"{name}.")), key=len, default=None)


def _with_part(owner: Any, name: str, part: Any) -> Any:
    if isinstance(owner, Mapping):
        return {**owner, next((key for key in owner if str(key) == name), name): part}
    if isinstance(owner, (list, tuple)):
        return type(owner)([*owner[: int(name)], part, *owner[int(name) + 1 :]])
    changed = copy.copy(owner)
    object.__setattr__(changed, name, part)  # It may be frozen.
    return changed


def _fitted(name: str, value: Any, old: Any) -> Any:
    """None turns a term off, or a whole table of terms. So does false, since TOML has no None."""
    is_terms = isinstance(old, Mapping) and any(map(_is_object, old.values()))
    is_off = value is None or value is False
    if is_off and isinstance(old, Mapping) and (is_terms or not old):
        return {}
    if is_terms or _is_object(old):
        if is_off:
            return None
        if isinstance(value, (numbers.Number, str)):
            names = ", ".join(_parts(old))
            raise _Mistake(
                f"that is a group of settings. Name one of them: {names}. Or turn it off with false."
            )
    if isinstance(value, str) and _is_numeric(old):
        shown = list(old) if isinstance(old, tuple) else old
        raise _Mistake(f"its value {value!r} is text, where the task has {shown!r}.")
    if name == "weight" and isinstance(old, numbers.Number) and isinstance(value, (list, tuple)):
        raise _Mistake("a weight is one number for all members. To give each its own, search shaping.TERM.")
    if type(old) is int and isinstance(value, float) and value.is_integer():
        return int(value)
    return tuple(value) if isinstance(old, tuple) and isinstance(value, list) else value


def _is_numeric(value: Any) -> bool:
    items = value if isinstance(value, (list, tuple)) and value else [value]
    return all(isinstance(item, numbers.Number) for item in items)


def _dotted(name: str, value: Any, old: Any, is_nested: bool = False) -> Iterator[tuple[str, Any]]:
    """TOML reads a dotted name as tables. One stands for its entries if an object is behind it, which it cannot be.

    So a heading with nothing under it changes nothing.
    """
    if not isinstance(value, Mapping):
        yield name, value
        return
    parts = _parts(old)
    has_objects = any(map(_is_object, [old, *parts.values()])) and not any(map(_is_object, value.values()))
    if not (has_objects or (parts and (is_nested or not value))):
        yield name, value
        return
    for key, inner in value.items():
        yield from _dotted(f"{name}.{key}", inner, parts.get(str(key)), is_nested=True)


def _found(owner: Any, path: str) -> Any:
    parts = _parts(owner)
    name = _first_name(parts, path)
    return parts.get(path) if name in (None, path) else _found(parts[name], path[len(name) + 1 :])


def _is_object(value: Any) -> bool:
    """Whether it keeps settings as attributes."""
    is_value = callable(value) or hasattr(value, "shape") or isinstance(value, (Mapping, str, enum.Enum))
    return hasattr(value, "__dict__") and not is_value


def _arguments_of(term: Any) -> list[str]:
    """What a term's `params` may hold, though the task leaves some of it at the function's defaults."""
    function = getattr(term, "func", None)
    if isinstance(function, str) or not callable(function):  # Isaac Lab 3 may have only its name so far.
        return []
    return list(inspect.signature(function.__call__ if inspect.isclass(function) else function).parameters)


def _choices(path: str, names: list[str]) -> str:
    if nearest := difflib.get_close_matches(path.partition(".")[0], names, n=1):
        return f" Did you mean {nearest[0]}?"
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return f" It has {', '.join(names[:_MOST_SHOWN])}{more}." if names else ""
