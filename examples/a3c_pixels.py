"""A3C learns from pixels to catch a falling ball, with a simulator and a CNN in each of two actors."""

import tempfile

import gymnasium as gym
import numpy as np

import corral

LANES, CELL = 4, 4


class Catch(gym.Env):
    """The paddle moves left, stays or moves right. A catch earns 1, which random play gets a quarter of the time."""

    observation_space = gym.spaces.Box(0, 255, (LANES * CELL, LANES * CELL), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.height, (self.ball, self.paddle) = 0, self.np_random.integers(LANES, size=2)
        return self.draw(), {}

    def step(self, action: int) -> tuple:
        self.height, self.paddle = self.height + 1, min(max(self.paddle + action - 1, 0), LANES - 1)
        landed = self.height == LANES - 1
        return self.draw(), float(landed and self.ball == self.paddle), landed, False, {}

    def draw(self) -> np.ndarray:
        cells = np.zeros((LANES, LANES), np.uint8)
        cells[self.height, self.ball] = cells[-1, self.paddle] = 255
        return cells.repeat(CELL, axis=0).repeat(CELL, axis=1)


with tempfile.TemporaryDirectory() as folder:
    config = corral.Config(
        env=Catch, max_episode_steps=LANES, algo="a3c", workers=2, channels=(16, 16), steps=24_000, out=folder
    )
    run = corral.train(config)
    score = corral.evaluate(run.folder, episodes=100, env=Catch).mean_return
    print(f"After {run.step:,} steps in {run.elapsed_s:.0f} s, the mean return is {score:.2f} out of 1.")
