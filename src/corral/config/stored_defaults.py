"""Tells the values in a run's `config.toml` that Corral chose from those that the user did.

The file ends in a comment with a checksum of each default. So a value that is edited becomes a choice.
Another comment names the settings that could not be written down.
"""

import textwrap
import tomllib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from corral.config.files import from_toml, read_text
from corral.version import VERSION

_HEADING = (
    f"# Checksums of the values that Corral {VERSION} chose. A new run from this file chooses them anew."
)
"""Another release may have other defaults, so it takes all the values as they stand."""
_UNSAVED = "# Given from Python, and not written down:"


def with_note(contents: bytes, is_default: Callable[[str], bool], unsaved: Sequence[str]) -> bytes:
    """The contents of a config file, with a note of the `unsaved` settings and those that are `is_default`."""
    if unsaved:
        contents += f"\n{_UNSAVED} {' '.join(unsaved)}\n".encode()
    entries = _entries(tomllib.loads(contents.decode()))
    checksums = " ".join(_checksum(key, value) for key, value in entries if is_default(key))
    lines = textwrap.wrap(checksums, 110, initial_indent="# ", subsequent_indent="# ")
    return contents + "\n".join(["", _HEADING, *lines, ""]).encode() if lines else contents


def defaults_in(file: Path) -> set[str]:
    """The full keys of the settings that still have the values that Corral chose."""
    return _defaults(read_text(file), file)


def choices_in(text: str, file: Path) -> dict[str, Any]:
    """The settings in the text of a config file, without the defaults of the run that wrote it."""
    defaults = _defaults(text, file)
    choices = {key: value for key, value in from_toml(text, file).items() if key not in defaults}
    for name, table in choices.items():
        if isinstance(table, Mapping):
            choices[name] = {key: value for key, value in table.items() if f"{name}.{key}" not in defaults}
    return choices


def unsaved_in(text: str) -> list[str]:
    """The settings that the run which wrote this config file had, and could not write down."""
    return text.partition(_UNSAVED)[2].partition("\n")[0].split()


def _defaults(text: str, file: Path) -> set[str]:
    noted = text.partition(_HEADING)[2].split()
    entries = _entries(from_toml(text, file)) if noted else ()
    return {key for key, value in entries if _checksum(key, value) in noted}


def _entries(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """`search` counts as one value, since any range of the user's replaces all of the default's."""
    for name, value in settings.items():
        if isinstance(value, Mapping) and name != "search":
            yield from ((f"{name}.{key}", one) for key, one in value.items())
        else:
            yield name, value


def _checksum(key: str, value: Any) -> str:
    return f"{zlib.crc32(ascii((key, value)).encode()):08x}"
