"""Stands in for robosuite, whose `GymWrapper` calls the horizon a termination."""

import gymnasium
import numpy as np


class MujocoEnv:
    def __init__(self, horizon, ignore_done):
        self.horizon, self.ignore_done, self.timestep, self.done = horizon, ignore_done, 0, False

    def reset(self):
        self.timestep, self.done = 0, False

    def step(self):
        assert not self.done, "The episode is over."
        self.timestep += 1
        self.done = self.timestep >= self.horizon and not self.ignore_done


class GymWrapper(gymnasium.Env):
    """A positive action ends the episode early, as a wrapper that watches for success would."""

    metadata = None
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, horizon=3, ignore_done=False):
        self.env = MujocoEnv(horizon, ignore_done)

    def reset(self, seed=None, options=None):
        self.env.reset()
        return np.float32([0]), {}

    def step(self, action):
        self.env.step()
        return np.float32([self.env.timestep]), 1.0, self.env.done or action[0] > 0, False, {}
