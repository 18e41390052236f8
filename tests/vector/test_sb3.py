"""Stable-Baselines3's own code runs unchanged on `corral.sb3.make_vec`."""

import functools

import numpy as np
import pytest
from needs import need_module
from toys import HitTheMark, MatchTheCue, Sampled, failing_counter

import corral


@pytest.fixture(autouse=True)
def one_thread():
    need_module("stable_baselines3")
    import torch

    torch.set_num_threads(1)


def test_steps_equal_those_of_make_vec_env():
    from stable_baselines3.common.env_util import make_vec_env

    theirs = make_vec_env("CartPole-v1", 5, seed=3, env_kwargs={"max_episode_steps": 15})
    with corral.sb3.make_vec("CartPole-v1", 5, seed=3, workers=2, max_episode_steps=15) as ours:
        np.testing.assert_array_equal(ours.reset(), theirs.reset(), strict=True)
        endings = set()
        for actions in np.random.default_rng(0).integers(2, size=(60, 5)):
            (*arrays, infos), (*expected_arrays, expected_infos) = ours.step(actions), theirs.step(actions)
            for array, expected in zip(arrays, expected_arrays, strict=True):
                np.testing.assert_array_equal(array, expected, strict=True)
            for info in infos + expected_infos:
                if info.get("episode", {}).pop("t", None) is not None:
                    endings.add(info["TimeLimit.truncated"])
            np.testing.assert_equal(infos, expected_infos)
        assert endings == {True, False}


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
def test_ppo_learns_and_is_evaluated():
    from gymnasium.spaces import Discrete
    from gymnasium.wrappers import FlattenObservation, TransformAction
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    wrappers = [FlattenObservation, lambda env: TransformAction(env, lambda action: action - 1, Discrete(4))]
    with corral.sb3.make_vec(MatchTheCue, 8, workers=2, wrappers=wrappers) as envs:
        model = PPO("MlpPolicy", envs, n_steps=32, n_epochs=4, learning_rate=3e-3, gamma=0.5, seed=0).learn(
            1500
        )
        assert evaluate_policy(model, envs, 16)[0] == 4


def test_sac_learns_under_vec_normalize():
    from stable_baselines3 import SAC
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import VecNormalize

    with corral.sb3.make_vec(
        HitTheMark, 4, workers=2, env_kwargs={"centre": 0.0}, wrappers=[Monitor]
    ) as inner:
        envs = VecNormalize(inner)
        settings = {
            "batch_size": 64,
            "learning_rate": 1e-2,
            "ent_coef": 0.01,
            "policy_kwargs": {"net_arch": [32]},
        }
        model = SAC("MlpPolicy", envs, seed=0, **settings).learn(1200)
        assert evaluate_policy(model, envs, 32)[0] > -0.2  # The best fixed action earns -0.5.


def test_attributes_methods_and_wrappers_by_index():
    from gymnasium.wrappers import ClipAction, TimeLimit

    with corral.sb3.make_vec("CartPole-v1", 3, workers=2) as envs:
        envs.set_attr("gravity", 1.0, indices=[2])
        assert envs.get_attr("gravity", [2, 0, 2]) == [1.0, 9.8, 1.0]
        assert envs.env_method("has_wrapper_attr", "gravity", indices=-1) == [True]
        assert (envs.has_attr("step"), envs.has_attr("nothing")) == (True, False)
        assert (envs.env_is_wrapped(TimeLimit, 0), envs.env_is_wrapped(ClipAction, 0)) == ([True], [False])


def test_each_env_gets_its_own_nested_action_and_a_bare_env_has_no_monitor():
    from gymnasium.spaces import Dict, Discrete, Tuple
    from stable_baselines3.common.monitor import Monitor

    space = Tuple([Discrete(9), Dict(arm=Discrete(9), legs=Tuple([Discrete(9), Discrete(9)]))])
    actions = [(1, {"arm": 2, "legs": (3, 4)}), (5, {"arm": 6, "legs": (7, 8)})]
    factories = [lambda: Sampled(Discrete(2), space), lambda: Monitor(Sampled(Discrete(2), space))]
    with corral.sb3.make_vec(factories, backend="inline") as envs:
        envs.reset()
        assert [info["action"][0] for info in envs.step(actions)[3]] == actions
        assert envs.env_is_wrapped(Monitor) == [False, True]
        with pytest.raises(corral.ConfigError, match=r"action\[1\]\['arm'\]"):
            envs.step([(1, {}), (2, {})])


def test_an_envs_own_monitor_decides_what_an_episode_is():
    from gymnasium.wrappers import TimeLimit
    from stable_baselines3.common.monitor import Monitor

    wrappers = [Monitor, lambda env: TimeLimit(env, 2)]
    with corral.sb3.make_vec("toys:Counter", wrappers=wrappers, backend="inline") as envs:
        envs.reset()
        _, _, dones, (info,) = [envs.step(np.zeros((1, 1))) for _ in range(2)][-1]
    assert (dones.item(), "episode" in info) == (True, False)


def test_a_crash_is_a_time_limit_with_no_episode_record(tmp_path):
    faulty = functools.partial(failing_counter, fault="segfault", at=2, marker=tmp_path / "failed")
    with corral.sb3.make_vec(faulty, 1) as envs:
        envs.reset()
        envs.step(np.zeros((1, 1)))
        with pytest.warns(corral.CorralWarning, match="SIGSEGV"):
            observations, rewards, dones, (info,) = envs.step(np.zeros((1, 1)))
    assert (observations.item(), rewards.item(), dones.item()) == (0, 0, True)
    assert info == {"restarted": True, "TimeLimit.truncated": True, "terminal_observation": 1}
