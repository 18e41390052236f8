"""An input that never varied in training leaves the action alone, and one that varied ever so little does not."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from needs import need_module, need_program

import corral
from corral.cli import main

ON_POLICY = {"fragment_steps": 16, "minibatch": 32, "hidden": (8,)}
REPLAY = {"hidden": (8,), "batch": 8, "warm_up_steps": 32}
STEADY = np.float32([0, -9.81, 1, 300])


class Sensors(gymnasium.Env):
    """A faint signal, two constants, and two more whose last bit flickers."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float32)

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.read(), {}

    def step(self, action):
        return self.read(), float(np.sum(action)), False, False, {}

    def read(self):
        flicker = np.spacing(STEADY) * [0, 0, *self.np_random.integers(2, size=2)]
        return np.float32([1e-4 * self.np_random.normal(), *(STEADY + flicker)])


def trained(folder, algo, own, **settings):
    chosen = {"steps": 64, "num_envs": 2, "max_episode_steps": 9, "backend": "inline", algo: own, **settings}
    corral.train(
        corral.Config(env=Sensors, env_kwargs={"discrete": algo == "dqn"}, algo=algo, out=folder, **chosen)
    )
    return corral.load(folder)


def assert_reads_only_the_signal(answer):
    usual = np.float32([0, *STEADY])
    shifted = usual + 0.01 * np.eye(5, dtype=np.float32)
    assert answer(shifted[0]) != answer(usual)
    assert all(answer(one) == answer(usual) for one in shifted[1:])


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("algo", ["ppo", "sac", "td3", "dqn"])
def test_constants_move_neither_action_nor_value(algo, engine, tmp_path):
    policy = trained(tmp_path, algo, ON_POLICY if algo == "ppo" else REPLAY, engine=engine)
    assert_reads_only_the_signal(policy.value)
    if algo != "dqn":
        assert_reads_only_the_signal(policy)


def test_a_run_that_starts_from_a_policy_ignores_them_too(tmp_path):
    first = trained(tmp_path / "first", "sac", REPLAY | {"normalise_observations": True})
    assert_reads_only_the_signal(trained(tmp_path / "second", "sac", REPLAY, init=first))


class Commanded(gymnasium.Env):
    """Noise, a constant, and a command that is 0 for the first `quiet_steps`."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, quiet_steps=10**9):
        self.quiet_steps = quiet_steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.read(), {}

    def step(self, action):
        self.quiet_steps -= 1
        return self.read(), float(action[0]), False, False, {}

    def read(self):
        return np.float32([self.np_random.normal(), 0.75, self.quiet_steps == 0])


RAW = ON_POLICY | {"normalise_observations": False}


def commanded(folder, algo, own, quiet_steps=10**9, **settings):
    chosen = {"steps": 64, "num_envs": 2, "max_episode_steps": 9, "backend": "inline", algo: own, **settings}
    corral.train(
        corral.Config(env=Commanded, env_kwargs={"quiet_steps": quiet_steps}, algo=algo, out=folder, **chosen)
    )
    return corral.load(folder)


def test_without_a_normaliser_the_actor_gets_the_values_that_it_was_trained_on(tmp_path):
    policy = commanded(tmp_path, "ppo", RAW | {"activation": "tanh"})
    module = policy.module()
    first, first_bias, last, last_bias = (
        module.get_parameter(f"actor.{name}").detach().numpy()
        for name in ("0.weight", "0.bias", "1.weight", "1.bias")
    )
    expected = np.tanh(np.float32([0.3, 0.75, 0]) @ first + first_bias) @ last + last_bias
    strange = np.float32([0.3, -40, 40])
    for action in (policy(strange), module(strange).detach(), module.as_policy()(strange)):
        np.testing.assert_allclose(action, expected.ravel(), rtol=1e-4)

    module.fit_normaliser(np.float32([[0, 0.75, 0], [1, 0.75, 1]]))
    assert module(strange) == module(np.float32([0.3, 0.75, 40])) != module(np.float32([0.3, 0.75, 0]))


@pytest.mark.parametrize("name", ["policy.h", "policy.onnx"])
def test_an_export_holds_them_too(name, tmp_path):
    """It is written only if it agrees with the loaded policy on made-up observations."""
    need_program("cc")
    need_module("onnxruntime", "onnxscript")
    policy = commanded(tmp_path, "sac", REPLAY)
    assert policy(np.float32([1, 9, 9])) == policy(np.float32([1, 0.75, 0]))
    assert main(["export", str(tmp_path), "--out", str(tmp_path / name)]) == 0


@pytest.mark.parametrize(
    ("algo", "own"),
    [("ppo", ON_POLICY), ("ppo", ON_POLICY | {"variant": "rsl_rl"}), ("ppo", RAW), ("sac", REPLAY)],
)
def test_a_flag_that_was_raised_once_late_in_a_run_is_read_from_then_on(algo, own, tmp_path):
    first = commanded(tmp_path / "first", algo, own, quiet_steps=25)
    for policy in (first, commanded(tmp_path / "second", algo, own, init=first)):
        assert policy(np.float32([0, 0.75, 1])) != policy(np.float32([0, 0.75, 0]))
        assert policy(np.float32([0, 5, 0])) == policy(np.float32([0, 0.75, 0]))


def test_evaluation_ignores_what_the_loaded_policy_does(tmp_path):
    commanded(tmp_path, "ppo", RAW)
    quiet, flagged = (
        corral.evaluate(tmp_path, episodes=1, env=Commanded, env_kwargs={"quiet_steps": steps})
        for steps in (99, 3)
    )
    assert quiet.returns == flagged.returns


def test_a_constant_that_only_the_critic_reads_leaves_the_value_alone(tmp_path):
    def with_critic():
        env = Commanded()
        space = spaces.Dict(policy=env.observation_space, critic=env.observation_space)
        return gymnasium.wrappers.TransformObservation(env, lambda seen: dict.fromkeys(space, seen), space)

    small = {"steps": 32, "num_envs": 2, "max_episode_steps": 9, "backend": "inline"}
    corral.train(corral.Config(env=with_critic, ppo=RAW, out=tmp_path, **small))
    policy = corral.load(tmp_path)
    usual, strange = (dict.fromkeys(("policy", "critic"), np.float32([1, 0.75, flag])) for flag in (0, 9))
    assert policy.value(strange) == policy.value(usual)
    assert policy(strange) == policy(usual)
