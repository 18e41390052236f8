"""What calls have done to an env is done to its replacement too, in bounded memory."""

import os
import signal
import tracemalloc

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from hypothesis import given, settings
from hypothesis import strategies as st
from needs import need_module

import corral

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


class Maze(gymnasium.Env):
    """The action 1 crashes it. `native` stands for state that Python cannot see."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.level, self.walls = 0, []
        hidden = []
        self.native = lambda: hidden

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        assert action == 0
        return np.float32([0]), float(self.level), False, False, {}

    def set_level(self, level):
        self.level = level

    def climb(self, by):
        self.level += by
        return self.level

    def build_wall(self, height):
        self.walls.append((self.level + self.place, height))

    def push(self, value):
        self.native().append(value)

    def spawn(self, value):
        self.native().append(value)
        return len(self.native())

    def summary(self, *_):
        return self.level, list(self.walls), list(self.native())

    def process(self):
        return os.getpid()


def crash(envs):
    envs.step(np.ones(envs.num_envs, int))
    assert envs.incidents


def wrapped_batch(num_envs):
    return VectorWrapper(SyncVectorEnv([Maze] * num_envs))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    source=st.sampled_from([Maze, wrapped_batch]),
    calls=st.lists(
        st.tuples(
            st.sampled_from(["level", "set_level", "climb", "build_wall", "push", "spawn", "summary"]),
            st.integers(-1, 2),
        ),
        max_size=12,
    ),
)
def test_a_replacement_equals_an_env_that_never_crashed(source, calls):
    alone = Maze()
    alone.reset()
    with corral.make_vec(source, 2, backend="inline") as envs:
        envs.reset()
        for name, value in calls:
            if name == "level":
                envs.set_attr(name, value)
                alone.level = value
            else:
                assert envs.call(name, value) == (getattr(alone, name)(value),) * 2
        crash(envs)
        assert envs.call("summary") == (alone.summary(),) * 2


def test_arguments_are_repeated_as_they_were_and_new_episodes_differ():
    with corral.make_vec(Maze, 2, backend="inline") as envs:
        envs.reset()
        level = [1]
        envs.call("set_level", level)
        level.append(2)
        crash(envs)
        assert envs.get_attr("level") == ([1], [1])
        assert len(set(envs.step([0, 0])[0].ravel())) == 2


def test_an_attribute_that_reset_creates_is_not_left_on_a_wrapper():
    with corral.make_vec(Maze, 1, backend="inline", max_episode_steps=9) as envs:
        envs.reset()
        envs.set_attr("place", 3)
        crash(envs)
        envs.set_attr("place", 5)
        envs.call("build_wall", 1)
        assert envs.get_attr("walls") == ([(5, 1)],)


def test_setting_and_reading_in_every_step_takes_no_more_memory_over_time():
    with corral.make_vec(Maze, 1, backend="inline") as envs:
        envs.reset()
        tracemalloc.start()
        for number in range(400):
            envs.call("set_level", np.full(10_000, number))
            envs.call("summary", np.full(10_000, number))
        kept_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        crash(envs)
        assert envs.get_attr("level")[0][0] == 399
    assert kept_bytes < 3e6  # Of 64 MB that were sent.


def test_a_crash_stops_once_there_were_more_changes_than_are_kept():
    with corral.make_vec(Maze, 1, backend="inline") as envs:
        envs.reset()
        for number in range(20):
            envs.call("build_wall", np.full(1_000_000, number, np.uint8))
        with pytest.raises(corral.SimulatorError, match="lack the effects of 'build_wall'"):
            crash(envs)


def test_a_change_that_new_envs_reject_stops_and_a_read_does_not():
    class Strict(Maze):
        def step(self, action):
            self.has_moved = True
            return super().step(action)

        def look(self):
            return self.has_moved

        def turn(self):
            self.level += self.has_moved

    with corral.make_vec(Strict, 1, backend="inline") as envs:
        envs.reset()
        envs.step([0])
        envs.call("look")
        crash(envs)
        envs.reset()
        envs.step([0])
        envs.call("turn")
        with pytest.raises(corral.SimulatorError, match="'turn' had changed the envs"):
            crash(envs)


@pytest.mark.parametrize("source", [Maze, wrapped_batch])
def test_arguments_for_an_attribute_are_refused(source, tmp_path):
    with corral.make_vec(source, 2, backend="inline") as envs, pytest.raises(TypeError, match="no method"):
        envs.call("level", 3)
    config = corral.Config(env=source, num_envs=2, backend="inline", out=tmp_path)
    with corral.Training(config) as training:
        with pytest.raises(corral.ConfigError, match="level is an attribute"):
            training.call("level", value=3)
        assert training.call("level") == [0, 0]


def test_stable_baselines_repeats_a_method_on_the_envs_that_had_it():
    need_module("stable_baselines3")
    from corral import sb3

    with sb3.make_vec(Maze, 3, backend="inline") as envs:
        envs.reset()
        envs.env_method("set_level", 4)
        envs.env_method("set_level", 7, indices=[2, 0])
        envs.env_method("climb", by=10, indices=2)
        crash(envs)
        assert envs.get_attr("level") == [7, 4, 17]


def test_a_sampler_repeats_updates_that_build_on_each_other():
    def crash_once(observation, state):
        return torch.ones(len(observation), dtype=torch.int64), {}, state

    def behave(observation, state):
        return torch.zeros(len(observation), dtype=torch.int64), {}, state

    with corral.Sampler(Maze, crash_once, num_envs=1, fragment_steps=1, backend="inline") as sampler:
        sampler.update_env(lambda env: env.set_level(2))
        sampler.update_env(lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: 5 * reward))
        assert not sampler.fragment().valid.any()
        sampler.update_policy(behave)
        assert sampler.fragment().reward.tolist() == [[10]]


def test_a_shared_simulator_is_built_again_with_the_calls_of_parts_that_have_left():
    with corral.share(wrapped_batch, [1, 1]) as (first, second):
        first.reset()
        first.call("set_level", 2)
        first.close()
        second.reset()
        second.call("climb", 3)
        os.kill(second.call("process")[0], signal.SIGKILL)
        assert second.step([0])[-1]["restarted"].all()
        assert second.get_attr("level") == (5,)


@pytest.mark.parametrize("method", ["set_level", "summary"])
def test_a_run_resumes_without_a_read_that_now_fails_but_not_without_a_change(method, tmp_path, monkeypatch):
    with corral.Training(corral.Config(env=Maze, num_envs=1, backend="inline", out=tmp_path)) as training:
        training.call(method, 1)
        training.save()
    monkeypatch.delattr(Maze, method)
    if method == "set_level":
        outcome = pytest.raises(corral.ConfigError, match=r"'set_level' failed.*had changed")
    else:
        outcome = pytest.warns(corral.CorralWarning, match="'summary' failed")
    with outcome, corral.Training.resume(tmp_path):
        pass
