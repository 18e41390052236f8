"""Looks up a failure's text in the table of known error strings."""

import dataclasses
import functools
import re
import tomllib
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class KnownError:
    string: str
    cause: str
    fix: str

    def occurs_in(self, text: str) -> bool:
        """In `string`, " .. " stands for any text within the line."""
        pieces = map(re.escape, self.string.split(" .. "))
        return re.search(".*".join(pieces), text) is not None

    def __str__(self) -> str:
        return f'"{self.string}": {self.cause} {self.fix}'


@functools.cache
def table() -> list[KnownError]:
    entries = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["error"]
    return [KnownError(string, one["cause"], one["fix"]) for one in entries for string in one["strings"]]


def recognise(text: str) -> list[KnownError]:
    """The known errors in a stack or a log, one for each cause."""
    found = [one for one in table() if one.occurs_in(text)]
    return list({one.cause: one for one in reversed(found)}.values())[::-1]
