"""`make_vec` gives, step for step, what Gymnasium's `SyncVectorEnv` gives."""

import copy
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from needs import need_module
from toys import Sampled

import corral


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, tuple | list) or getattr(theirs, "dtype", None) == object:  # noqa: E721
        assert type(ours) is type(theirs)
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def compare(ours, theirs, steps):
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert ours.metadata == theirs.metadata
    assert_same(ours.reset(seed=7), theirs.reset(seed=7))
    theirs.action_space.seed(0)
    episodes = 0
    for _ in range(steps):
        actions = theirs.action_space.sample()
        expected = theirs.step(actions)
        assert_same(ours.step(actions), expected)
        ended = expected[2] | expected[3]
        episodes += ended.sum()
        if ended.any() and theirs.metadata["autoreset_mode"] is AutoresetMode.DISABLED:
            assert_same(
                ours.reset(options={"reset_mask": ended}), theirs.reset(options={"reset_mask": ended})
            )
    assert episodes > 0


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(("name", "workers"), [("CartPole-v1", 1), ("CartPole-v1", 3), ("Hopper-v5", 2)])
def test_real_envs_match_in_every_mode(name, workers, mode):
    need_module(*["mujoco"] * (name == "Hopper-v5"))
    theirs = SyncVectorEnv([lambda: gymnasium.make(name, max_episode_steps=20)] * 10, autoreset_mode=mode)
    with corral.make_vec(name, 10, workers=workers, autoreset_mode=mode, max_episode_steps=20) as ours:
        compare(ours, theirs, 100)


shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
fixed_size = st.one_of(
    st.builds(
        lambda shape, dtype: spaces.Box(0, 9, shape, dtype),
        shapes,
        st.sampled_from([np.float32, np.float64, np.uint8, np.int16]),
    ),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
)
BY_MESSAGE = [
    spaces.Text(6),
    spaces.Sequence(spaces.Discrete(3)),
    spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
]
any_space = st.recursive(
    fixed_size | st.sampled_from(BY_MESSAGE).map(copy.deepcopy),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["z", "a.b", "obs"]), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


def compare_spaces(observation_space, action_space, mode, **settings):
    def make():
        return Sampled(copy.deepcopy(observation_space), copy.deepcopy(action_space))

    with corral.make_vec(make, 5, autoreset_mode=mode, max_restarts=0, **settings) as ours:
        compare(ours, SyncVectorEnv([make] * 5, autoreset_mode=mode), 12)


@settings(max_examples=60)
@given(any_space, any_space, st.sampled_from(AutoresetMode), st.integers(1, 5))
def test_any_space_matches_inline(observation_space, action_space, mode, workers):
    compare_spaces(observation_space, action_space, mode, workers=workers, backend="inline")


@settings(max_examples=10)
@given(any_space, any_space, st.sampled_from(AutoresetMode), st.integers(1, 3))
def test_any_space_matches_on_processes(observation_space, action_space, mode, workers):
    compare_spaces(observation_space, action_space, mode, workers=workers)


def test_every_kind_of_space_at_once_crosses_processes():
    image = spaces.Dict(
        camera=spaces.Dict(rgb=spaces.Box(0, 255, (8, 8, 3), np.uint8)), speed=spaces.Box(0, 1)
    )
    everything = spaces.Tuple([image, spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), *BY_MESSAGE])
    compare_spaces(everything, everything, AutoresetMode.SAME_STEP, workers=2)


def test_gymnasium_vector_wrappers_give_the_same_results():
    from gymnasium.wrappers import vector

    def wrap(envs):
        return vector.NormalizeReward(vector.NormalizeObservation(vector.ClipAction(envs)))

    theirs = wrap(SyncVectorEnv([functools.partial(gymnasium.make, "Pendulum-v1", 9)] * 4))
    with corral.make_vec("Pendulum-v1", 4, max_episode_steps=9) as envs:
        compare(wrap(envs), theirs, 30)
        recorded = vector.DictInfoToList(vector.RecordEpisodeStatistics(envs))
        recorded.reset(seed=0)
        infos = [recorded.step(envs.action_space.sample())[4] for _ in range(9)][-1]
        assert [info["episode"]["l"] for info in infos] == [9] * 4


def test_infos_whose_types_differ_between_envs_lose_nothing():
    class Reporting(gymnasium.Wrapper):
        def __init__(self, value):
            super().__init__(gymnasium.make("CartPole-v1"))
            self.value = value

        def reset(self, **arguments):
            return super().reset(**arguments)[0], self.value

    values = [{"x": 0, "y": None}, {"x": 0.5, "y": 1}, {"x": 2, "y": {"z": 1}}, {"x": 3, "y": {"z": 2}}]
    with corral.make_vec([functools.partial(Reporting, value) for value in values], workers=2) as envs:
        info = envs.reset()[1]
    assert info["x"].tolist() == [0, 0.5, 2, 3]
    assert info["y"].tolist() == [None, 1, {"z": 1}, {"z": 2}]
