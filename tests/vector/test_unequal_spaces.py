"""Envs that disagree on their spaces are refused or warned of, wherever they sit."""

import functools
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from toys import Counter, Sampled

import corral

TWO, UNIT = Discrete(2), Box(0, 1, (2,))


def last_differs(observation=UNIT, action=TWO):
    usual = functools.partial(Sampled, Dict(arm=UNIT), Dict(grip=TWO))
    return [usual] * 3 + [functools.partial(Sampled, Dict(arm=observation), Dict(grip=action))]


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"action": Discrete(3)}, r"\['grip'\] is .*n=2.* in env 0 and .*n=3.* in env 3"),
        ({"action": Discrete(2, start=1)}, r"\['grip'\] is .*start=0.* in env 0 and .*start=1.* in env 3"),
        ({"observation": Box(0, 1, (3,))}, r"\['arm'\] is .*\(2,\).* in env 0 and .*\(3,\).* in env 3"),
        ({"observation": Box(0, 1, (2,), np.float64)}, r"float32.* in env 0 and .*float64.* in env 3"),
    ],
)
def test_a_refusal_names_the_envs_and_the_key_and_shows_both_sides(odd, words, workers):
    with pytest.raises(corral.ConfigError, match=words) as caught:
        corral.make_vec(last_differs(**odd), workers=workers, backend="inline")
    assert isinstance(caught.value, RuntimeError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_observation_bounds_follow_observation_mode():
    make = functools.partial(corral.make_vec, last_differs(Box(0, 5, (2,))), backend="inline")
    with pytest.warns(corral.CorralWarning, match=r"high=1.0.* in env 0 and .*high=5.0.* in env 3"):
        make().close()
    with pytest.raises(corral.ConfigError, match="observation_mode='different'"):
        make(observation_mode="same")
    with make(observation_mode="different") as envs:
        assert envs.observation_space["arm"].high[:, 0].tolist() == [1, 1, 1, 5]


def test_a_sampler_takes_a_list_and_compares_it():
    def policy(observation, state):
        return {"grip": observation["arm"][:, 0].long() * 0}, {}, state

    with pytest.raises(corral.ConfigError, match=r"n=3.* in env 3"):
        corral.Sampler(last_differs(action=Discrete(3)), policy, workers=1, backend="inline")


def test_spaces_are_compared_in_another_python(old_python):
    with pytest.raises(corral.ConfigError, match=r"\(3,\).* in env 0 and .*\(2,\).* in env 1"):
        corral.make_vec(["Pendulum-v1", "MountainCarContinuous-v0"], workers=1, python=old_python)


def test_a_space_that_the_factory_seeded_samples_as_in_gymnasium():
    def make():
        env = Sampled(UNIT, Dict(grip=Discrete(99), turn=Box(0, 1, (2,))))
        env.action_space.seed(3)
        return env

    with corral.make_vec(make, 2, workers=1) as envs:
        expected = gymnasium.vector.SyncVectorEnv([make] * 2).action_space.sample()
        np.testing.assert_equal(envs.action_space.sample(), expected)


@pytest.mark.parametrize("envs", [np.array([Counter, Counter]), (Counter for _ in range(2))])
def test_any_sequence_lists_envs_and_seeds(envs):
    with corral.make_vec(envs, backend="inline") as made:
        made.reset(seed=np.array([4, 9]))
        assert made.np_random_seed == (4, 9)


@pytest.mark.parametrize("log_dir", [__file__, 3, "x" * 300, "a\0b"])
def test_a_log_dir_that_cannot_be_a_folder_is_refused(log_dir):
    with pytest.raises(corral.ConfigError, match="log"):
        corral.make_vec(Counter, log_dir=log_dir)
