"""Envs with goals, whose relabelled steps can be worked out by hand."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class BitFlipping(gymnasium.Env):
    """Flip one bit a step until all equal the goal's (Andrychowicz et al. 2017). Chance almost never gets there."""

    def __init__(self, bits=12):
        self.bits = bits
        self.action_space = spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            {key: spaces.MultiBinary(bits) for key in ("achieved_goal", "desired_goal")}
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self._observation(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self._observation(), reward, reward == 0, self.steps == self.bits, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1)

    def _observation(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}


class Line(gymnasium.Env):
    """Walks up a line, whatever the action. Episode e starts at 100 e, and its real goal is -1, which is never met.

    A step earns `wage` times the achieved goal minus the desired one. Only one pair of goals is taken at a time.
    """

    observation_space = spaces.Dict(
        {key: spaces.Box(-np.inf, np.inf, (1,)) for key in ("achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=3, ending="truncated", wage=1.0, crash=None, marker=None):
        self.length, self.ending, self.wage, self.crash, self.marker = length, ending, wage, crash, marker
        self.position = -100

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = (self.position // 100 + 1) * 100
        return self._observation(), {}

    def step(self, action):
        if self.position == 2:
            self._crash_once("step")
        self.position += 1
        has_ended = self.position % 100 == self.length
        flags = (has_ended and self.ending == one for one in ("terminated", "truncated"))
        return self._observation(), self.wage * (self.position + 1), *flags, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        assert self.position >= 0, "it has not been reset"
        if (desired_goal != -1).all():  # Only hindsight asks about such a goal.
            self._crash_once("compute_reward")
        return self.wage * (achieved_goal - desired_goal).item()

    def set_wage(self, wage):
        self.wage = wage

    def _crash_once(self, where):
        if self.crash == where and not Path(self.marker).exists():
            Path(self.marker).touch()
            os.abort()

    def _observation(self):
        return {"achieved_goal": np.float32([self.position]), "desired_goal": np.float32([-1])}


class LineToTheGoal(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool((achieved_goal == desired_goal).item())
