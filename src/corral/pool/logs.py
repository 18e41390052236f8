"""Keeps secrets out of the logs that simulators write straight into."""

import contextlib
from pathlib import Path

from corral import terminal


def make_private(log: Path) -> None:
    """If there is any secret that it could get, let only its owner read it."""
    if terminal.hidden:
        with contextlib.suppress(OSError):
            log.chmod(0o600)


def redact(log: Path) -> None:
    """Put stars over the secrets in a log, in place."""
    if not terminal.hidden:
        return
    with contextlib.suppress(OSError), log.open("r+b") as stream:
        data = stream.read()
        if (clean := terminal.redacted_bytes(data)) != data:
            stream.seek(0)
            stream.write(clean)
