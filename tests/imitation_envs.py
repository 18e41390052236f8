"""Envs in which a teacher may see more than its student."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Glimpse(gymnasium.Env):
    """The group `policy` shows a mark in the first of 4 steps, and `critic` always, near 100.

    Each step pays 1 less the distance from the action to 4 + mark. Without the mark or a memory, the best is 2.5 of 4.
    """

    def __init__(self, low=2.0, high=6.0, with_critic=True):
        self.action_space = spaces.Box(low, high, (1,), np.float32)
        groups = {"policy": spaces.Box(-1, 1, (2,)), "critic": spaces.Box(99, 101, (1,))}
        self.observation_space = spaces.Dict(groups if with_critic else {"policy": groups["policy"]})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mark, self.steps = self.np_random.uniform(-1, 1), 0
        return self._seen(), {}

    def step(self, action):
        self.steps += 1
        return self._seen(), 1 - abs(float(action[0]) - 4 - self.mark), self.steps == 4, False, {}

    def _seen(self):
        is_first = self.steps == 0
        groups = {
            "policy": np.float32([self.mark * is_first, is_first]),
            "critic": np.float32([100 + self.mark]),
        }
        return {name: groups[name] for name in self.observation_space}


def best_for_glimpse(observation):
    return observation["critic"] - 96


def mirror_of_glimpse(observation, action):
    policy = observation["policy"]
    return {"policy": policy * policy.new_tensor([-1, 1]), "critic": 200 - observation["critic"]}, 8 - action
