"""Makes text safe to print, and printing safe for a run."""

import contextlib
import io
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterator
from typing import Any

_ESCAPE_SEQUENCES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SHORTEST_HIDDEN = 4
_SHORTEST_INSIDE_WORDS = 8

hidden: dict[str, str] = {}
"""The secrets that this process has met, each with a pattern for all its spellings."""


def printable(text: str) -> str:
    """Text from a simulator or a file, without secrets, and without anything that a terminal would obey."""
    return redacted(_ESCAPE_SEQUENCES.sub("", text))


def hide(secret: str) -> None:
    """Have `redacted` take this out from now on, also as Python, JSON, TOML or a URL would spell it."""
    if len(secret) < _SHORTEST_HIDDEN or secret in hidden:
        return
    spellings = {
        secret,
        repr(secret)[1:-1],
        json.dumps(secret)[1:-1],
        json.dumps(secret, ensure_ascii=False)[1:-1],
        json.dumps(repr(secret)[1:-1], ensure_ascii=False)[1:-1],
        urllib.parse.quote(secret, safe="", errors="replace"),
        urllib.parse.unquote(secret),
    }
    pattern = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    hidden[secret] = pattern if len(secret) >= _SHORTEST_INSIDE_WORDS else rf"(?<!\w)(?:{pattern})(?!\w)"


def redacted(text: str) -> str:
    """The text with stars for each secret. Its length in UTF-8 stays, so a log can be mended in place."""
    for secret in sorted(hidden, key=len, reverse=True):
        text = re.sub(hidden[secret], lambda match: "*" * len(match[0].encode(errors="replace")), text)
    return text


def redacted_bytes(data: bytes) -> bytes:
    return redacted(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


class _Forgiving(io.RawIOBase):
    """Writes to a descriptor, and drops what that will not take."""

    def __init__(self, descriptor: int, losses: list[OSError]) -> None:
        self._descriptor = descriptor
        self._losses = losses
        self.name = descriptor

    def write(self, data: Any) -> int:
        try:
            return os.write(self._descriptor, data)
        except OSError as error:
            self._losses[:] = [error]
            return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def close(self) -> None:
        """It stays open, so that a warning cannot fail after someone has closed the stream."""


@contextlib.contextmanager
def forgiving_output() -> Iterator[list[OSError]]:
    """While entered, printing cannot fail because standard output or error is closed, full or gone.

    Yields a list that holds, after the exit, the last error that standard output met, if it met one.
    """
    losses: list[OSError] = []
    with _forgiving("stdout", 1, losses), _forgiving("stderr", 2, []):
        yield losses


@contextlib.contextmanager
def _forgiving(name: str, descriptor: int, losses: list[OSError]) -> Iterator[None]:
    original = getattr(sys, name)
    if original is not getattr(sys, f"__{name}__"):  # A notebook, or the program, has a stream of its own.
        yield
        return
    if original is None:  # Python started without it, so its number may by now belong to any file.
        stream = io.TextIOWrapper(io.BufferedWriter(_Forgiving(-1, losses)), errors="backslashreplace")
    else:
        with contextlib.suppress(OSError, ValueError):
            original.flush()
        stream = io.TextIOWrapper(
            io.BufferedWriter(_Forgiving(descriptor, losses)),
            encoding=original.encoding,
            errors=original.errors,
            line_buffering=original.line_buffering or original.write_through,
        )
    setattr(sys, name, stream)
    try:
        yield
    finally:
        stream.flush()
        if getattr(sys, name) is stream:
            setattr(sys, name, original)


def fill_closed_descriptors() -> None:
    """Else the first files that are opened would get their numbers, and with them what native code prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
