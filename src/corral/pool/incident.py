"""What is known about one failure of a worker."""

import dataclasses
import re
import textwrap
import time
from collections.abc import Mapping

from corral.devices.known_errors import KnownError, recognise

_ESCAPE_SEQUENCES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a simulator or a file, without anything that a terminal would obey."""
    return _ESCAPE_SEQUENCES.sub("", text)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Incident:
    worker: int
    env: int | None
    """Index among all envs of the pool, or None if no one env was running."""
    phase: str
    """import, construction, reset, step, call, close, policy or idle."""
    cause: str
    """exception, signal, exit or hang."""
    summary: str
    stack: str = ""
    signal: str | None = None
    exit_status: int | None = None
    output: str = ""
    """The end of what the worker printed, from Python and from native code."""
    placement: Mapping[str, str] = dataclasses.field(default_factory=dict)
    pid: int | None = None
    time: float = dataclasses.field(default_factory=time.time)

    @property
    def headline(self) -> str:
        subject = f"Worker {self.worker}" if self.env is None else f"Env {self.env} (worker {self.worker})"
        when = "while idle" if self.phase == "idle" else f"in {self.phase}"
        return printable(f"{subject} failed {when}: {self.summary}")

    @property
    def known_errors(self) -> list[KnownError]:
        return recognise("\n".join([self.summary, self.stack, self.output]))

    def __str__(self) -> str:
        sections = {
            "Python stack": self.stack,
            "End of the worker's output": self.output,
            "Placement": "\n".join(f"{name}={value}" for name, value in self.placement.items()),
            "Known errors (`corral doctor ENV` tries the fixes)": "\n".join(map(str, self.known_errors)),
        }
        shown = [
            f"{title}:\n{textwrap.indent(text.strip(), '  ')}"
            for title, text in sections.items()
            if text.strip()
        ]
        return printable("\n".join([self.headline, *shown]))
