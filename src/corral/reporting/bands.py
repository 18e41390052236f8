"""A statistic over seeds along their curves, with its interval."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from corral.reporting import charts, statistics
from corral.reporting.charts import Band
from corral.reporting.log import Log
from corral.reporting.results import ranked_with_failures

Statistic = Callable[[np.ndarray, np.ndarray], statistics.Estimate]
"""Of the seeds' values and their luck."""
Placing = Callable[[Log, np.ndarray], np.ndarray]
"""From a run's steps to their places on a chart's axis."""


class _Seed(NamedTuple):
    log: Log
    has_diverged: bool
    x: np.ndarray
    values: np.ndarray
    luck: np.ndarray


def band(sampled: Sequence[tuple[Log, int]], key: str, place: Placing, statistic: Statistic) -> Band | None:
    """Of these runs' members. It spans what all have reached, and has only the points where the statistic is known."""
    seeds = [_seed(log, member, key, place) for log, member in sampled]
    if len(seeds) < 2 or not all(len(seed.x) for seed in seeds):
        return None
    spans = [seed.x for seed in seeds if not seed.has_diverged] or [seed.x for seed in seeds]
    first, last = max(x[0] for x in spans), min(x[-1] for x in spans)
    places = np.unique(spans[0].clip(first, last))
    values = np.array([np.interp(places, seed.x, seed.values) for seed in seeds])
    sharing = collections.Counter(seed.log for seed in seeds)
    longest_last = sorted(seeds, key=lambda seed: len(seed.x))
    luck = {seed.log: (sharing[seed.log], np.interp(places, seed.x, seed.luck)) for seed in longest_last}
    estimate = statistic(ranked_with_failures(key, values), statistics.pooled_luck(luck.values()))
    value, low, high = statistics.bounded(estimate, key, values)
    is_known = np.isfinite(value)
    if first > last or not is_known.any():
        return None
    # Where the interval is unknown, only the line is left.
    edges = np.array([value, np.fmin(low, value), np.fmax(high, value)])
    return Band(places[is_known], statistics.Estimate(*edges[:, is_known]))


def _seed(log: Log, member: int, key: str, place: Placing) -> _Seed:
    steps, values = charts.thinned(log.curve_with_gaps(key, member))
    return _Seed(log, member in log.diverged, place(log, steps), values, log.luck(key, steps))
