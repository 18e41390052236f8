"""A curriculum by success, with an early stop: the goal moves away whenever the agent reaches it reliably.

python examples/curriculum.py
"""

import gymnasium
import numpy as np

import corral

LAST_LEVEL = 5


class FarGoal(gymnasium.Env):
    """Only reaching the goal is rewarded. At the last level, a random walk hardly ever does."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self) -> None:
        self.level = LAST_LEVEL  # What evaluation gets, since `call` reaches only the envs of training.

    def set_level(self, level: int) -> None:
        self.level = level

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.offset = (1 + 2 * self.level) * np.float32([np.cos(angle), np.sin(angle)])
        self.episode_level = self.level
        return self.offset.copy(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.offset -= action
        has_arrived = bool(np.linalg.norm(self.offset) < 1)
        info = {"is_success": has_arrived, "level": self.episode_level}
        return self.offset.copy(), float(has_arrived), has_arrived, False, info


config = corral.Config(env=FarGoal, max_episode_steps=30, steps=500_000)
with corral.Training(config) as training:
    training.state["level"] = 0
    training.call("set_level", 0)
    for run in training:
        level = training.state["level"]
        success = run.metrics["info/is_success"].mean()
        training.log(level=level)
        # The metrics are means over recent episodes, so wait until all of those were played at this level.
        if success < 0.8 or run.metrics["info/level"].mean() != level:
            continue
        print(f"step {run.step:,}: level {level} is solved")
        if level == LAST_LEVEL:
            break
        training.state["level"] = level + 1
        training.call("set_level", level + 1)
    print(
        f"The return at the last level is {training.evaluate(20).mean_return:.2f}, after {run.step:,} steps."
    )
