"""Stands in for EnvPool before 1.2.2: a `gymnasium.Env` with one env's spaces, and no `num_envs`."""

import collections

import gymnasium
import numpy as np

Settings = collections.namedtuple("Settings", ["num_envs", "max_episode_steps", "seed"], defaults=[3, 42])


class Spec:
    def __init__(self, config):
        self.config = config


class Pool(gymnasium.Env):
    """It observes the episode's step and its seed, and resets an ended env in the next step."""

    is_async = False
    observation_space = gymnasium.spaces.Box(0, 99, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, spec):
        self.spec, self.config = spec, spec.config._asdict()
        self._ages = np.zeros(spec.config.num_envs, np.float32)

    def reset(self, env_id=None):
        rows = np.arange(len(self._ages)) if env_id is None else env_id
        self._ages[rows] = 0
        return self._observe()[rows], {"env_id": rows}

    def step(self, action):
        limit = self.config["max_episode_steps"]
        self._ages = (self._ages + 1) % (limit + 1)
        truncated = self._ages == limit
        info = {"env_id": np.arange(len(self._ages))}
        return self._observe(), np.sign(self._ages), truncated & False, truncated, info

    def _observe(self):
        return np.stack([self._ages, np.full_like(self._ages, self.config["seed"])], axis=1)


def list_all_envs():
    return ["Count-v0"]


def make_gymnasium(task, **settings):
    return Pool(Spec(Settings(**settings)))
