"""Means and interquartile means over seeds, with 95% intervals.

An interval has two parts: how the seeds differ, and the luck of any episodes on which all were scored. Each is a
Student-t margin with its own degrees of freedom, and their squares add up (Banerjee's bound).
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
FEWEST_TRIMMED = 4
"""With fewer seeds than this, the interquartile mean is the mean."""
_UNSEEN_OUTCOMES = np.array([0.0, 0.0, 1.0, 1.0])
"""Added to episodes that only succeed or fail, as by Agresti and Coull. Ten successes in ten prove no certainty."""


class Estimate(NamedTuple):
    """A statistic, and the ends of its interval. Each is a number, or one for each point. NaN is unknown."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __str__(self) -> str:
        interval = "" if np.isnan(self.low) else f" [{number(self.low)}, {number(self.high)}]"
        return number(self.value) + interval


def mean(values: ArrayLike, luck: ArrayLike = 0.0) -> Estimate:
    """Of `values` [seeds] or [seeds, points]. If a seed has no finite value, there is no mean.

    `luck` is the margin for episodes that the seeds shared, as `shared_luck` gives it.
    """
    return _estimate(np.asarray(values, float), 0, luck)


def interquartile_mean(values: ArrayLike, luck: ArrayLike = 0.0) -> Estimate:
    """The mean without the lowest and the highest quarter of the seeds, each rounded down to whole seeds.

    A seed that failed may be given as minus infinity, and is then among the lowest.
    """
    values = np.asarray(values, float)
    return _estimate(values, len(values) // 4, luck)


def bounded(estimate: Estimate, measure: str, values: ArrayLike) -> Estimate:
    """The interval of a success rate ends at 0 and at 1. Of other measures, the possible values are unknown."""
    is_rate = "success" in measure.lower() and not (np.less(values, 0) | np.greater(values, 1)).any()
    return Estimate(*(np.clip(part, 0, 1) for part in estimate)) if is_rate else estimate


def shared_luck(values: ArrayLike) -> float:
    """How far the luck of their episodes may have moved all seeds' scores together, at 95%.

    `values` [seeds, episodes] has NaN where an episode lacks the measure. With one episode, the luck is unknown: NaN.
    """
    table = np.asarray(values, float)
    table = table[np.isfinite(table).any(axis=1)]
    seeds, episodes = table.shape
    if seeds < 2:
        return 0.0
    if episodes < 2:
        return math.nan
    is_known = np.isfinite(table)
    if np.isin(table[is_known], (0, 1)).all():
        table = np.hstack([table, np.tile(_UNSEEN_OUTCOMES, (seeds, 1))])
        is_known = np.isfinite(table)
    unit = np.abs(table[is_known]).max()
    table = np.where(is_known, table / unit, 0)
    counts = is_known.sum(axis=1, keepdims=True)
    shifts = is_known * (table - table.sum(axis=1, keepdims=True) / counts) * table.shape[1] / counts
    # What is left of the squared sum without the squares is the products of two different seeds.
    products = np.sum(shifts.sum(axis=0) ** 2) - np.sum(shifts**2)
    covariance = max(products, 0) / (seeds * (seeds - 1) * (table.shape[1] - 1))
    return float(unit * _margin(math.sqrt(covariance / episodes), episodes - 1))


def pooled_luck(parts: Iterable[tuple[int, ArrayLike]]) -> np.ndarray:
    """The luck of a pool of seeds, from each set of episodes: how many of the seeds played it, and its luck.

    Only pairs of seeds that shared episodes count. The rest of the luck shows in how the seeds differ.
    """
    parts = list(parts)
    seeds = sum(count for count, _ in parts)
    weighted = [
        np.asarray(luck) * math.sqrt(count * (count - 1) / (seeds * (seeds - 1)))
        for count, luck in parts
        if count > 1
    ]
    return np.asarray(functools.reduce(np.hypot, weighted, np.zeros(())))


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


def _estimate(values: np.ndarray, trimmed: int, luck: ArrayLike) -> Estimate:
    """Without `trimmed` seeds at each end. Their spread is that of the winsorised values (Yuen 1974)."""
    kept = np.sort(values, axis=0)[trimmed : len(values) - trimmed]
    is_known = np.isfinite(kept).all(axis=0) & ~np.isnan(values).any(axis=0)
    kept = np.where(is_known, kept, np.nan)
    # Rounding must not put a statistic outside the scores, as it would where all are equal.
    value = np.clip(kept.mean(axis=0), kept[0], kept[-1])
    if len(kept) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    deviations = np.clip(values, kept[0], kept[-1]) - value
    spread = np.hypot.reduce(deviations - deviations.mean(axis=0), axis=0)  # Squares could overflow.
    if trimmed:  # Yuen's own interval covers only 94% with a handful of seeds.
        spread = spread * math.sqrt(len(values) / (len(values) - 1.5))
    margin = np.hypot(_margin(spread / math.sqrt(len(kept) * (len(kept) - 1)), len(kept) - 1), luck)
    return Estimate(value, value - margin, value + margin)


def _margin(standard_error: ArrayLike, degrees: int) -> np.ndarray:
    return student_quantile((1 + CONFIDENCE) / 2, degrees) * np.asarray(standard_error)
