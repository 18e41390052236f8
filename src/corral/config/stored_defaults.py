"""Tells the values in a run's `config.toml` that Corral chose from those that the user did.

The file ends in a comment with a checksum of each default. So a value that is edited becomes a choice.
"""

import textwrap
import tomllib
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from corral.config.files import from_toml, read_text
from corral.version import VERSION

_HEADING = (
    f"# Checksums of the values that Corral {VERSION} chose. A new run from this file chooses them anew."
)
"""Another release may have other defaults, so it takes all the values as they stand."""


def with_note(contents: bytes, is_default: Callable[[str], bool]) -> bytes:
    """The contents of a config file, with a note of the settings whose full keys are `is_default`."""
    entries = _entries(tomllib.loads(contents.decode()))
    checksums = " ".join(_checksum(key, value) for key, value in entries if is_default(key))
    lines = textwrap.wrap(checksums, 110, initial_indent="# ", subsequent_indent="# ")
    return contents + "\n".join(["", _HEADING, *lines, ""]).encode() if lines else contents


def defaults_in(file: Path) -> set[str]:
    """The full keys of the settings that still have the values that Corral chose."""
    return _read(file)[1]


def read_choices(file: Path) -> dict[str, Any]:
    """The settings in a config file, without the defaults of the run that wrote it."""
    settings, defaults = _read(file)
    choices = {key: value for key, value in settings.items() if key not in defaults}
    for name, table in choices.items():
        if isinstance(table, Mapping):
            choices[name] = {key: value for key, value in table.items() if f"{name}.{key}" not in defaults}
    return choices


def _read(file: Path) -> tuple[dict[str, Any], set[str]]:
    """All the settings, and the full keys of the defaults among them."""
    text = read_text(file)
    settings, noted = from_toml(text, file), text.partition(_HEADING)[2].split()
    return settings, {key for key, value in _entries(settings) if noted and _checksum(key, value) in noted}


def _entries(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """`search` counts as one value, since any range of the user's replaces all of the default's."""
    for name, value in settings.items():
        if isinstance(value, Mapping) and name != "search":
            yield from ((f"{name}.{key}", one) for key, one in value.items())
        else:
            yield name, value


def _checksum(key: str, value: Any) -> str:
    return f"{zlib.crc32(ascii((key, value)).encode()):08x}"
