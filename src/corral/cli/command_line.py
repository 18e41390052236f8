"""Takes the secrets out of this process's command line, which `ps` shows to every user."""

import argparse
import contextlib
import ctypes
import sys
from pathlib import Path

from corral import terminal
from corral.config import credentials, values

_START_OF_ARGUMENTS = 45
"""The position of `arg_start` among the fields of /proc/self/stat that follow the program's name. `arg_end` is next."""


def hide_secrets(arguments: argparse.Namespace) -> None:
    for words in filter(None, (getattr(arguments, key, None) for key in credentials.ARGUMENTS)):
        for word in words:
            with contextlib.suppress(ValueError):
                credentials.note(values.table(word))
    if terminal.hidden and sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            _overwrite_arguments()


def _overwrite_arguments() -> None:
    """Python has its own copy of them, so only what the kernel shows changes."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[_START_OF_ARGUMENTS : _START_OF_ARGUMENTS + 2])
    shown = Path("/proc/self/cmdline").read_bytes()
    clean = terminal.redacted_bytes(shown)
    if start and clean != shown and len(clean) == end - start:
        ctypes.memmove(start, clean, len(clean))
