"""Evaluations as named measures, such as `eval_return_mean`: for the log, and for statistics."""

from collections.abc import Sequence

import numpy as np

from corral.learning.episodes import mean_and_count
from corral.learning.learner import Metrics
from corral.reporting import statistics
from corral.reporting.results import count_keys, luck_key
from corral.training.evaluation.evaluator import Evaluation

RETURN, LENGTH, INFO = "eval_return_mean", "eval_length_mean", "eval_info/"


def measures_of(evaluations: Sequence[Evaluation]) -> list[str]:
    keys = sorted({key for one in evaluations for key in one.info})
    return [RETURN, LENGTH, *(INFO + key for key in keys)]


def by_episode(evaluations: Sequence[Evaluation], measure: str) -> list[np.ndarray]:
    """For each evaluation, [episodes] the values of which a measure is the mean. NaN where an episode has none."""
    if measure == RETURN:
        return [np.array(one.returns) for one in evaluations]
    if measure == LENGTH:
        return [np.where(one.failed, np.nan, one.lengths) for one in evaluations]
    key = measure.removeprefix(INFO)
    if_missing = 0.0 if any(key in one.flags for one in evaluations) else np.nan
    return [np.array([info.get(key, if_missing) for info in one.infos]) for one in evaluations]


def as_metrics(evaluations: Sequence[Evaluation]) -> Metrics:
    """By name, a value for each of some members that played the same episodes."""
    metrics = {
        "eval_non_finite": np.array([one.non_finite for one in evaluations], float),
        "eval_crashed": np.array([one.crashed for one in evaluations], float),
    }
    for measure in measures_of(evaluations):
        table = np.array(by_episode(evaluations, measure))
        metrics[measure], counts = mean_and_count(table)
        if measure.startswith(INFO) and np.isnan(table).any():
            metrics[count_keys(measure)["count"]] = counts.astype(float)
        if len(evaluations) > 1:
            metrics[luck_key(measure)] = np.full(len(evaluations), statistics.shared_luck(table))
    return metrics


def differ_clearly(some: Sequence[Evaluation], others: Sequence[Evaluation]) -> bool:
    """Whether two ways to play the same episodes earn different returns, beyond the luck of those episodes."""
    first, second = (np.mean([one.returns for one in own], axis=0) for own in (some, others))
    if np.isnan(first).all() != np.isnan(second).all():  # Only one way has a score.
        return True
    _, low, high = statistics.mean(first - second)
    return bool(low > 0 or high < 0)
