"""Tasks that are only ever seen from one side, and the mirrors that show the other."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LEFT, RIGHT = 0, 1


class Feeler(gym.Env):
    """One of two feelers touches something. The motor on that side should push, and the other one pull.

    With `choices`, the actions are to go left, straight on or right. With `delay`, only the last step counts, and by
    then the touch is so many steps ago.
    """

    observation_space = spaces.Box(-2, 2, (3,))

    def __init__(self, side=LEFT, choices=False, delay=0):
        self.side, self.choices, self.delay = side, choices, delay
        self.action_space = spaces.Discrete(3) if choices else spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        observation = np.zeros(3, np.float32)
        observation[self.side] = self.np_random.uniform(0.5, 1)
        return observation, {}

    def step(self, action):
        self.age += 1
        if self.choices:
            reward = float(action == 2 * self.side)
        else:
            reward = float(action[self.side] - action[1 - self.side]) / 2
        is_over = self.age > self.delay
        return np.array([0, 0, self.age / 8], np.float32), reward * is_over, is_over, False, {}


def swap_feelers(observation, action):
    return observation[:, [1, 0, 2]], action.flip(1) if action.ndim == 2 else 2 - action


class Lane(gym.Env):
    """Every kind of leaf tells the same: in which of the three left lanes of six it is. It may not leave those.

    The reward is the distance from the road's middle plus the outward steering, so it is the same in the mirror.
    """

    observation_space = spaces.Dict(
        lane=spaces.Discrete(6, start=1),
        offset=spaces.Box(-np.inf, np.inf, (1,), np.float64),
        tyres=spaces.MultiDiscrete([3, 3]),
        view=spaces.MultiBinary((1, 6, 6)),
    )
    action_space = spaces.Discrete(3, start=-1)
    MIDDLE = 1e6

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lane, self.age = int(self.np_random.integers(1, 4)), 0
        return self.seen_in(self.lane), {}

    def step(self, action):
        reward = 3.5 - self.lane - 0.25 * action
        self.lane, self.age = self.lane + int(action), self.age + 1
        return self.seen_in(self.lane), reward, False, self.age == 3, {}

    def action_masks(self):
        return self.legal_in(self.lane)

    @staticmethod
    def legal_in(lane):
        return np.array([lane not in (1, 4), True, lane not in (3, 6)])

    @classmethod
    def seen_in(cls, lane):
        view = np.zeros((1, 6, 6), np.int8)
        view[0, :, lane - 1] = 1
        tyres = np.array([lane - 1, 0] if lane < 4 else [0, 6 - lane])
        return {
            "lane": lane,
            "offset": np.array([cls.MIDDLE + (lane - 3.5) / 64]),
            "tyres": tyres,
            "view": view,
        }


def other_lanes(observation, action):
    """It works in place, as users' functions do."""
    observation["lane"].neg_().add_(7)
    observation["offset"].neg_().add_(2 * Lane.MIDDLE)
    return observation | {"tyres": observation["tyres"].flip(1), "view": observation["view"].flip(3)}, -action
