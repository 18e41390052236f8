"""Code that leaves a trace when it runs, and an env that wants a key."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np

KEY = "Zq81-made-up-Lk40xT"
PASSWORD = "open/sesame 77"


class Coin(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, **_):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), float(action), True, False, {}

    def touch(self, file):
        Path(file).touch()


class Rented(Coin):
    """Checks its key, and repeats it in its output and, while the file `outage` exists, in an error."""

    def __init__(self, api_key, outage="", **others):
        assert api_key == os.environ.get("RENTED_KEY", KEY)
        print("connecting with", api_key, others)
        self._outage = outage

    def step(self, action):
        if self._outage and Path(self._outage).exists():
            Path(self._outage).unlink()
            raise ConnectionError(f"the key {KEY!r} was refused")
        return super().step(action)

    def set_password(self, password):
        assert password == PASSWORD


class Goal(Coin):
    observation_space = gym.spaces.Dict(
        dict.fromkeys(("achieved_goal", "desired_goal"), Coin.observation_space)
    )

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.observation_space, super().reset(seed=seed)[0]), {}

    def step(self, action):
        return dict.fromkeys(self.observation_space, np.float32([0])), 0.0, False, True, {}

    def compute_reward(self, achieved, desired, info):
        return 0.0 * achieved.sum(axis=-1)


def linear(inputs, outputs):
    import torch

    return torch.nn.Linear(inputs, outputs)
