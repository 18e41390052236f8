"""Turns a tree of observations into one vector of features."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.errors import ConfigError
from corral.host.spaces import Description, Leaf, leaves


def categories(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """For a leaf of discrete choices, flattened: how many values each choice has, and its lowest."""
    sizes: Any = 2 if leaf.space["kind"] == "MultiBinary" else leaf.space.get("nvec", leaf.space.get("n"))
    sizes, starts = (
        np.broadcast_to(values, leaf.shape).ravel() for values in (sizes, leaf.space.get("start", 0))
    )
    return sizes.astype(np.int64), starts.astype(np.int64)


class Features:
    """Box and MultiBinary leaves are flattened, and Discrete and MultiDiscrete ones become one-hot."""

    def __init__(self, space: Description) -> None:
        self.leaves = leaves(space)
        self._one_hots: list[tuple[np.ndarray, np.ndarray] | None] = []
        continuous = [np.zeros(0, bool)]
        for leaf in self.leaves:
            if leaf.dtype == "O":
                raise ConfigError(
                    f"{leaf.label('observation')} is a {leaf.space['kind']} space, which no network here can read. "
                    "Drop or encode it with a wrapper, such as Gymnasium's FilterObservation."
                )
            if leaf.space["kind"] in ("Discrete", "MultiDiscrete"):
                sizes, starts = categories(leaf)
                values = np.concatenate(
                    [start + np.arange(size) for size, start in zip(sizes, starts, strict=True)]
                )
                self._one_hots.append((np.repeat(np.arange(len(sizes)), sizes), values))
                continuous.append(np.zeros(len(values), bool))
            else:
                self._one_hots.append(None)
                continuous.append(np.full(math.prod(leaf.shape), leaf.space["kind"] == "Box"))
        self.continuous = np.concatenate(continuous)
        """[F] which features are worth normalising."""
        self.size = len(self.continuous)
        if self.size == 0:
            raise ConfigError("The observation space is empty. Give the env something to observe.")

    def encode(self, observations: Sequence[np.ndarray]) -> np.ndarray:
        """Leaves [..., *shape] become a new float32 array [..., F]."""
        parts = []
        for leaf, one_hot, values in zip(self.leaves, self._one_hots, observations, strict=True):
            if len(leaf.shape) != 1:
                values = values.reshape(*values.shape[: values.ndim - len(leaf.shape)], math.prod(leaf.shape))
            parts.append(values if one_hot is None else values[..., one_hot[0]] == one_hot[1])
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1, dtype=np.float32)
        return joined.astype(np.float32, order="C")
