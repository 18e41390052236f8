"""Stands in for habitat-lab, on the real old `gym`.

It allows one simulator per process, orders its episodes once when it is built, and has a `done` that hides the limit.
"""

import ctypes
import json
import random
from types import SimpleNamespace

import gym as old_gym  # `habitat.gym` takes the name here.
import numpy as np
from submodules import submodule

SCENES = ["d", "b", "a 1", "c"]
EPISODES_PER_SCENE = 1000
simulators = []


def get_config(config_path, overrides=None):
    values = {key: json.loads(value) for key, value in (one.split("=") for one in overrides or [])}
    dataset = SimpleNamespace(type="Pick", content_scenes=values.get("habitat.dataset.content_scenes", ["*"]))
    return SimpleNamespace(habitat=SimpleNamespace(seed=values.get("habitat.seed", 100), dataset=dataset))


def make_dataset(kind):
    return SimpleNamespace(
        get_scenes_to_load=lambda config: random.SystemRandom().sample(SCENES, len(SCENES))
    )


class Env:
    def __init__(self, config):
        self._max_episode_steps, self.task = 3, SimpleNamespace(is_episode_active=True)
        self.scenes = SCENES if "*" in config.dataset.content_scenes else config.dataset.content_scenes
        starts = [SCENES.index(scene) * EPISODES_PER_SCENE for scene in self.scenes]
        episodes = [start + number for start in starts for number in range(EPISODES_PER_SCENE)]
        random.Random(config.seed).shuffle(episodes)
        self.episodes = iter(episodes)

    def _past_limit(self):
        return self._elapsed_steps >= self._max_episode_steps


class RLTaskEnv(old_gym.Env):
    """Action 0 stops the episode, whose first reward is its number. Depth shows the step, and the compass the seed."""

    action_space = old_gym.spaces.Discrete(2)
    observation_space = old_gym.spaces.Dict(
        depth=old_gym.spaces.Box(0, 9, (2, 2, 1)), compass=old_gym.spaces.Box(0, 99, (1,))
    )
    _end_on_success = False

    def __init__(self, cfg_file_path, override_options=None):
        if simulators:
            ctypes.string_at(0)
        simulators.append(self)
        self.habitat_env = Env(get_config(cfg_file_path, override_options).habitat)
        self.scenes, self.overrides, self.last_seed = self.habitat_env.scenes, override_options, 0
        self.depth = np.zeros((2, 2, 1), np.float32)

    def seed(self, seed=None):
        self.last_seed = seed % 100

    def reset(self, *args, return_info=False, **kwargs):
        self.habitat_env._elapsed_steps, self.habitat_env.task.is_episode_active = 0, True
        self.episode = next(self.habitat_env.episodes)
        return self._observe()

    def step(self, action):
        core = self.habitat_env
        assert self.action_space.contains(action) and core.task.is_episode_active and not core._past_limit()
        core._elapsed_steps += 1
        core.task.is_episode_active = action != 0
        reward = float(self.episode * (core._elapsed_steps == 1))
        return self._observe(), reward, core._past_limit() or not core.task.is_episode_active, {"spl": 0.5}

    def _observe(self):
        self.depth[:] = self.habitat_env._elapsed_steps
        return {"depth": self.depth, "compass": np.float32([self.last_seed])}


submodule("habitat.gym")
submodule("habitat.gym.gym_definitions", make_env=RLTaskEnv)
old_gym.register(
    "HabitatPick-v0",
    entry_point="habitat.gym.gym_definitions:make_env",
    kwargs={"cfg_file_path": "pick.yaml"},
)
