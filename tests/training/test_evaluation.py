"""Evaluation and loading use the training statistics, and count episodes fairly."""

import subprocess
import sys

import numpy as np
import pytest
from insides import bare_trainer
from toys import Counter, HitTheMark, failing_counter

import corral
from corral.policy.acting import PopulationPolicy

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


@pytest.fixture
def counting_run(tmp_path):
    return corral.train(
        corral.Config(env=Counter, steps=1, num_envs=2, backend="inline", out=tmp_path / "run")
    ).folder


def test_short_episodes_are_not_favoured(counting_run):
    lengths = iter([1, 100])
    result = corral.evaluate(counting_run, 4, env=lambda: Counter(next(lengths)))
    assert (result.episodes, result.mean_length, result.returns) == (4, 50.5, (1, 1, 100, 100))


def test_evaluation_ends_even_if_episodes_do_not(counting_run):
    endless = {"env_kwargs": {"length": 10**9}}
    assert corral.evaluate(counting_run, 3, eval_max_episode_steps=7, **endless).returns == (7, 7, 7)
    result = corral.evaluate(counting_run, 1, **endless)
    assert (result.mean_return, result.capped) == (30_000, 1)


def test_an_episode_cut_by_a_crash_is_played_again(counting_run, tmp_path):
    failure = {"length": 9, "fault": "segfault", "at": 4, "marker": tmp_path / "failed"}
    assert (
        corral.evaluate(counting_run, 4, env=failing_counter, env_kwargs=failure, backend="process").returns
        == (9,) * 4
    )
    assert (tmp_path / "failed").exists()


def test_a_snapshot_alone_gives_the_trainers_actions_in_a_new_process(tmp_path):
    config = corral.Config(env=HitTheMark, steps=6000, backend="inline", out=tmp_path)
    observations = np.linspace(999, 1001, 5)[:, None]
    with bare_trainer(config) as trainer:
        while trainer.step < config.steps:
            trainer.learn(trainer.collect())
        acting = PopulationPolicy(trainer.learner.policy, trainer.learner.engine.acting, np.zeros(5, int))
        acting.load(trainer.learner.weights(trainer.population.fragments))
        (expected,) = acting.choose([observations])
    corral.train(config)
    source = f"import corral; print(*corral.load({str(tmp_path)!r})({observations.tolist()})[:, 0].tolist())"
    printed = subprocess.check_output([sys.executable, "-c", source], text=True)
    assert [float(word) for word in printed.split()] == expected[:, 0].tolist()
    assert expected[-1] - expected[0] > 1  # Without the statistics, all five would look alike.


def test_evaluation_reports_raw_returns_and_changes_nothing(tmp_path):
    run = corral.train(corral.Config(env="Pendulum-v1", steps=1, backend="inline", out=tmp_path))
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    many, few = corral.evaluate(run.folder, 32), corral.evaluate(run.folder, 3, workers=2, backend="process")
    assert few.returns == many.returns[0:6:2]  # Running statistics would make these depend on the other envs.
    assert -1900 < many.mean_return < -900
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def test_the_best_member_is_the_default(tmp_path):
    rates = {"learning_rate": (0, 3e-3, 0)}
    run = corral.train(corral.Config(env="CartPole-v1", steps=8000, population=3, ppo=rates, out=tmp_path))
    assert run.best_member == corral.load(tmp_path).member == corral.evaluate(tmp_path, 1).member == 1
    assert corral.load(tmp_path, member=2).member == 2
    with pytest.raises(corral.ConfigError, match="at most 2"):
        corral.load(tmp_path, member=3)


def test_a_policy_takes_one_observation_or_a_batch_and_refuses_the_rest(tmp_path):
    policy = corral.load(
        corral.train(corral.Config(env="CartPole-v1", steps=1, backend="inline", out=tmp_path)).folder
    )
    observations = np.random.default_rng(0).normal(size=(9, 4))
    assert policy(observations).tolist() == [policy(one) for one in observations]
    assert isinstance(policy(observations[0]), np.int64)
    with pytest.raises(corral.ConfigError, match=r"shape \(4,\)"):
        policy((observations[0], {}))


def test_an_env_that_could_not_be_written_down_is_asked_for(tmp_path):
    corral.train(corral.Config(env=lambda: Counter(), steps=1, backend="inline", out=tmp_path))
    with pytest.raises(corral.ConfigError, match=r"env=\.\.\."):
        corral.evaluate(tmp_path)
    assert corral.evaluate(tmp_path, env=Counter).mean_return == 3
    with pytest.raises(corral.ConfigError, match="observation_space"):
        corral.evaluate(tmp_path, env="CartPole-v1")
