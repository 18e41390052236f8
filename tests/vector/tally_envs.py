"""Envs whose every value says how many steps they have taken, so that a lost or late message shows."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

CRASH = -1


class Tally(gymnasium.Env):
    """Starts at its seed, and adds each action. Observation, reward and info all show the sum."""

    observation_space = spaces.Box(0, 1e7, (1,), np.float64)
    action_space = spaces.Discrete(10, start=CRASH)

    def __init__(self, info_bytes=0, closed_file=None, close_s=0.0):
        self.info_bytes, self.closed_file, self.close_s = info_bytes, closed_file, close_s
        self.total = self.updates = 0
        self.pid = os.getpid()

    def reset(self, *, seed=None, options=None):
        self.total = seed % 1000 if seed else 0
        return np.array([self.total], float), self._info()

    def step(self, action):
        if action == CRASH:
            raise RuntimeError("asked to crash")
        self.total += int(action) + self.updates
        return np.array([self.total], float), float(self.total), False, False, self._info()

    def echo(self, value):
        return value

    def close(self):
        time.sleep(self.close_s)
        if self.closed_file:
            Path(self.closed_file).touch()

    def _info(self):
        """Without ballast it holds only numbers, which take another way to the caller."""
        ballast = bytes([self.total % 256]) * self.info_bytes
        return {"total": self.total, "ballast": ballast or self.total % 256}


def count_update(env):
    env.unwrapped.updates += 1


class Tallies(VectorEnv):
    """The same as a batched simulator, whose envs all start at 0."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs, **arguments):
        self.num_envs, self.one = num_envs, Tally(**arguments)
        self.single_observation_space, self.single_action_space = Tally.observation_space, Tally.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.totals = np.zeros(self.num_envs)
        return self.totals[:, None].copy(), self._info()

    def step(self, actions):
        self.totals += actions
        never = np.zeros(self.num_envs, bool)
        return self.totals[:, None].copy(), self.totals.copy(), never, never, self._info()

    def close_extras(self, **_):
        self.one.close()

    def _info(self):
        ballast = np.repeat((self.totals % 256).astype(np.uint8)[:, None], self.one.info_bytes, axis=1)
        return {"total": self.totals.copy(), "ballast": ballast}
