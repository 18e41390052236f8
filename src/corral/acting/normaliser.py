"""Running means and variances, one set per member."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from corral.host.shared import Arrays
from corral.host.tensors import is_tensor, like, to_numpy

LIMIT = 10.0
"""Normalised values are clipped to this many deviations."""


@dataclass(frozen=True)
class Moments:
    """A view of three arrays of a learner's state: count [P, 1], mean [P, F] and variance [P, F]."""

    count: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def add_to(cls, state: Arrays, name: str, members: int, width: int) -> Self:
        moments = cls(np.zeros((members, 1)), np.zeros((members, width)), np.ones((members, width)))
        state.update({f"{name}.{part}": array for part, array in vars(moments).items()})
        return moments

    @classmethod
    def within(cls, state: Arrays, name: str) -> Self:
        return cls(*(state[f"{name}.{part}"] for part in ("count", "mean", "variance")))

    def merge(self, batch: Any) -> None:
        """Take in a batch [P, n, F], by the parallel formula of Chan et al. (1979)."""
        size = batch.shape[1]
        if is_tensor(batch):
            mean, variance = to_numpy(batch.double().mean(1)), to_numpy(batch.double().var(1, correction=0))
        else:
            centred = batch.astype(np.float64)
            mean = np.einsum("pnf->pf", centred) / size
            centred -= mean[:, None]
            variance = np.einsum("pnf,pnf->pf", centred, centred) / size
        share, shift = size / (self.count + size), mean - self.mean
        self.variance[:] = (1 - share) * (self.variance + share * shift**2) + share * variance
        self.mean[:] += share * shift
        self.count[:] += size

    @property
    def scale(self) -> np.ndarray:
        return 1 / np.sqrt(self.variance + 1e-8)


def normalise(features: Any, mean: Any, scale: Any) -> Any:
    """Works in place, on an array or a tensor."""
    if not isinstance(features, np.ndarray):
        if isinstance(mean, np.ndarray):
            mean, scale = like(features, mean), like(features, scale)
        return features.sub_(mean).mul_(scale).clamp_(-LIMIT, LIMIT)
    features -= mean
    features *= scale
    # np.clip costs several microseconds more, on every step.
    return np.maximum(np.minimum(features, LIMIT, out=features), -LIMIT, out=features)
