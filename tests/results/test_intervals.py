"""The 95% intervals hold the truth in 95% of experiments, also when all seeds are scored on the same episodes."""

import numpy as np
import pytest

from corral.reporting import statistics

EXPERIMENTS = 1000
EPISODES = 10


def coverage(statistic, seeds, seed_spread, shared_spread, runs=1):
    """Of the true score, 0. The seeds of each of `runs` share their episodes."""
    generator = np.random.default_rng(seeds)
    returns = generator.normal(0, 0.3, (EXPERIMENTS, runs, seeds // runs, EPISODES))
    returns += generator.normal(0, seed_spread, (EXPERIMENTS, runs, seeds // runs, 1))
    returns += generator.normal(0, shared_spread, (EXPERIMENTS, runs, 1, EPISODES))
    luck = [statistics.pooled_luck((len(run), statistics.shared_luck(run)) for run in one) for one in returns]
    _, low, high = statistic(returns.mean(axis=-1).reshape(EXPERIMENTS, seeds).T, luck)
    return np.mean((low <= 0) & (high >= 0))


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
@pytest.mark.parametrize("statistic", [statistics.mean, statistics.interquartile_mean])
def test_an_interval_covers_the_truth_whichever_luck_is_the_larger(statistic, seeds):
    assert 0.935 <= coverage(statistic, seeds, seed_spread=1, shared_spread=0) <= 0.97
    assert 0.935 <= coverage(statistic, seeds, seed_spread=0, shared_spread=10) <= 0.97
    assert coverage(statistic, seeds, seed_spread=1, shared_spread=2) >= 0.935


def test_runs_with_episodes_of_their_own_can_be_pooled():
    assert coverage(statistics.mean, 10, seed_spread=0, shared_spread=10, runs=2) >= 0.935


@pytest.mark.parametrize("rate", [0.5, 0.8, 0.9])
def test_a_success_rate_is_covered_even_if_all_episodes_happen_to_succeed(rate):
    succeeded = np.random.default_rng(0).random((EXPERIMENTS, 1, EPISODES)).repeat(3, axis=1) < rate
    _, low, high = statistics.mean(succeeded.mean(axis=-1).T, list(map(statistics.shared_luck, succeeded)))
    assert np.mean((low <= rate) & (rate <= high)) >= 0.935


@pytest.mark.parametrize(
    ("probability", "degrees", "in_tables"),
    [(0.975, 1, 12.706), (0.975, 4, 2.776), (0.995, 9, 3.250), (0.05, 30, -1.697), (0.975, 1e6, 1.960)],
)
def test_students_quantiles_are_those_of_the_tables(probability, degrees, in_tables):
    assert statistics.student_quantile(probability, degrees) == pytest.approx(in_tables, abs=5e-4)


def test_a_failed_seed_leaves_no_mean_and_is_the_lowest_in_the_interquartile_mean():
    assert np.isnan(statistics.mean([1, 2, 3, -np.inf]).value)
    assert statistics.interquartile_mean([1, 2, 3, -np.inf]).value == 1.5
    assert np.isnan(statistics.interquartile_mean([1, 2, -np.inf, -np.inf]).value)
