"""Batched simulators with goals, on arrays or on tensors."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class Lines(gymnasium.vector.VectorEnv):
    """Each row goes from 0 to its goal at 3, one step at a time, whatever the action. A step on the way costs 1."""

    single_action_space = spaces.Box(-1, 1, (1,))
    single_observation_space = spaces.Dict(
        achieved_goal=spaces.Box(-9, 9, (1,)), desired_goal=spaces.Box(-9, 9, (1,))
    )

    def __init__(self, num_envs=2, mode="SameStep", device=None, bonus=0.0):
        """A success pays a `bonus` that `compute_reward` knows nothing of."""
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode}
        self.mode, self.device, self.bonus = mode, device, bonus
        self.position = np.zeros((num_envs, 1), np.float32)
        self.goal = np.full_like(self.position, 3)
        self.is_done = np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        rows = (options or {}).get("reset_mask", slice(None))
        self.position[rows], self.is_done[rows] = 0, False
        return self._observed(), {}

    def step(self, actions):
        self.position = np.where(self.is_done[:, None], 0, self.position + 1).astype(np.float32)
        is_there = self._is_there(self.position, self.goal)
        reward = np.where(self.is_done, 0, is_there * (1 + self.bonus) - 1)
        self.is_done, info = is_there.copy(), {}
        if self.mode == "SameStep":
            info = {"final_obs": self._observed()}
            self.reset(options={"reset_mask": is_there})
        outcomes = (reward, is_there, np.zeros_like(is_there))
        return self._observed(), *map(self._given, outcomes), info

    def compute_reward(self, achieved_goal, desired_goal, info):
        assert torch.is_tensor(achieved_goal) == (self.device is not None)
        return self._is_there(achieved_goal, desired_goal) * 1.0 - 1

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self._is_there(achieved_goal, desired_goal)

    def _is_there(self, achieved, desired):
        return (achieved == desired).all(1)

    def _observed(self):
        return {"achieved_goal": self._given(self.position), "desired_goal": self._given(self.goal)}

    def _given(self, array):
        return array.copy() if self.device is None else torch.tensor(array, device=self.device)


class Restless(Lines):
    """Asking whether a goal is reached moves all the goals away, as AntMaze's does."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        self.goal += 1
        return super().compute_terminated(achieved_goal, desired_goal, info)


class Silent(Lines):
    compute_terminated = None


class Bits(gymnasium.vector.VectorEnv):
    """Flip one of 10 bits at each of 10 steps, until all equal the goal's. Chance does so once in 100 episodes."""

    metadata = {"autoreset_mode": "SameStep"}
    single_action_space = spaces.Discrete(10)
    single_observation_space = spaces.Dict(
        achieved_goal=spaces.Box(0, 1, (10,)), desired_goal=spaces.Box(0, 1, (10,))
    )

    def __init__(self, num_envs=2):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        self.generator = torch.Generator().manual_seed(seed or 0)
        self.bits, self.goal, self.ages = self._drawn(), self._drawn(), torch.zeros(self.num_envs)
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, actions):
        bits = (self.bits + torch.eye(10)[actions]) % 2
        final = {"achieved_goal": bits, "desired_goal": self.goal}
        reward = self.compute_reward(bits, self.goal, {})
        terminated, truncated = reward == 0, self.ages == 9
        ended = terminated | truncated
        self.ages = (self.ages + 1) * ~ended
        self.bits, self.goal = (torch.where(ended[:, None], self._drawn(), one) for one in final.values())
        observation = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return observation, reward, terminated, truncated, {"final_obs": final}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info).float() - 1

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(dim=1)

    def _drawn(self):
        return torch.randint(2, (self.num_envs, 10), generator=self.generator).float()
