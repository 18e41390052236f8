"""Walker2d with its observation in two groups, so that a policy can be kept from its velocities."""

import gymnasium as gym
import numpy as np

POSITIONS = 8


def make() -> gym.Env:
    env = gym.make("Walker2d-v5")
    sizes = {"positions": POSITIONS, "velocities": env.observation_space.shape[0] - POSITIONS}
    groups = {name: gym.spaces.Box(-np.inf, np.inf, (size,), np.float64) for name, size in sizes.items()}
    return gym.wrappers.TransformObservation(
        env,
        lambda whole: {"positions": whole[:POSITIONS], "velocities": whole[POSITIONS:]},
        gym.spaces.Dict(groups),
    )
