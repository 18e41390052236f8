"""Running means and variances, one set per member."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from corral.data.shared import Arrays
from corral.data.tensors import is_tensor, like, to_numpy
from corral.policy.features import Features
from corral.policy.spec import PolicySpec

LIMIT = 10.0
"""Normalised values are clipped to this many deviations."""
RSL_RL_MARGIN = 0.01
"""What rsl_rl adds to each deviation."""
VALUE_LIMIT = 5.0
"""A categorical critic's atoms reach this far to both sides of 0, in scaled rewards."""
LARGEST_RETURN = "return.largest"
REWARD_SQUARE = "return.reward_square"
IS_SCALED = "observation.is_scaled"
"""[P, F] in a state that normalises only some features: which ones."""
ROUNDING = 1e-12
"""A feature that moves by less than this, or than this share of its size, counts as constant."""
_FLOAT32_ROUNDING = 2 * float(np.finfo(np.float32).eps)
"""That share, for a feature that the env gives in float32."""
_FAINTEST = 1e-6
"""`Moments.scale` leaves a smaller deviation under a hundredth of the usual size, which no network learns from."""
_FEW_FEATURES = 12
NO_LIMIT = np.finfo(np.float32).max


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


def observation_weights(state: Arrays, spec: PolicySpec, features: Features) -> Arrays:
    """The `mean` and `scale` [P, F] of a learner's state, which leave all but the continuous features alone.

    If any features are not to be clipped, there is also each one's `limit`.
    A feature that has not varied gets a scale of 0: the networks have not learned what to make of a change in it.
    """
    if "observation.mean" not in state:
        return {}
    moments = Moments.within(state, "observation")
    chosen, deviation = is_normalised(state, features), np.sqrt(moments.variance)
    limits = {}
    if IS_SCALED in state:
        scale = 1 / np.maximum(deviation, ROUNDING * np.maximum(np.abs(moments.mean), 1))
        limits["limit"] = np.where(chosen, LIMIT, NO_LIMIT).astype(np.float32)
    elif spec.normaliser_margin:
        scale = 1 / (deviation + spec.normaliser_margin)
        limits["limit"] = np.full(deviation.shape, NO_LIMIT, np.float32)
    else:
        scale = moments.scale
    if spec.ignores_constants:
        faintest = ROUNDING if IS_SCALED in state else _FAINTEST
        scale = np.where(has_varied(moments, features, faintest), scale, 0)
    return {
        "mean": np.where(chosen, moments.mean, 0).astype(features.exact_dtype),
        "scale": np.where(chosen, scale, 1).astype(np.float32),
        **limits,
    }


def is_normalised(state: Arrays, features: Features) -> np.ndarray:
    """[F] or [P, F] which features the normaliser in a learner's state changes."""
    return np.asarray(state.get(IS_SCALED, features.continuous & ("observation.mean" in state)))


def has_varied(moments: Moments, features: Features, faintest: float = _FAINTEST) -> np.ndarray:
    """[P, F] whether a feature's deviation is beyond both the rounding of its dtype and the `faintest`."""
    rounding = np.abs(moments.mean) * np.where(features.is_wide, ROUNDING, _FLOAT32_ROUNDING)
    return np.asarray(np.sqrt(moments.variance) > np.maximum(rounding, faintest))


def without_idle_normaliser(weights: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
    """Acting weights and a learner's state, less a normaliser that has chosen no feature."""
    if IS_SCALED not in state or state[IS_SCALED].any():
        return weights, state
    return (
        {name: array for name, array in weights.items() if name not in ("mean", "scale", "limit")},
        {name: array for name, array in state.items() if not name.startswith("observation.")},
    )


def reward_scale(state: Arrays) -> np.ndarray:
    """[P] one over the deviation of the discounted return, or less if the largest would pass `VALUE_LIMIT`.

    For DQN it is one over the size of the rewards.
    """
    if REWARD_SQUARE in state:
        return np.asarray(1 / np.sqrt(state[REWARD_SQUARE][:, 0]))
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
    # NumPy is slow along a short axis, so few features are each laid out in one piece.
    centred = batch.swapaxes(1, 2).astype(np.float64, order="C" if batch.shape[2] <= _FEW_FEATURES else "K")
    mean = np.einsum("pfn->pf", centred) / size
    centred -= mean[..., None]
    return mean, np.einsum("pfn,pfn->pf", centred, centred) / size


def normalise(features: Any, mean: Any, scale: Any, limit: Any = LIMIT) -> Any:
    """Normalised float32 features, from an array or tensor that this overwrites.

    The mean is taken off first, so that float64 values far from zero keep their last digits.
    """
    if not isinstance(features, np.ndarray):
        if isinstance(mean, np.ndarray):
            mean, scale = like(features, mean), like(features, scale)
        return features.sub_(mean).float().mul_(scale).clamp_(-limit, limit)
    features -= mean
    features = features.astype(np.float32, copy=False)
    features *= scale
    return features.clip(-limit, limit, out=features)
