"""Checks that each of a host's envs is an object of its own."""

from __future__ import annotations

from typing import Any, Callable

from ...data.refusal import Refusal
from ..envs.build import library_of


class Copies:
    """One object in two rows would be stepped twice per step, and each row would see every other step of it."""

    def __init__(self, label: Callable[[int], str]) -> None:
        """`label` names an env, given its index in the host."""
        self._label = label
        self._unwrapped: dict[int, Any] = {}
        self._index_by_id: dict[int, int] = {}

    def admit(self, index: int, env: Any) -> None:
        """Note the env for this index, in the place of any earlier one. Refuses one that another index has."""
        unwrapped = _unwrapped(env)
        other = self._index_by_id.get(id(unwrapped), index)
        # The id of an env that was replaced may since have gone to a new object.
        if other != index and self._unwrapped[other] is unwrapped:
            raise Refusal(
                f"The same object is both {self._label(other)} and {self._label(index)}, so their episodes would "
                "be mixed up. Build a new env in each call, as `lambda: gymnasium.make(name)` does and "
                "`lambda: env` does not."
            )
        self._unwrapped[index] = unwrapped
        self._index_by_id[id(unwrapped)] = index


def _unwrapped(env: Any) -> Any:
    """The user's env inside its wrappers. A game and an env of the old API are inside an adapter too."""
    if library_of(env) != "gymnasium":
        env = vars(env).get("env", env)
    return getattr(env, "unwrapped", env)
