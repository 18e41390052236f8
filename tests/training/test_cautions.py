"""What is scored is what was trained, or Corral says why not."""

import warnings

import numpy as np
import pytest
from faulty_envs import BlowsUp
from gymnasium import spaces
from senses import metrics, train
from toys import Counter, MatchTheCue
from unusual_envs import Drawn

import corral


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "MountainCarContinuous-v0", MatchTheCue])
def test_an_ordinary_env_gets_no_warning(env, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", corral.CorralWarning)
        run = train(tmp_path, env, steps=4096)
        assert corral.evaluate(run.folder, 2).episodes == 2


def test_episodes_that_never_end_are_named(tmp_path):
    with pytest.warns(corral.CorralWarning, match="no episode has ended in 128 steps"):
        run = train(tmp_path, Counter, env_kwargs={"length": 10**9}, steps=256, num_envs=2)

    assert run.assumed["episodes"].startswith("no time limit is declared")


def test_evaluation_after_training_plays_other_episodes_than_during_it(tmp_path):
    run = train(tmp_path, "Pendulum-v1", steps=2048, eval_steps=2048, eval_episodes=1)

    once, again = (corral.evaluate(run.folder, 8).returns for _ in range(2))
    assert once == again
    assert metrics(run)[-1]["eval_return_mean"] not in once


@pytest.mark.parametrize("algo", ["ppo", "appo"])
def test_a_misspelt_rank_by_is_refused_on_a_batched_simulator(algo, tmp_path):
    with pytest.raises(corral.ConfigError, match="sucess"):
        train(tmp_path, "vector/CartPole-v1", algo=algo, population=2, pbt=True, rank_by="sucess", steps=4096)


def test_pbt_stops_at_once_for_a_rank_by_that_is_nearly_a_known_one(tmp_path):
    with pytest.warns(corral.CorralWarning), pytest.raises(corral.ConfigError, match="Did you mean return"):
        train(tmp_path, "CartPole-v1", population=2, pbt=True, rank_by="retrun", steps=10**9)


def test_a_mismatch_with_the_trained_env_shows_the_key_and_both_sides(tmp_path):
    def arm(joints=3, reach=1.0):
        return Drawn(
            spaces.Dict(arm=spaces.Box(0, 1, (joints,))), spaces.Box(-reach, reach, (1,), np.float32)
        )

    run = train(tmp_path, arm, steps=1)

    with pytest.raises(
        corral.ConfigError, match=r"observation\['arm'\] was a Box of shape \(3,\).*now .*\(4,\)"
    ):
        corral.evaluate(run.folder, env=arm, env_kwargs={"joints": 4})
    with pytest.warns(corral.CorralWarning, match="of action was -?1 in training, and is now -?2"):
        corral.evaluate(run.folder, 1, env=arm, env_kwargs={"reach": 2.0})


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_episodes_that_blow_up_are_counted_in_training_and_scored_in_evaluation(tmp_path):
    run = train(tmp_path, BlowsUp, env_kwargs={"age": 3, "times": 2}, num_envs=2, steps=256)

    assert (run.restarts, metrics(run)[-1]["non_finite"]) == (0, 2)
    result = corral.evaluate(run.folder, 2, env_kwargs={"env_index": 1, "times": 1}, num_envs=1)
    assert result.returns == (2, 4)
