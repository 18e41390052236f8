"""Spaces as plain data, and their values as trees of named arrays.

A description is a dict whose "kind" is the space's class name. It reads the same for Gymnasium and old `gym`.
"""

from __future__ import annotations

from typing import Any, Dict, Iterator, NamedTuple, Sequence

import numpy as np

Description = Dict[str, Any]

CRITIC = "critic"
OWN_OBSERVATION = "corral/observation"
"""The key of the env's own observation, in one that also carries an action mask."""
AS_PREPARED = "is_prepared_image"
"""Is true in a Box's description if the simulator has scaled it for a CNN already, whatever its bounds say."""
CHOICE_KINDS = ("Discrete", "MultiDiscrete", "MultiBinary")
UNBOUNDED = 1e9
"""A bound this large stands for "none"."""

_ARRAY_FIELDS = {
    "Box": ("low", "high"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
}
_KINDS = (*_ARRAY_FIELDS, "Dict", "Tuple", "Text", "Sequence", "Graph", "OneOf")


class Leaf(NamedTuple):
    """One array of a tree. Values of no fixed size are objects, with dtype "O"."""

    path: tuple[Any, ...]
    space: Description
    shape: tuple[int, ...]
    dtype: str

    def label(self, root: str) -> str:
        return root + "".join(f"[{key!r}]" for key in self.path if key != OWN_OBSERVATION)


def describe(space: Any) -> Description:
    if type(space) is dict:  # A description already.
        return space
    kind = next((base.__name__ for base in type(space).__mro__ if base.__name__ in _KINDS), "Custom")
    if kind in _ARRAY_FIELDS:
        fields = {name: np.asarray(getattr(space, name, 0)) for name in _ARRAY_FIELDS[kind]}
        return {
            "kind": kind,
            "shape": tuple(map(int, space.shape)),
            "dtype": np.dtype(space.dtype).str,
            **fields,
        }
    if kind == "Dict":
        return {
            "kind": kind,
            "keys": list(space.spaces),
            "parts": [describe(p) for p in space.spaces.values()],
        }
    if kind in ("Tuple", "OneOf"):
        return {"kind": kind, "parts": [describe(part) for part in space.spaces]}
    if kind == "Text":
        characters = "".join(space.character_list)
        return {"kind": kind, "lengths": (space.min_length, space.max_length), "characters": characters}
    if kind == "Sequence":
        return {
            "kind": kind,
            "parts": [describe(space.feature_space)],
            "stack": getattr(space, "stack", False),
        }
    if kind == "Graph":
        parts = (space.node_space, space.edge_space)
        return {"kind": kind, "parts": [describe(part) for part in parts if part is not None]}
    return {"kind": kind, "space": space}


def leaves(space: Description, path: tuple[Any, ...] = ()) -> list[Leaf]:
    if space["kind"] not in ("Dict", "Tuple"):
        return [Leaf(path, space, tuple(space.get("shape", ())), space.get("dtype", "O"))]
    keys = space.get("keys", range(len(space["parts"])))
    return [leaf for key, part in zip(keys, space["parts"]) for leaf in leaves(part, (*path, key))]


def categories(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """For a leaf of discrete choices, flattened: how many values each choice has, and its lowest."""
    sizes: Any = 2 if leaf.space["kind"] == "MultiBinary" else leaf.space.get("nvec", leaf.space.get("n"))
    sizes = np.broadcast_to(sizes, leaf.shape).ravel()
    starts = np.broadcast_to(leaf.space.get("start", 0), leaf.shape).ravel()
    return sizes.astype(np.int64), starts.astype(np.int64)


def inside(leaf: Leaf) -> np.ndarray:
    """A value within a leaf's space: its first choice, or the nearest to 0."""
    space = leaf.space
    return np.clip(space.get("start", 0), space.get("low", -np.inf), space.get("high", np.inf))


def pick(tree: Any, path: Sequence[Any]) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def assemble(space: Description, values: Iterator[Any]) -> Any:
    """The tree whose leaves, in order, are the next `values`."""
    if space["kind"] == "Dict":
        return {key: assemble(part, values) for key, part in zip(space["keys"], space["parts"])}
    if space["kind"] == "Tuple":
        return tuple([assemble(part, values) for part in space["parts"]])
    return next(values)


def with_critic_last(space: Description) -> Description:
    """Moves the "critic" group of a batched simulator's observation to the end."""
    keys = space.get("keys", ())
    if CRITIC not in keys or len(keys) == 1:
        return space
    order = sorted(range(len(keys)), key=lambda position: keys[position] == CRITIC)
    moved = {name: [space[name][position] for position in order] for name in ("keys", "parts")}
    return {**space, **moved}


def has_open_side(space: Description) -> bool:
    return space["kind"] == "Box" and bool(
        np.any(space["low"] <= -UNBOUNDED) or np.any(space["high"] >= UNBOUNDED)
    )


def bounded(space: Description, bound: float | None) -> Description:
    """Each Box with its open sides closed at -bound and bound, or else that far from its other side."""
    if bound is not None and space["kind"] in ("Dict", "Tuple"):
        return {**space, "parts": [bounded(part, bound) for part in space["parts"]]}
    if bound is None or not has_open_side(space):
        return space
    low, high = (np.broadcast_to(space[side], space["shape"]).astype(float) for side in ("low", "high"))
    closed_low = np.where(low <= -UNBOUNDED, np.minimum(high, 0) - bound, low)
    closed_high = np.where(high >= UNBOUNDED, np.maximum(low, 0) + bound, high)
    return {**space, "low": closed_low.astype(space["dtype"]), "high": closed_high.astype(space["dtype"])}


def summary(space: Description) -> str:
    """A leaf's space in a few words, for a message."""
    kind = space["kind"]
    if kind in ("Discrete", "MultiDiscrete"):
        sizes = np.array2string(np.asarray(space.get("nvec", space.get("n"))), separator=", ", threshold=8)
        start = f", start={np.asarray(space['start']).tolist()}" if np.any(space["start"]) else ""
        return f"{kind}({' '.join(sizes.split())}{start})"
    if "shape" in space:
        return f"{kind}(shape={tuple(space['shape'])}, dtype={np.dtype(space['dtype']).name})"
    return str(kind)


def first_mismatch(one: Description, other: Description, root: str) -> tuple[str, str, str]:
    """Where two spaces' signatures differ: the key, and what each space has there."""
    sides = [{leaf.label(root): leaf for leaf in leaves(space)} for space in (one, other)]
    for label in {**sides[0], **sides[1]}:
        spaces = [side[label].space if label in side else None for side in sides]
        if spaces[0] is None or spaces[1] is None or signature(spaces[0]) != signature(spaces[1]):
            shown = [f"{summary(space)}" if space else "missing" for space in spaces]
            return label, shown[0], shown[1]
    return f"the order of the keys of {root}", ", ".join(sides[0]), ", ".join(sides[1])


def signature(space: Description) -> list[tuple]:
    """What must agree between envs that share arrays."""
    return [(leaf.path, leaf.space["kind"], leaf.shape, leaf.dtype) for leaf in leaves(space)]
