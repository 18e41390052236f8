"""Maps a policy's samples onto an env's action space."""

import numpy as np

from corral.config.networks import CONVENTIONS
from corral.errors import ConfigError
from corral.host.data.spaces import UNBOUNDED, Description, leaves
from corral.policy.features import categories

_RADIUS_PER_BOUND = 1e-3
"""Beside a large one-sided bound, steps of 1 would be lost in float32."""


class Actions:
    """A sample is a float32 vector: per dimension a value whose range [-1, 1] spans the bounds, or a choice."""

    def __init__(self, space: Description, conventions: int = CONVENTIONS) -> None:
        if space["kind"] not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"):
            raise ConfigError(
                f"The action space is a {space['kind']}. Training needs Box, Discrete, MultiDiscrete or "
                "MultiBinary: convert it with a wrapper, such as Gymnasium's TransformAction."
            )
        (self.leaf,) = leaves(space)
        self.categories: tuple[int, ...] = ()
        """The size of each discrete choice. Empty for a Box."""
        if space["kind"] == "Box":
            self._map_box(conventions)
        else:
            sizes, starts = categories(self.leaf)
            self.categories = tuple(sizes.tolist())
            self.low, self.high = starts.astype(float), starts + sizes - 1.0
            self.centre, self.radius = self.low, np.ones(len(sizes))
        self.width = len(self.centre)
        self._rounded = space["kind"] == "Box" and np.dtype(self.leaf.dtype).kind != "f"

    def _map_box(self, conventions: int) -> None:
        leaf = self.leaf
        low = np.broadcast_to(leaf.space["low"], leaf.shape).ravel().astype(float)
        high = np.broadcast_to(leaf.space["high"], leaf.shape).ravel().astype(float)
        # An open side is still clipped, far out, so that actions are always finite.
        far_below = -UNBOUNDED * np.maximum(-high, 1)
        far_above = UNBOUNDED * np.maximum(low, 1)
        if conventions == 1:
            far_below, far_above = np.full_like(low, -UNBOUNDED), np.full_like(high, UNBOUNDED)
        self.bounded = (low > far_below) & (high < far_above)
        largest = float(np.finfo(leaf.dtype).max) if np.dtype(leaf.dtype).kind == "f" else np.inf
        self.low = np.maximum(np.maximum(low, far_below), -largest)
        self.high = np.minimum(np.minimum(high, far_above), largest)

        open_radius = np.maximum(_RADIUS_PER_BOUND * np.abs(np.clip(0, self.low, self.high)), 1)
        # On or beyond a bound most samples would be clipped to it, and then nothing tells them apart.
        open_centre = np.clip(0, self.low + open_radius, self.high - open_radius)
        if conventions == 1:
            open_centre, open_radius = np.zeros_like(low), np.ones_like(low)
        self.centre = np.where(self.bounded, (self.low + self.high) / 2, open_centre)
        self.radius = np.where(self.bounded, (self.high - self.low) / 2, open_radius)

    def for_env(self, samples: np.ndarray) -> np.ndarray:
        """[rows, width] samples become [rows, *shape] actions within the bounds, NaN or not. They are float64."""
        actions = samples * self.radius
        actions += self.centre
        np.fmin(np.fmax(actions, self.low, out=actions), self.high, out=actions)
        return (actions.round() if self._rounded else actions).reshape(len(samples), *self.leaf.shape)
