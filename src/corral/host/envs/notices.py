"""Warnings that a worker has for the user, each given once however many envs have the same fault."""

from __future__ import annotations

_EXAMPLE = " First seen in "


def topic(notice: str) -> str:
    """A notice without its example. Two workers that found the same fault give the same topic."""
    return notice.partition(_EXAMPLE)[0]


def reply_key(training: bool) -> str:
    """The key of a reply's notices. Training and sampling read one key, and the vector envs another."""
    return "notices" if training else "warnings"


class Notices:
    """Collects a worker's notices until its next reply takes them."""

    def __init__(self, first_index: int) -> None:
        self.pending: list[str] = []
        self.env_names: list[str] = []
        """The class of each env, or of the one batched simulator."""
        self._first_index = first_index
        self._topics: set[str] = set()

    def add(self, row: int, text: str, value: str = "") -> None:
        """Note that the env in this row of the worker has a fault, unless that fault is known."""
        if text not in self._topics:
            self._topics.add(text)
            example = f"{self.env(row)}, which gave {value}" if value else self.env(row)
            self.pending.append(f"{text}{_EXAMPLE}{example}.")

    def env(self, row: int) -> str:
        """How a message names the env in this row."""
        name = self.env_names[min(row, len(self.env_names) - 1)]
        return f"env {self._first_index + row} ({name})"

    def take(self) -> list[str]:
        taken = self.pending
        self.pending = []
        return taken
