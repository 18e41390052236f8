"""Makes text safe to print."""

import re

_ESCAPE_SEQUENCES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a simulator or a file, without anything that a terminal would obey."""
    return _ESCAPE_SEQUENCES.sub("", text)
