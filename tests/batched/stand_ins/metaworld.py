"""Stands in for Meta-World: its benchmarks exist only as vector envs of a fixed size, and resets ignore seeds."""

import gymnasium
import numpy as np
from submodules import submodule

submodule("metaworld.env_dict", MT10_V3=dict.fromkeys(f"task-{number}-v3" for number in range(10)))


class SawyerXYZEnv(gymnasium.Env):
    """It observes a random goal, and earns its task's number in an episode's one step."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, number, one_hot):
        self._number, self._one_hot = number, one_hot
        self.observation_space = gymnasium.spaces.Box(0, 1, (1 + len(one_hot),), float)

    def seed(self, seed):
        self.np_random = np.random.default_rng(seed)

    def reset(self, seed=None, options=None):
        self._observation = np.array([self.np_random.random(), *self._one_hot])
        return self._observation, {}

    def step(self, action):
        return self._observation, self._number, False, True, {}


def one_task(env_name, seed=None, num_tasks=None, env_id=None, use_one_hot=False):
    return SawyerXYZEnv(int(env_name.split("-")[1]), np.eye(num_tasks)[env_id] if use_one_hot else [])


def three_copies(num_envs):
    return gymnasium.make_vec("CartPole-v1", 3)


gymnasium.register("Meta-World/MT1", "metaworld:one_task")
gymnasium.register("Meta-World/ML10-train", vector_entry_point="metaworld:three_copies")
