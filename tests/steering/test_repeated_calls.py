"""Calls that reach new envs, after a crash or a resume."""

import os
import signal

import numpy as np
import pytest
from curricula import Levels, SelfPaced, tiny

import corral

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


class Inspectable(Levels):
    def age_up(self):
        """Needs what `reset` creates."""
        self.level += 5 + 0 * self.age

    def process(self):
        return os.getpid()


class Unrepeatable(Inspectable, SelfPaced):
    """Keeps its level, and has episodes that cannot be played again."""

    def reset(self, **arguments):
        return Levels.reset(self, **arguments)

    def _observe(self):
        return np.float32([self.level, np.random.default_rng().normal()])


def levels(training):
    return set(training.call("climb", by=0))


def kill_worker(training):
    os.kill(training.call("process")[0], signal.SIGKILL)


@pytest.mark.parametrize("algo", ["ppo", "a3c"])
def test_a_call_that_needs_an_episode_is_repeated_after_a_crash_and_a_resume(algo, tmp_path):
    with corral.Training(tiny(tmp_path, algo, env=Inspectable, steps=10_000)) as training:
        next(iter(training))
        training.call("age_up")
        kill_worker(training)
        assert levels(training) == {5}
    with corral.Training.resume(tmp_path) as training:
        assert levels(training) == {5}


def test_a_call_on_a_batched_simulator_that_needs_an_episode_is_repeated(tmp_path):
    settings = {"env": "vector/CartPole-v1", "env_kwargs": {"render_mode": "rgb_array"}, "backend": "inline"}
    with corral.Training(tiny(tmp_path, **settings)) as training:
        next(iter(training))
        training.call("render")
    assert corral.resume(tmp_path).step == 128


def test_an_envs_own_state_keeps_every_call_where_episodes_cannot_be_played_again(tmp_path):
    with corral.Training(tiny(tmp_path, env=Unrepeatable)) as training:
        next(iter(training))
        training.call("climb", by=5)
    with corral.Training.resume(tmp_path) as training:
        training.call("climb", by=2)
        rows = iter(training)
        next(rows)
        assert levels(training) == {7}
        kill_worker(training)
        training.call("climb", by=3)
        next(rows)
        assert levels(training) == {10}


def test_a_schedule_leaves_alone_what_was_set_and_it_does_not_name(tmp_path):
    schedule = [{"step": 0, "clip": 0.3}, {"step": 64, "learning_rate": 1e-5}]
    with corral.Training(tiny(tmp_path, schedule=schedule, backend="inline")) as training:
        training.set(clip=0.05)
        *_, last = training
    assert (last.metrics["setting/clip"][0], last.metrics["setting/learning_rate"][0]) == (0.05, 1e-5)
