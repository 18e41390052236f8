"""Simulators in a real Python 3.8, with old `gym` and without Corral."""

import subprocess
import textwrap

import gymnasium
import numpy as np
import pytest

import corral

OLD_ENVS = """
import collections, ctypes, sys
import gym, numpy as np

class Ancient(gym.Env):
    "Seeded by seed(), with nothing but an observation from reset()."
    observation_space = gym.spaces.Dict(position=gym.spaces.Box(0, 1, (2,)), room=gym.spaces.Discrete(3))
    action_space = gym.spaces.Discrete(2)
    version = tuple(sys.version_info[:2])

    def __init__(self, crash_on=None):
        self.crash_on = crash_on
        self.seed(0)

    def seed(self, seed=None):
        self.random = np.random.RandomState(seed)

    def reset(self):
        return collections.OrderedDict(position=self.random.rand(2), room=1)

    def step(self, action):
        if action == self.crash_on:
            ctypes.string_at(0)
        return self.reset(), np.float32(2), False, {"array": np.arange(2), "flag": np.bool_(True), "own": self}

class Counting(Ancient):
    def step(self, action):
        return self.reset(), 0.0, False, {"action": int(action), "half": np.float32(action / 2), "on": True}
"""


@pytest.fixture
def old_envs(tmp_path, monkeypatch):
    (tmp_path / "old_envs.py").write_text(textwrap.dedent(OLD_ENVS))
    monkeypatch.chdir(tmp_path)


def test_old_cartpole_has_the_new_api_and_keeps_time_limits_apart(old_python):
    assert subprocess.run([old_python, "-I", "-c", "import corral"], capture_output=True).returncode == 1
    with corral.make_vec("CartPole-v1", 2, python=old_python, max_episode_steps=12) as envs:
        assert envs.single_action_space == gymnasium.spaces.Discrete(2)
        assert np.array_equal(envs.reset(seed=1)[0], envs.reset(seed=1)[0])
        endings = {}
        for step in range(12):  # The first env falls over, and the second balances.
            _, _, terminated, truncated, _ = envs.step([1, step % 2])
            for env in np.flatnonzero(terminated | truncated):
                endings.setdefault(env, (terminated[env], truncated[env]))
        assert endings == {0: (True, False), 1: (False, True)}


def test_values_cross_between_pythons_and_numpys(old_python, old_envs):
    with corral.make_vec("old_envs:Ancient", 2, python=old_python) as envs:
        assert envs.get_attr("version") == ((3, 8), (3, 8))
        np.testing.assert_allclose(envs.reset(seed=4)[0]["position"][1], np.random.RandomState(5).rand(2))
        _, rewards, _, _, info = envs.step([0, 1])
        assert (rewards.tolist(), info["array"].tolist(), info["flag"].tolist()) == (
            [2, 2],
            [[0, 1]] * 2,
            [True] * 2,
        )
        assert "Ancient" in info["own"][0]
        envs.set_attr("crash_on", np.int64(1))
        with pytest.warns(corral.CorralWarning, match=r"(?s)Env 1.*SIGSEGV.*old_envs.py"):
            assert envs.step([0, 1])[4]["restarted"][1]


def test_numbers_in_infos_keep_their_types_between_pythons(old_python, old_envs):
    with corral.make_vec("old_envs:Counting", 2, python=old_python) as envs:
        envs.reset()
        for actions in ([0, 1], [1, 0]):
            info = envs.step(actions)[4]
            np.testing.assert_array_equal(info["action"], actions, strict=True)
            np.testing.assert_array_equal(info["half"], np.float32(actions) / 2, strict=True)
            np.testing.assert_array_equal(info["on"], [True, True], strict=True)


def test_a_lambda_is_refused_with_the_way_out(old_python):
    with pytest.raises(corral.ConfigError, match="module:name"):
        corral.make_vec(lambda: None, python=old_python)


def test_training_learns_from_the_other_python(old_python, tmp_path):
    run = corral.train(
        corral.Config(env="CartPole-v1", python=old_python, steps=20_000, workers=1, out=tmp_path)
    )
    assert corral.evaluate(run.folder, episodes=4).mean_return > 100  # Guessing earns 22.
