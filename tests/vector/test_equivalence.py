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
        ours = wrap(envs)  # In Gymnasium 1.1, a wrapper that is dropped closes its env.
        compare(ours, theirs, 30)
        recorded = vector.RecordEpisodeStatistics(envs)
        recorded.reset(seed=0)
        infos = [recorded.step(envs.action_space.sample())[4] for _ in range(9)][-1]
        assert infos["episode"]["l"].tolist() == [9] * 4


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


class Numbers(gymnasium.Env):
    """Its infos hold numbers, whose keys and types change every few steps. Now and then one env leaves a key out."""

    observation_space = spaces.Box(0, 1e6, (1,), np.float64)
    action_space = spaces.Discrete(3)
    TYPES = (float, np.float64, np.float32, int, np.int64, np.int32, bool, np.uint8, str)
    COUNTS = (3, 1, 0, 5, 64, 2, 2, 7, 3, 110, 4, 9, 1, 6)

    def __init__(self, reset_takes_a_call=False):
        """All envs count the vector env's calls alike, so that most of the time they have the same keys."""
        self.calls, self.reset_takes_a_call = 0, reset_takes_a_call

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.calls += self.reset_takes_a_call
        return self._observe()

    def step(self, action):
        self.calls += 1
        observation, info = self._observe()
        return observation, 1.0, bool(self.np_random.random() < 0.03), False, info

    def _observe(self):
        """A key has one type, since Gymnasium would cut other types down to the first env's."""
        common = np.random.default_rng(self.calls // 4)
        keys = common.permutation(900)[: self.COUNTS[self.calls // 4 % len(self.COUNTS)]].tolist()
        kinds = self.TYPES if common.random() < 0.2 else self.TYPES[: common.choice([1, 7])]
        numbers = self.np_random.uniform(0, 99, len(keys))
        info = {}
        for key, number in zip(keys, numbers, strict=True):
            kind = kinds[key % len(kinds)]
            info[f"{kind.__name__} {key}"] = kind(number)
        if info and self.np_random.random() < 0.05:
            info.popitem()
        return np.array([self.calls], float), info


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_numbers_in_infos_match_as_their_keys_come_and_go(mode):
    make = functools.partial(Numbers, mode is AutoresetMode.NEXT_STEP)
    with corral.make_vec(make, 5, workers=2, autoreset_mode=mode, backend="inline") as ours:
        compare(ours, SyncVectorEnv([make] * 5, autoreset_mode=mode), 56)


def test_a_key_may_change_its_type_and_earlier_infos_stay_as_they_were():
    class Echo(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], dict(options)

    def make():
        return Echo(gymnasium.make("CartPole-v1"))

    values = [1, 1.5, np.float32(0.1), True, np.int32(-7), -(2**63), float("nan"), "text", 2, np.float64(3)]
    given = [{"x": value, "y": position} for position, value in enumerate(values)] + [{"y": 1, "x": 2}, {}]
    theirs = SyncVectorEnv([make] * 3)
    with corral.make_vec(make, 3, workers=2) as ours:
        kept = [ours.reset(options=options)[1] for options in given]
        assert ours.reset(options={"x": 2**70})[1]["x"].tolist() == [2**70] * 3
    for info, options in zip(kept, given, strict=True):
        expected = theirs.reset(options=options)[1]
        assert_same(info, expected)
        assert list(info) == list(expected)


def test_recv_gives_the_numbers_of_just_its_envs():
    theirs = [Numbers() for _ in range(6)]
    choose = np.random.default_rng(0)
    with corral.make_vec(Numbers, 6, workers=3, autoreset_mode="SameStep", backend="inline") as ours:
        ours.reset(seed=0)
        for seed, env in enumerate(theirs):
            env.reset(seed=seed)
        for _ in range(60):
            ids = np.array([[0, 1], [2, 3], [4, 5]])[np.sort(choose.choice(3, 2, replace=False))].ravel()
            ours.send(np.zeros(4, int), ids)
            info = ours.recv(4)[4]
            for position, env in enumerate(ids):
                _, _, terminated, _, expected = theirs[env].step(0)
                expected = theirs[env].reset()[1] if terminated else expected
                keys = [key for key in info if " " in key and key[0] != "_" and info[f"_{key}"][position]]
                assert {key: info[key][position] for key in keys} == expected
