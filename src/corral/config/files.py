"""Settings in TOML files."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from corral.config import credentials, env_kwargs
from corral.errors import ConfigError
from corral.terminal import redacted

_LIMIT_BYTES = 16 << 20
_MOST_CHARACTERS_SHOWN = 100


def read_settings(file: Path) -> dict[str, Any]:
    return from_toml(read_text(file), file)


def read_text(file: Path) -> str:
    try:
        if file.stat().st_size > _LIMIT_BYTES:
            raise ConfigError(
                f"{file} is larger than 16 MB, so it is no config file. Name a TOML file of settings."
            )
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def from_toml(text: str, file: Path) -> dict[str, Any]:
    """The settings in `text`, which came from `file`."""
    try:
        stored = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{file} is not valid TOML: {error}.{_line_at_fault(text, error)} "
            'Write each setting as key = value, with text in plain "quotes".'
        ) from None
    stored.pop("conventions", None)  # Stored config files have it, and it is no setting.
    return env_kwargs.with_arguments(env_kwargs.decoded(stored), credentials.revealed)


def _line_at_fault(text: str, error: Exception) -> str:
    """In ASCII, so that a curly quote or a no-break space from a web page stands out."""
    found = re.search(r"\(at line (\d+), column \d+\)$", str(error))
    if not found:
        return ""
    line = text.split("\n")[int(found[1]) - 1].strip(" \r")
    credentials.note(line)
    return f" The line is {redacted(line)[:_MOST_CHARACTERS_SHOWN]!a}."


def to_toml(settings: Mapping[str, Any]) -> bytes:
    """The contents of a file from which `read_settings` gets these settings back. It holds no secret."""
    try:
        return tomli_w.dumps(env_kwargs.encoded(settings)).encode()
    except UnicodeEncodeError as error:
        line = error.object.split("\n")[error.object.count("\n", 0, error.start)]
        raise ConfigError(
            f"A config file is UTF-8 text, so it cannot hold {line.strip()!a}. Use a name that is valid UTF-8."
        ) from None


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` applied, table by table. A changed key also replaces its spelling with dashes."""
    merged = {_as_spelt_in(changes, key): value for key, value in base.items()}
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        lay = overlay_arguments if key in credentials.ARGUMENTS else overlay
        merged[key] = lay(merged[key], value) if nested else value
    return merged


def overlay_arguments(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The same for an env's arguments, in which `a.b` and the `b` of a table `a` are one setting."""
    for key, value in changes.items():
        others = without_arguments({name: old for name, old in base.items() if name != key}, {key: value})
        base = {name: others.get(name, old) for name, old in base.items() if name in others or name == key}
    return overlay(base, changes)


def without_arguments(arguments: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` without those that `given` sets, whether either names them with dots or by tables."""
    return _without(arguments, tuple(_dotted_names(given)), prefix="")


def _dotted_names(table: Mapping[str, Any]) -> list[str]:
    """Each ends in a dot, so that it is also the start of every name below it."""
    return [
        f"{key}.{rest}"
        for key, value in table.items()
        for rest in (_dotted_names(value) if isinstance(value, Mapping) else [""])
    ]


def _without(table: Mapping[str, Any], names: tuple[str, ...], prefix: str) -> dict[str, Any]:
    kept = {}
    for key, value in table.items():
        path = f"{prefix}{key}."
        if path.startswith(names):
            continue
        if not (isinstance(value, Mapping) and any(name.startswith(path) for name in names)):
            kept[key] = value
        elif rest := _without(value, names, path):
            kept[key] = rest
    return kept


def _as_spelt_in(changes: Mapping[str, Any], key: Any) -> Any:
    if isinstance(key, str) and key not in changes and key.replace("-", "_") in changes:
        return key.replace("-", "_")
    return key
