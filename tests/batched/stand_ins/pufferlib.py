"""Stands in for PufferLib 3: rows are agents, C code resets in the step, and infos are a list of occasional means."""

import gymnasium
import numpy as np


class PufferEnv:
    single_observation_space = gymnasium.spaces.Box(0, 9, (1,), np.uint8)
    single_action_space = gymnasium.spaces.Discrete(2)


class Corridor(PufferEnv):
    """Each agent observes its steps and earns its action. An episode has three steps."""

    def __init__(self, num_envs=1):
        self.num_agents = num_envs
        self.observations = np.zeros((num_envs, 1), np.uint8)

    def reset(self, seed=None):
        assert type(seed) is int and seed < 2**31
        self.observations[:] = 0
        return self.observations, []

    def step(self, actions):
        self.observations[:] = (self.observations + 1) % 3
        ends = (self.observations[:, 0] == 0).astype(np.uint8)
        return self.observations, actions.astype("f"), ends, 0 * ends, [{"score": 7.0}] * int(ends[0])


class GymnasiumPufferEnv(gymnasium.Env):
    def __init__(self):
        self.env = gymnasium.make("CartPole-v1")


class Serial:
    def async_reset(self, seed=None):
        pass
