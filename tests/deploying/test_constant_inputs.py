"""An input that never varied in training leaves the action alone, and one that varied ever so little does not."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import corral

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


def assert_reads_only_the_signal(answer, first_constant=1):
    usual = np.float32([0, *STEADY])
    shifted = usual + 0.01 * np.eye(5, dtype=np.float32)
    assert answer(shifted[0]) != answer(usual)
    assert all(answer(one) == answer(usual) for one in shifted[first_constant:])


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("algo", ["ppo", "sac", "td3", "dqn"])
def test_constants_move_neither_action_nor_value(algo, engine, tmp_path):
    policy = trained(tmp_path, algo, ON_POLICY if algo == "ppo" else REPLAY, engine=engine)
    # SAC and TD3 do not normalise a feature that stays at 0, so it is not magnified in the first place.
    first_constant = 2 if algo in ("sac", "td3") else 1
    assert_reads_only_the_signal(policy.value, first_constant)
    if algo != "dqn":
        assert_reads_only_the_signal(policy, first_constant)


def test_a_run_that_starts_from_a_policy_ignores_them_too(tmp_path):
    first = trained(tmp_path / "first", "sac", REPLAY | {"normalise_observations": True})
    assert_reads_only_the_signal(trained(tmp_path / "second", "sac", REPLAY, init=first))
