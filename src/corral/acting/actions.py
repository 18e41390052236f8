"""Maps a policy's samples onto an env's action space."""

import numpy as np

from corral.acting.features import categories
from corral.errors import ConfigError
from corral.host.spaces import Description, leaves

_UNBOUNDED = 1e9
"""A bound this large stands for "none". Actions are still clipped to it, so that they are always finite."""


class Actions:
    """A sample is a float32 vector: per dimension a value whose range [-1, 1] spans the bounds, or a choice."""

    def __init__(self, space: Description) -> None:
        if space["kind"] not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"):
            raise ConfigError(
                f"The action space is a {space['kind']}. Training needs Box, Discrete, MultiDiscrete or "
                "MultiBinary: convert it with a wrapper, such as Gymnasium's TransformAction."
            )
        (self.leaf,) = leaves(space)
        self.categories: tuple[int, ...] = ()
        """The size of each discrete choice. Empty for a Box."""
        if space["kind"] == "Box":
            low, high = (
                np.broadcast_to(space[end], self.leaf.shape).ravel().astype(float) for end in ("low", "high")
            )
            self.bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED)
            self.low, self.high = np.maximum(low, -_UNBOUNDED), np.minimum(high, _UNBOUNDED)
            self.centre = np.where(self.bounded, (self.low + self.high) / 2, 0.0)
            self.radius = np.where(self.bounded, (self.high - self.low) / 2, 1.0)
        else:
            sizes, starts = categories(self.leaf)
            self.categories = tuple(sizes.tolist())
            self.low, self.high = starts.astype(float), starts + sizes - 1.0
            self.centre, self.radius = self.low, np.ones(len(sizes))
        self.width = len(self.centre)
        self._rounded = space["kind"] == "Box" and np.dtype(self.leaf.dtype).kind != "f"

    def for_env(self, samples: np.ndarray) -> np.ndarray:
        """[rows, width] samples become [rows, *shape] actions within the bounds, NaN or not. They are float64."""
        actions = samples * self.radius
        actions += self.centre
        np.fmin(np.fmax(actions, self.low, out=actions), self.high, out=actions)
        return (actions.round() if self._rounded else actions).reshape(len(samples), *self.leaf.shape)
