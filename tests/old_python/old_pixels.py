"""Pixel tasks on old `gym`, for Python 3.8."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import gym
import numpy as np


class WhichSide(gym.Env):
    """Name the bright half for a reward of 1. With `fault`, the first env to reach step 30 fails once."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fault=None):
        assert sys.version_info[:2] == (3, 8)
        self.fault, self.steps, self.generator = fault, 0, np.random.default_rng(0)

    def seed(self, seed=None):
        self.generator = np.random.default_rng(seed)

    def reset(self):
        self.side = self.generator.integers(2)
        self.image = np.zeros((16, 16, 3), np.uint8)
        self.image[:, 8 * self.side : 8 * self.side + 8] = 255
        return self.image

    def step(self, action):
        self.steps += 1
        if self.fault and self.steps == 30 and not Path("failed").exists():
            Path("failed").write_text(str(os.getpid()))
            if self.fault == "segfault":
                ctypes.string_at(0)
            if self.fault == "kill the actor":
                os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        return self.image, float(action == self.side), True, {}
