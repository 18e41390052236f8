"""Means and interquartile means over seeds, with bootstrap intervals (Agarwal et al. 2021)."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
FEWEST_TRIMMED = 4
"""With fewer seeds than this, the interquartile mean is the mean."""
_RESAMPLES = 2000
_FEWEST_RESAMPLES = 500
_MOST_WEIGHTS = 1_000_000


class Estimate(NamedTuple):
    """A statistic, and the ends of its percentile bootstrap interval. Each is a number, or one for each point."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __str__(self) -> str:
        return f"{number(self.value)} [{number(self.low)}, {number(self.high)}]"


def mean(values: ArrayLike) -> Estimate:
    """Of `values` [seeds] or [seeds, points]."""
    return _estimate(np.asarray(values, float), trimmed=0)


def interquartile_mean(values: ArrayLike) -> Estimate:
    """The mean without the lowest and the highest quarter of the seeds, each rounded down to whole seeds."""
    values = np.asarray(values, float)
    return _estimate(values, trimmed=len(values) // 4)


@functools.lru_cache(maxsize=1024)
def student_quantile(probability: float, degrees: float) -> float:
    """The value that Student's t stays below with this probability. Its `degrees` of freedom are 1 or more."""
    # With t = sqrt(degrees) tan(angle), the angle's density is proportional to cos(angle) ** (degrees - 1).
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 4097)
    areas = np.cumsum([0, *np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1)])
    angle = np.interp(abs(2 * probability - 1), areas / areas[-1], edges)
    return math.copysign(math.sqrt(degrees) * math.tan(angle), probability - 0.5)


def number(value: ArrayLike) -> str:
    """With as many digits as a reader compares."""
    value = float(np.asarray(value))
    return "-" if np.isnan(value) else f"{value:.1f}" if 10 <= abs(value) < 1e9 else f"{value:.3g}"


def _estimate(values: np.ndarray, trimmed: int) -> Estimate:
    ranked = np.sort(values, axis=0)
    resampled = np.sort(ranked.T @ _resampling_weights(len(ranked), trimmed).T)
    outside = round(resampled.shape[-1] * (1 - CONFIDENCE) / 2)
    low, high = resampled.T[[outside, -1 - outside]]
    value = ranked[trimmed : len(ranked) - trimmed].mean(axis=0)
    # Rounding must not put a statistic outside the scores, as it would where all are equal.
    return Estimate(*np.clip([value, low, high], ranked[0], ranked[-1]))


@functools.lru_cache(maxsize=4)
def _resampling_weights(seeds: int, trimmed: int) -> np.ndarray:
    """[resamples, seeds] the weight of each rank in a resample's trimmed mean.

    A resample is how often it draws each rank. So it is in order already, and serves every point of a curve.
    """
    resamples = int(np.clip(_MOST_WEIGHTS // seeds, _FEWEST_RESAMPLES, _RESAMPLES))
    draws = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), resamples)
    kept_up_to_rank = draws.cumsum(axis=1).clip(trimmed, seeds - trimmed)
    return np.diff(kept_up_to_rank, axis=1, prepend=trimmed) / (seeds - 2 * trimmed)
