"""Gymnasium spaces and values from the plain descriptions and arrays that hosts use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from corral.data import steps
from corral.data.shared import Arrays
from corral.data.spaces import Description, assemble, pick
from corral.errors import ConfigError, also
from corral.pool.supervisor import Pool

Rows = slice | np.ndarray


def rebuild(space: Description) -> spaces.Space:
    """The Gymnasium space that a host has described."""
    parts = [rebuild(part) for part in space.get("parts", ())]
    match space["kind"]:
        case "Box":
            return spaces.Box(space["low"], space["high"], space["shape"], np.dtype(space["dtype"]).type)
        case "Discrete":
            # Gymnasium's Discrete had no dtype argument before its version 1.2.1.
            dtype = {} if np.dtype(space["dtype"]) == np.int64 else {"dtype": np.dtype(space["dtype"])}
            return spaces.Discrete(int(space["n"]), start=int(space["start"]), **dtype)  # type: ignore[call-overload]
        case "MultiDiscrete":
            start = np.broadcast_to(space["start"], space["shape"])
            return spaces.MultiDiscrete(space["nvec"], space["dtype"], start=start)
        case "MultiBinary":
            return spaces.MultiBinary(space["n"].tolist())
        case "Dict":
            return spaces.Dict(list(zip(space["keys"], parts, strict=True)))
        case "Tuple":
            return spaces.Tuple(parts)
        case "OneOf":
            return spaces.OneOf(parts)
        case "Text":
            return spaces.Text(
                space["lengths"][1], min_length=space["lengths"][0], charset=space["characters"]
            )
        case "Sequence":
            return spaces.Sequence(parts[0], stack=space["stack"])
        case "Graph":
            return spaces.Graph(parts[0], parts[1] if len(parts) > 1 else None)
    if not isinstance(space["space"], spaces.Space):
        raise ConfigError(
            f"{space['space']} is a custom space that this Python cannot rebuild. Use a standard one."
        )
    return space["space"]


def single_spaces(pool: Pool) -> list[spaces.Space]:
    """One env's observation space and action space. They sample as the first env's do, which may be seeded."""
    rebuilt = [rebuild(pool.description[name]) for name in ("observation_space", "action_space")]
    if not pool.description["batched"]:
        for space, states in zip(rebuilt, pool.space_generators(), strict=True):
            for part, state in zip(_with_parts(space), states, strict=False):
                if state and state["bit_generator"] == "PCG64":
                    part.np_random.bit_generator.state = state
    return rebuilt


def _with_parts(space: spaces.Space) -> list[spaces.Space]:
    parts: Any = getattr(space, "spaces", ())
    parts = parts.values() if isinstance(parts, Mapping) else parts
    return [space, *(inner for part in parts for inner in _with_parts(part))]


class Tree:
    """One tree of the step arrays, read and written in Gymnasium's batched form."""

    def __init__(self, prefix: str, space: Description, arrays: Arrays) -> None:
        self._space = space
        self._leaves = [(leaf, arrays[name]) for name, leaf in steps.named_leaves(prefix, space).items()]
        # Most spaces are one array, and at microseconds per env the walk over a tree would show.
        self._lone = self._leaves[0][1] if "dtype" in space else None

    def read(self, rows: Rows) -> Any:
        if self._lone is not None:
            return self._lone[rows].copy()
        batches = [
            tuple(array[rows]) if leaf.dtype == "O" else array[rows].copy() for leaf, array in self._leaves
        ]
        return assemble(self._space, iter(batches))

    def read_one(self, row: int) -> Any:
        """One env's value, as an env gives it: a Discrete is an `int`."""
        values = (
            array[row]
            if leaf.dtype == "O"
            else int(array[row])
            if leaf.space["kind"] == "Discrete"
            else array[row].copy()
            for leaf, array in self._leaves
        )
        return assemble(self._space, values)

    def write_each(self, values: Any, count: int) -> None:
        """Write all rows from a sequence with one whole tree per env."""
        if self._space["kind"] not in ("Dict", "Tuple") or isinstance(values, Mapping):
            return self.write(slice(None), count, values)
        columns = []
        for leaf, _ in self._leaves:
            try:
                columns.append([pick(value, leaf.path) for value in values])
            except (LookupError, TypeError):
                raise ConfigError(
                    f"An action has no {leaf.label('action')}. Pass a list with one whole action per env."
                ) from None
        return self.write(slice(None), count, assemble(self._space, iter(columns)))

    def write(self, rows: Rows, count: int, batch: Any) -> None:
        """Write a batch of actions into these `count` rows. Refuses one that does not fit the space."""
        lone = self._lone
        if (
            lone is not None
            and type(batch) is np.ndarray
            and batch.dtype == lone.dtype
            and batch.shape == (count, *lone.shape[1:])
        ):
            lone[rows] = batch
            return
        for leaf, array in self._leaves:
            try:
                values = pick(batch, leaf.path)
                values = np.fromiter(values, object) if leaf.dtype == "O" else np.asarray(values)
                if values.shape != (count, *leaf.shape):
                    raise ValueError(f"its shape is {values.shape}")
                loses_fractions = values.dtype.kind == "f" and array.dtype.kind != "f"
                if loses_fractions and (values % 1).any():
                    raise ValueError("it has fractions")
                array[rows] = values
            except (LookupError, TypeError, ValueError, OverflowError) as error:
                message = (
                    f"{leaf.label('actions')} does not fit the action space: {error}. "
                    f"Pass one action per env: shape {(count, *leaf.shape)}, dtype {array.dtype}."
                )
                raise also(ConfigError(message), TypeError) from None
