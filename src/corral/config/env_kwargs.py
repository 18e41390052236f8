"""Stores `env_kwargs` in TOML or JSON, so that each comes back as it went in.

What those formats hold exactly stays in `env_kwargs`. The rest goes to a table of its own, as literals. So no
value can be mistaken for a marker, and a file from before that table existed means what it always did.
"""

import contextlib
import json
import tomllib
from collections.abc import Callable, Mapping
from typing import Any

import tomli_w

from corral.config import credentials, values
from corral.config.literals import LEFT_OUT, MOST_CHARACTERS, from_literal, to_literal
from corral.config.settings import checked

_LITERALS = "env_kwargs_in_python"
_ORDER = "env_kwargs_order"
_MOST_PLAIN_CHARACTERS = 10_000
"""TOML gives each item of a list a line, which would bury the other settings."""


def storable(env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as they will come back from a file. One that cannot is `LEFT_OUT`."""
    stored = dict.fromkeys(env_kwargs, LEFT_OUT)
    room = MOST_CHARACTERS
    for key, value in env_kwargs.items():
        text = to_literal(value)
        if text is not None and len(text) <= room:
            try:
                stored[key] = from_literal(text)
            except ValueError:  # It is nested more deeply than Python's parser goes.
                continue
            room -= len(text)
    return stored


def left_out(env_kwargs: Mapping[str, Any]) -> list[str]:
    return [key for key, value in env_kwargs.items() if value is LEFT_OUT]


def with_arguments(settings: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """The settings, with `change` applied to each table of an env's arguments. One stored as Python text stays text."""

    def changed(stored: Any) -> Any:
        if isinstance(stored, list | tuple):
            return type(stored)(map(changed, stored))
        if isinstance(stored, str) and stored.startswith("{"):
            with contextlib.suppress(ValueError):
                return to_literal(change(from_literal(stored)))
        return change(stored)

    return {
        key: changed(value) if key.replace("-", "_") in credentials.ARGUMENTS else value
        for key, value in settings.items()
    }


def encoded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with `env_kwargs` in a form that both TOML and JSON keep, and the secrets in the keyring."""
    if settings.get("env_kwargs"):
        settings = {**settings, "env_kwargs": storable(settings["env_kwargs"])}
    settings = with_arguments(settings, credentials.concealed)
    arguments = settings.get("env_kwargs")
    if not arguments:
        return settings
    plain = tomllib.loads(tomli_w.dumps({key: one for key, one in arguments.items() if _is_plain(key, one)}))
    literals = {key: to_literal(one) for key, one in arguments.items() if key not in plain}
    result = {**settings, "env_kwargs": plain}
    if literals:
        result[_LITERALS] = literals
    if [*plain, *literals] != list(arguments):
        result[_ORDER] = list(arguments)
    return result


def decoded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `encoded`, but leave the secrets in the keyring."""
    settings = dict(stored)
    if not settings.keys() & {_LITERALS, _ORDER}:
        return settings
    literals = checked(_LITERALS, settings.pop(_LITERALS, {}), values.table)
    order = checked(_ORDER, settings.pop(_ORDER, ()), values.listed(str))
    arguments = {key: checked(f"{_LITERALS}.{key}", text, from_literal) for key, text in literals.items()}
    plain = checked("env_kwargs", settings.pop("env_kwargs", settings.pop("env-kwargs", {})), values.table)
    for key in plain.keys() & arguments.keys():
        checked(f"env_kwargs.{key}", arguments[key], _replaceable)
    ordered = {key: None for key in [*order, *plain] if key in plain or key in arguments}
    return {**settings, "env_kwargs": ordered | arguments | plain}


def _replaceable(value: Any) -> None:
    if value is not LEFT_OUT:
        raise ValueError(f"it in one table only: it is in both env_kwargs and {_LITERALS}")


def _is_plain(key: str, value: Any) -> bool:
    text = str(to_literal(value))
    if len(text) > _MOST_PLAIN_CHARACTERS:
        return False
    try:
        from_toml = tomllib.loads(tomli_w.dumps({key: value}).encode().decode())[key]
        return to_literal(json.loads(json.dumps(from_toml))) == text
    except (TypeError, ValueError, RecursionError):
        return False
