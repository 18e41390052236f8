"""Running means and variances, one set per member."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from corral.host.data.shared import Arrays
from corral.host.data.tensors import is_tensor, like, to_numpy

LIMIT = 10.0
"""Normalised values are clipped to this many deviations."""
VALUE_LIMIT = 5.0
"""A categorical critic's atoms reach this far to both sides of 0, in scaled rewards."""
LARGEST_RETURN = "return.largest"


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
        """Take in a batch [P, n, F]."""
        self.merge_summary(batch.shape[1], *summarise(batch))

    def merge_summary(self, size: int | np.ndarray, mean: np.ndarray, variance: np.ndarray) -> None:
        """Take in the mean and variance [P, F] of `size` values, by the formula of Chan et al. (1979).

        A3C's actors share these arrays with no lock, and one may stand still anywhere in here while the others
        go on. So it drops a result that has been overtaken. If it is overtaken later still, it writes its own
        count last, which gives its stale values no more weight than they had.
        """
        count = self.count.copy()
        share = size / (count + size)
        shift = mean - self.mean
        new_variance = (1 - share) * (self.variance + share * shift**2) + share * variance
        new_mean = self.mean + share * shift
        if np.array_equal(count, self.count):
            self.variance[:] = new_variance
            self.mean[:] = new_mean
            self.count[:] = count + size

    @property
    def scale(self) -> np.ndarray:
        return 1 / np.sqrt(self.variance + 1e-8)


def observation_weights(state: Arrays, continuous: np.ndarray, dtype: Any) -> Arrays:
    """The `mean` and `scale` [P, F] of a learner's state, which leave all but the `continuous` features alone."""
    if "observation.mean" not in state:
        return {}
    moments = Moments.within(state, "observation")
    return {
        "mean": np.where(continuous, moments.mean, 0).astype(dtype),
        "scale": np.where(continuous, moments.scale, 1).astype(np.float32),
    }


def reward_scale(state: Arrays) -> np.ndarray:
    """[P] one over the deviation of the discounted return, or less if the largest would pass `VALUE_LIMIT`."""
    scale = Moments.within(state, "return").scale
    if LARGEST_RETURN in state:
        scale = np.minimum(scale, VALUE_LIMIT / np.maximum(state[LARGEST_RETURN], 1e-8))
    return scale[:, 0]


def summarise(batch: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance [P, F] of an array or tensor [P, n, F], in float64."""
    if is_tensor(batch):
        exact = batch.double()
        return to_numpy(exact.mean(1)), to_numpy(exact.var(1, correction=0))
    size = batch.shape[1]
    centred = batch.astype(np.float64)
    mean = np.einsum("pnf->pf", centred) / size
    centred -= mean[:, None]
    return mean, np.einsum("pnf,pnf->pf", centred, centred) / size


def normalise(features: Any, mean: Any, scale: Any) -> Any:
    """Normalised float32 features, from an array or tensor that this overwrites.

    The mean is taken off first, so that float64 values far from zero keep their last digits.
    """
    if not isinstance(features, np.ndarray):
        if isinstance(mean, np.ndarray):
            mean, scale = like(features, mean), like(features, scale)
        return features.sub_(mean).float().mul_(scale).clamp_(-LIMIT, LIMIT)
    features -= mean
    features = features.astype(np.float32, copy=False)
    features *= scale
    # np.clip costs several microseconds more, on every step.
    return np.maximum(np.minimum(features, LIMIT, out=features), -LIMIT, out=features)
