"""Stands in for habitat-lab, on the real old `gym`: one simulator per process, and a `done` that hides the limit."""

import ctypes
import types

import gym
import numpy as np
from submodules import submodule

simulators = []


class Env:
    def __init__(self):
        self._max_episode_steps, self.task = 3, types.SimpleNamespace(is_episode_active=True)

    def _past_limit(self):
        return self._elapsed_steps >= self._max_episode_steps


class RLTaskEnv(gym.Env):
    """Action 0 stops the episode. The depth image shows the step, and the compass the seed."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        depth=gym.spaces.Box(0, 9, (2, 2, 1)), compass=gym.spaces.Box(0, 99, (1,))
    )
    _end_on_success = False

    def __init__(self, cfg_file_path, override_options=None):
        if simulators:
            ctypes.string_at(0)
        simulators.append(self)
        self.habitat_env, self.overrides, self.last_seed = Env(), override_options, 0
        self.depth = np.zeros((2, 2, 1), np.float32)

    def seed(self, seed=None):
        self.last_seed = seed

    def reset(self, *args, return_info=False, **kwargs):
        self.habitat_env._elapsed_steps, self.habitat_env.task.is_episode_active = 0, True
        return self._observe()

    def step(self, action):
        core = self.habitat_env
        assert self.action_space.contains(action) and core.task.is_episode_active and not core._past_limit()
        core._elapsed_steps += 1
        core.task.is_episode_active = action != 0
        return self._observe(), 1.0, core._past_limit() or not core.task.is_episode_active, {"spl": 0.5}

    def _observe(self):
        self.depth[:] = self.habitat_env._elapsed_steps
        return {"depth": self.depth, "compass": np.float32([self.last_seed])}


gym.register("HabitatPick-v0", entry_point="habitat:RLTaskEnv", kwargs={"cfg_file_path": "pick.yaml"})
submodule("habitat.gym")
