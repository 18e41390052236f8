"""Each env's running episode, as the way it began and the actions since.

The record is in shared arrays, so it outlives a crash. It lets an episode be played again with no help from
the simulator: to resume a run exactly, or to reproduce a failure.
"""

from __future__ import annotations

import json
from typing import Any, Dict

import numpy as np

from .shared import Arrays, Layout, layout_bytes
from .spaces import Description
from .steps import named_leaves, tree_layout

Episode = Dict[str, Any]
"""`seed`, or else `generator` (the state of the env's `np_random`), or neither; `options`; and `actions`, an
array [steps, ...] per leaf."""

PREFIX = "history."
LONGEST_EPISODE = 30_000
_MOST_BYTES = 128 << 20
_ORIGIN_BYTES = 512


def history_layout(description: dict[str, Any], rows: int, spare_steps: int) -> Layout:
    """The actions are a ring that all of a worker's envs fill in step.

    `spare_steps` is how far a worker may run ahead of the moment that a reader is interested in.
    """
    space = description["action_space"]
    affordable = _MOST_BYTES // max(layout_bytes(tree_layout("", space), rows), 1)
    if description["batched"]:  # It records nothing, so every origin stays unknown.
        affordable = 0
    length = min(description["time_limit"] or LONGEST_EPISODE, LONGEST_EPISODE, affordable) + spare_steps
    return {
        **tree_layout(f"{PREFIX}action", space, (length,)),
        f"{PREFIX}written": ((), "i8"),  # Steps that the env's worker has begun.
        f"{PREFIX}start": ((), "i8"),  # The value of `written` at the episode's reset.
        f"{PREFIX}origin": ((_ORIGIN_BYTES,), "u1"),
    }


class Recorder:
    """Writes a worker's resets and actions into its rows of the history."""

    def __init__(self, history: Arrays, step_arrays: Arrays) -> None:
        names = [name for name in step_arrays if name.startswith("action.")]
        self._rings = [(history[PREFIX + name].swapaxes(0, 1), step_arrays[name]) for name in names]
        self._written = history[f"{PREFIX}written"]
        self._start = history[f"{PREFIX}start"]
        self._origins: Any = history[f"{PREFIX}origin"].reshape(-1).data
        self._count = 0

    def note_actions(self) -> None:
        for ring, actions in self._rings:
            ring[self._count % len(ring)] = actions
        self._count += 1
        self._written.fill(self._count)

    def note_reset(self, index: int, env: Any, arguments: dict[str, Any]) -> None:
        origin = _origin(env, arguments) + b"\0"
        origin = origin if len(origin) <= _ORIGIN_BYTES else b"\0"
        self._origins[index * _ORIGIN_BYTES : index * _ORIGIN_BYTES + len(origin)] = origin
        self._start[index] = self._count


def _origin(env: Any, arguments: dict[str, Any]) -> bytes:
    """The seed or generator state as JSON, written by hand where resets are frequent. Empty if unknown."""
    seed, options = arguments.get("seed"), arguments.get("options")
    try:
        rest = b',"options":%b}' % json.dumps(options).encode() if options else b"}"
        if seed is not None:
            return b'{"seed":%d%b' % (seed, rest)
        state = env.np_random.bit_generator.state
        numbers = (state["state"]["state"], state["state"]["inc"], state["has_uint32"], state["uinteger"])
        return b'{"generator":["%x","%x","%x","%x"]%b' % (*numbers, rest)
    except (AttributeError, KeyError, TypeError, ValueError):
        return b""  # The options are no JSON, or the generator is of another kind.


def rewind(env: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """If a reset's arguments hold a recorded `generator`, put the env's in that state. Returns the others."""
    if "generator" in arguments:
        state, increment, has_spare, spare = (int(word, 16) for word in arguments["generator"])
        env.np_random.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": state, "inc": increment},
            "has_uint32": has_spare,
            "uinteger": spare,
        }
    return {name: value for name, value in arguments.items() if name != "generator"}


def read_episode(history: Arrays, space: Description, row: int) -> Episode | None:
    """An env's episode, or None if it is not whole."""
    start, stop = int(history[f"{PREFIX}start"][row]), int(history[f"{PREFIX}written"][row])
    origin = history[f"{PREFIX}origin"][row].tobytes().partition(b"\0")[0]
    rings = [history.get(name) for name in named_leaves(f"{PREFIX}action", space)]
    if not origin or any(ring is None or stop - start > ring.shape[1] for ring in rings):
        return None
    actions = [ring[row, np.arange(start, stop) % ring.shape[1]] for ring in rings if ring is not None]
    return {**json.loads(origin), "actions": actions}
