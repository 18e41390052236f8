"""Tells the user when a node stops answering, and when it answers again."""

import math
import time
from collections.abc import Mapping

from corral.errors import warn

PATIENCE_S = 10.0
"""Corral's actors answer every call within a second, whatever their simulator does."""

Place = Mapping[str, str]
"""What `NodeActor.arrive` returns."""


class Silences:
    """Ray takes about a minute to give up on a node, and says nothing meanwhile."""

    def __init__(self) -> None:
        self._heard_at: dict[str, float] = {}
        self._silent_since: dict[str, float] = {}
        """The nodes that have been warned of."""

    def note_answer(self, place: Place) -> None:
        """Any thread may call this."""
        self._heard_at[place["node"]] = time.monotonic()

    def check(self, place: Place, asked_at: float) -> None:
        """Warn if there is news of a node, which has owed an answer since `asked_at`."""
        node, host = place["node"], place["host"]
        heard_at = self._heard_at.get(node, -math.inf)
        if node in self._silent_since:
            if heard_at > self._silent_since[node]:
                warn(f"The node {host} answers again, after {heard_at - self._silent_since.pop(node):.0f} s.")
        elif time.monotonic() > (since := max(heard_at, asked_at)) + PATIENCE_S:
            self._silent_since[node] = since
            warn(
                f"The node {host} has not answered for {PATIENCE_S:g} s. "
                "Waiting until it does, or until Ray gives up on it."
            )
