"""Returns and advantages. Time is the last axis. All arguments are arrays, or all are tensors."""

from typing import Any

import numpy as np

from corral.data.tensors import contiguous, copied, library_of

_LONGEST_HORIZON = 1000


def horizon(gamma: np.ndarray) -> np.ndarray:
    """The discounted return of a reward of 1 on every step. It stays finite as `gamma` nears 1."""
    return 1 / np.maximum(1 - gamma, 1 / _LONGEST_HORIZON)


def decayed_sums(values: Any, decay: Any, initial: Any = 0.0) -> Any:
    """sums[t] = values[t] + decay[t] * sums[t - 1], where sums[-1] is `initial`."""
    moveaxis = library_of(values).moveaxis
    sums = copied(moveaxis(values, -1, 0))
    decay = contiguous(moveaxis(decay, -1, 0))
    previous = initial
    for current, factor in zip(sums, decay, strict=True):
        current += factor * previous
        previous = current
    return moveaxis(sums, 0, -1)


def advantages(
    reward: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    valid: Any,
    gamma: Any,
    gae_lambda: Any,
    ratio: Any = None,
) -> Any:
    """Generalised advantage estimates (Schulman et al. 2016, eq. 16). `gamma` and `gae_lambda` are [P].

    All else is [P, N, T]. `next_values` is the value of each step's successor: at a time limit, of the final
    observation. An invalid step has advantage 0 and passes nothing back.

    Advantages plus values are the critic's targets: with `gae_lambda` 1, the n-step returns to the fragment's end.
    Given the `ratio` of the present policy's probabilities to those of the one that acted, they are V-trace's
    (Espeholt et al. 2018, eq. 1 and remark 2), with both weights truncated at 1.
    """
    where, flip = library_of(values).where, library_of(values).flip
    gamma, gae_lambda = gamma[:, None, None], gae_lambda[:, None, None]
    errors = where(valid, reward + gamma * where(terminated, 0, next_values) - values, 0)
    decay = gamma * gae_lambda * (valid & ~terminated & ~truncated)
    if ratio is not None:
        weight = where(valid, ratio.clip(max=1), 0)
        errors, decay = weight * errors, weight * decay
    return flip(decayed_sums(flip(errors, (-1,)), flip(decay, (-1,))), (-1,))


def explained_variance(targets: Any, errors: Any, valid: Any) -> Any:
    """[P] 1 - Var(errors) / Var(targets) over the valid steps [P, N, T]. A constant critic has 0, a perfect one 1."""
    count = valid.sum(axis=(1, 2)).clip(min=1)

    def variance(values: Any) -> Any:
        counted = values * valid
        mean = counted.sum(axis=(1, 2)) / count
        return library_of(values).einsum("pnt,pnt->p", counted, counted) / count - mean**2

    with np.errstate(divide="ignore", invalid="ignore"):
        return 1 - variance(errors) / variance(targets)
