"""Turns a tree of observations into one vector of features, and leaves for an encoder."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.acting.images import as_image
from corral.errors import ConfigError
from corral.host.spaces import Description, Leaf, for_policy, leaves
from corral.host.tensors import like


def categories(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """For a leaf of discrete choices, flattened: how many values each choice has, and its lowest."""
    sizes: Any = 2 if leaf.space["kind"] == "MultiBinary" else leaf.space.get("nvec", leaf.space.get("n"))
    sizes, starts = (
        np.broadcast_to(values, leaf.shape).ravel() for values in (sizes, leaf.space.get("start", 0))
    )
    return sizes.astype(np.int64), starts.astype(np.int64)


class Features:
    """Box and MultiBinary leaves are flattened, and Discrete and MultiDiscrete ones become one-hot.

    The leaves that an encoder reads stay raw: images for "cnn", none for "flat", and all for the user's own.
    A privileged group is never raw, and its features come last.
    """

    def __init__(self, space: Description, encoder: object = "flat") -> None:
        self.leaves, public = leaves(space), len(leaves(for_policy(space)))
        self._windows: dict[int, tuple] = {}
        self.one_hots: dict[int, tuple[np.ndarray, np.ndarray] | None] = {}
        """By the position of each leaf that is not raw: per feature, which choice it shows and which value."""
        continuous = [np.zeros(0, bool)]
        for index, leaf in enumerate(self.leaves):
            if leaf.dtype == "O":
                raise ConfigError(
                    f"{leaf.label('observation')} is a {leaf.space['kind']} space, which no network here can read. "
                    "Drop or encode it with a wrapper, such as Gymnasium's FilterObservation."
                )
            if index < public and encoder not in ("flat", "cnn"):
                self._windows[index] = (...,)
            elif index < public and encoder == "cnn" and (image := as_image(leaf)):
                self._windows[index] = image.window
            elif leaf.space["kind"] in ("Discrete", "MultiDiscrete"):
                sizes, starts = categories(leaf)
                values = np.concatenate(
                    [start + np.arange(size) for size, start in zip(sizes, starts, strict=True)]
                )
                self.one_hots[index] = (np.repeat(np.arange(len(sizes)), sizes), values)
                continuous.append(np.zeros(len(values), bool))
            else:
                self.one_hots[index] = None
                continuous.append(np.full(math.prod(leaf.shape), leaf.space["kind"] == "Box"))
        self.continuous = np.concatenate(continuous)
        """[F] which features are worth normalising."""
        self.size = len(self.continuous)
        self.privileged = sum(map(len, continuous[len(continuous) - len(self.leaves) + public :]))
        """How many of them only a critic may read."""
        self.raw = [
            self.leaves[index]._replace(shape=np.broadcast_to(0, self.leaves[index].shape)[window].shape)
            for index, window in self._windows.items()
        ]
        """The leaves as `pick_raw` gives them."""
        self.raw_bytes = sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in self.raw)
        if self.size + self.raw_bytes == 0:
            raise ConfigError("The observation space is empty. Give the env something to observe.")

    def encode(self, observations: Sequence[np.ndarray]) -> np.ndarray:
        """Leaves [..., *shape] become a new float32 array [..., F]. Tensors stay on their device."""
        if not self.one_hots:
            batch = observations[0].shape[: observations[0].ndim - len(self.leaves[0].shape)]
            return like(observations[0], np.zeros((*batch, 0), np.float32))
        parts: list[Any] = []
        for index, one_hot in self.one_hots.items():
            leaf, values = self.leaves[index], observations[index]
            if len(leaf.shape) != 1:
                values = values.reshape(*values.shape[: values.ndim - len(leaf.shape)], math.prod(leaf.shape))
            parts.append(values if one_hot is None else values[..., one_hot[0]] == like(values, one_hot[1]))
        if not isinstance(parts[0], np.ndarray):
            return sys.modules["torch"].cat([part.float() for part in parts], dim=-1)
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1, dtype=np.float32)
        return joined.astype(np.float32, order="C")

    def pick_raw(self, observations: Sequence[Any]) -> list[Any]:
        """Views of what the encoder reads, from arrays or tensors [..., *shape]."""
        return [observations[index][window] for index, window in self._windows.items()]
