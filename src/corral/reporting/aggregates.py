"""One method's scores on several tasks as one number, with a 95% interval. Each task counts the same.

The tasks are fixed, and the seeds are random. So the variance is a sum over tasks, and its degrees of freedom are those
of Welch and Satterthwaite. Unlike a bootstrap's, such an interval is not far too narrow with three seeds.
"""

import math
from collections.abc import Sequence

import numpy as np

from corral.reporting.statistics import CONFIDENCE, Estimate, student_quantile


def mean(scores: Sequence[np.ndarray], luck: Sequence[float]) -> Estimate:
    """Of each task's `scores` [seeds]. Its `luck` is the margin for episodes that those seeds shared."""
    return _estimate(scores, luck, trimmed_share=0)


def interquartile_mean(scores: Sequence[np.ndarray], luck: Sequence[float]) -> Estimate:
    """Of all tasks' seeds together, without the lowest and the highest quarter (Agarwal et al. 2021)."""
    count = sum(map(len, scores))
    return _estimate(scores, luck, trimmed_share=count // 4 / count)


def _estimate(scores: Sequence[np.ndarray], luck: Sequence[float], trimmed_share: float) -> Estimate:
    values = np.concatenate(scores)
    order = np.argsort(values)
    weights = np.concatenate([np.full(len(own), 1 / len(own) / len(scores)) for own in scores])[order]
    kept = np.diff(np.append(0, weights.cumsum()).clip(trimmed_share, 1 - trimmed_share))
    value = np.average(values[order], weights=kept)
    margin = math.nan
    if min(map(len, scores)) > 1:
        # A trimmed mean varies as the mean of the winsorised values does, over the share that is kept (Yuen 1974).
        lowest, highest = values[order][kept > 1e-12][[0, -1]]
        winsorised = [own.clip(lowest, highest) / (1 - 2 * trimmed_share) for own in scores]
        # With few seeds that can be far too little, so the margin is never less than the mean's.
        of_seeds = max(_margin_of_sum(winsorised), _margin_of_sum(scores))
        margin = math.hypot(of_seeds, *luck) / len(scores)
    return Estimate(*map(np.asarray, (value, value - margin, value + margin)))


def _margin_of_sum(samples: Sequence[np.ndarray]) -> float:
    """Of the sum of the samples' means."""
    variances = np.array([own.var(ddof=1) / len(own) for own in samples])
    if not variances.any():
        return 0.0
    shares = variances / variances.sum()
    degrees = 1 / np.sum(shares**2 / [len(own) - 1 for own in samples])
    return student_quantile((1 + CONFIDENCE) / 2, float(degrees)) * math.sqrt(variances.sum())
