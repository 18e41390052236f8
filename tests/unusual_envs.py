"""Small envs with spaces and values of the kinds that real projects have, and that tidy benchmarks lack."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Drawn(gym.Env):
    """Shows seeded samples of any space, and insists on actions from its own. Episodes last five steps."""

    def __init__(self, observation_space, action_space=None, **kwargs):
        self.observation_space = observation_space
        self.action_space = action_space or spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self._max_episode_steps = 5
        self.kwargs = kwargs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        self.age += 1
        reward = float(np.tanh(np.sum(action, dtype=float)) + self.np_random.random())
        return self.observation_space.sample(), reward, False, self.age == 5, {}


class Guess(gym.Env):
    """Shows a hidden bit on top of `offset`, and pays 1 for naming it, over ten steps.

    In its `spike_at`th step it pays `reward_spike`, or shows `observation_spike`, instead.
    """

    def __init__(
        self, offset=0, dtype="float64", spike_at=(), reward_spike=None, observation_spike=None, box=False
    ):
        self.observation_space = spaces.Box(-(2**60), 2**60, (1,), dtype)
        self.action_space = spaces.Box(0, 1, (1,), np.float32) if box else spaces.Discrete(2)
        self.offset, self.spike_at = offset, spike_at
        self.reward_spike, self.observation_spike = reward_spike, observation_spike
        self._max_episode_steps, self.total = 10, 0

    def show(self):
        self.bit = int(self.np_random.integers(2))
        spikes = self.observation_spike and self.total in self.spike_at
        return np.array(
            [self.observation_spike if spikes else self.offset + self.bit], self.observation_space.dtype
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.show(), {}

    def step(self, action):
        self.age, self.total = self.age + 1, self.total + 1
        reward = float(round(float(np.sum(action))) == self.bit)
        if self.reward_spike and self.total in self.spike_at:
            reward = self.reward_spike
        return self.show(), reward, False, self.age == 10, {}


class Thermostat(gym.Env):
    """One step, whose best action lies 1.5 inside its only bound."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, low, high):
        self.action_space = spaces.Box(low, high, (1,), np.float32)
        self.best = low + 1.5 if np.isfinite(low) else high - 1.5
        self._max_episode_steps = 1

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -abs(float(action[0]) - self.best), True, False, {}


def reread():
    """An env of which format 1 read every part otherwise than later formats do."""
    observed = spaces.Dict(
        board=spaces.Box(0, 1, (19, 19, 2), np.float32),
        camera=spaces.Box(0, 255, (128, 130), np.uint8),
        clock=spaces.Box(1e9, 1e9 + 1e3, (1,), np.float64),
        critic=spaces.Box(-1, 1, (2,), np.float32),
        prices=spaces.Box(-np.inf, np.inf, (16, 17), np.float32),
    )
    return Drawn(observed, spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, 0])))


def with_critic(num_envs):
    observed = spaces.Dict(critic=spaces.Box(-1, 1, (2,)), policy=spaces.Box(-1, 1, (3,), np.float64))
    return gym.vector.SyncVectorEnv([lambda: Drawn(spaces.Dict(observed.spaces))] * num_envs)
