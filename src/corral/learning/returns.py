"""Returns and advantages. Time is the last axis."""

import numpy as np


def decayed_sums(values: np.ndarray, decay: np.ndarray, initial: np.ndarray | float = 0.0) -> np.ndarray:
    """sums[t] = values[t] + decay[t] * sums[t - 1], where sums[-1] is `initial`."""
    sums, decay = np.moveaxis(values, -1, 0).copy(), np.ascontiguousarray(np.moveaxis(decay, -1, 0))
    previous = initial
    for current, factor in zip(sums, decay, strict=True):
        current += factor * previous
        previous = current
    return np.moveaxis(sums, 0, -1)


def advantages(
    reward: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    valid: np.ndarray,
    gamma: np.ndarray,
    gae_lambda: np.ndarray,
    ratio: np.ndarray | None = None,
) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al. 2016, eq. 16). `gamma` and `gae_lambda` are [P].

    All else is [P, N, T]. `next_values` is the value of each step's successor: at a time limit, of the final
    observation. An invalid step has advantage 0 and passes nothing back.

    Advantages plus values are the critic's targets: with `gae_lambda` 1, the n-step returns to the fragment's end.
    Given the `ratio` of the present policy's probabilities to those of the one that acted, they are V-trace's
    (Espeholt et al. 2018, eq. 1 and remark 2), with both weights truncated at 1.
    """
    gamma, gae_lambda = gamma[:, None, None], gae_lambda[:, None, None]
    errors = np.where(valid, reward + gamma * np.where(terminated, 0, next_values) - values, 0)
    decay = gamma * gae_lambda * (valid & ~terminated & ~truncated)
    if ratio is not None:
        weight = np.where(valid, np.minimum(ratio, 1), 0)
        errors, decay = weight * errors, weight * decay
    return decayed_sums(errors[..., ::-1], decay[..., ::-1])[..., ::-1]


def explained_variance(targets: np.ndarray, errors: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """[P] 1 - Var(errors) / Var(targets) over the valid steps [P, N, T]. A constant critic has 0, a perfect one 1."""
    count = np.maximum(np.count_nonzero(valid, axis=(1, 2)), 1)

    def variance(values: np.ndarray) -> np.ndarray:
        counted = values * valid
        mean = counted.sum(axis=(1, 2)) / count
        return np.einsum("pnt,pnt->p", counted, counted) / count - mean**2

    with np.errstate(divide="ignore", invalid="ignore"):
        return 1 - variance(errors) / variance(targets)
