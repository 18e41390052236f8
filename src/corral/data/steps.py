"""The step format: the arrays through which a host takes commands and actions, and gives results."""

from __future__ import annotations

from typing import Any, Dict, Iterable, Mapping, Union

from .shared import Arrays, Layout
from .spaces import Description, Leaf, leaves

# STEP and RESET are 0 and 1, so "reset the envs that are done" is the done flags themselves.
STEP, RESET, SKIP = range(3)

MOST_STATE_BYTES = 32 << 10
AT_RESET, LATEST = range(2)
"""The two copies of an env's own state: from before its running episode's reset, and from after any later call."""

INFO = "info."
"""Starts the name of an array for one number of every step's info. A host fills those that it is given."""

Reply = Union[Dict[str, Any], bytes, None]
"""What a step gives beside the arrays. The two usual replies are short, since they need no pickling: None for
nothing, and the form of the info table alone for {"info": form}."""


def in_full(reply: Reply) -> dict[str, Any]:
    return {"info": reply} if isinstance(reply, bytes) else reply or {}


def named_leaves(prefix: str, space: Description) -> dict[str, Leaf]:
    """A tree's leaves by the names of their arrays."""
    return {f"{prefix}.{position}": leaf for position, leaf in enumerate(leaves(space))}


def tree_layout(prefix: str, space: Description, leading: tuple[int, ...] = ()) -> Layout:
    """The fixed-size leaves of a tree. The others travel by message."""
    named = named_leaves(prefix, space).items()
    return {name: ((*leading, *leaf.shape), leaf.dtype) for name, leaf in named if leaf.dtype != "O"}


def state_layout(description: Mapping[str, Any]) -> Layout:
    """More step arrays, for envs that keep a state of their own across restarts and resumes."""
    if not description.get("keeps_state"):
        return {}
    return {
        "env_state": ((2, MOST_STATE_BYTES + 1), "u1"),  # JSON, ended by a zero.
        "env_state_is_given": ((), "?"),  # Whether the env is to get the latest copy before its next reset.
    }


def info_layout(keys: Iterable[str], shape: tuple[int, ...]) -> Layout:
    """The arrays for these numbers of the infos. In a game, the `shape` ends with the seats."""
    return {INFO + key: (shape, "f4") for key in keys}


def infos_in(arrays: Arrays) -> Arrays:
    """The arrays of an `info_layout` among these, by their keys."""
    return {name[len(INFO) :]: array for name, array in arrays.items() if name.startswith(INFO)}


def step_layout(observation_space: Description, action_space: Description) -> Layout:
    """`final_obs` is written only where an episode ended and the env was reset in the same step."""
    return {
        "command": ((), "u1"),
        **tree_layout("action", action_space),
        **tree_layout("obs", observation_space),
        **tree_layout("final_obs", observation_space),
        "reward": ((), "f8"),
        "terminated": ((), "?"),
        "truncated": ((), "?"),
        "valid": ((), "?"),  # False where no real transition happened: a reset, a skip or a crash.
        "non_finite": ((), "u1"),  # In training, how often this step or its reset gave a NaN or the like.
        "flood_level": ((), "f4"),  # How far the env is beyond the share of such steps that is tolerated.
        "seed_key": ((), "u8"),  # Where not 0, every episode is seeded from this and its number.
        "episode": ((), "i8"),  # Episodes started.
    }
