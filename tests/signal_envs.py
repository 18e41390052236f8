"""Envs whose infos follow from their observations, so that a batch can be checked sample by sample.

An episode counts from 0 to 3. The step from a count pays that count, and its info's `cost` is 10 more.
"""

import os
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

OBSERVATION = spaces.Dict(count=spaces.Box(0, 9, (1,)), parity=spaces.Discrete(2, start=5))
ACTION = spaces.Box(-1, 1, (1,))


def observed(count):
    return {"count": np.array([count], "f4"), "parity": 5 + count % 2}


class Tolls(gymnasium.Env):
    observation_space, action_space = OBSERVATION, ACTION

    def __init__(self, truncates=False, crash_marker=None):
        self.truncates, self.crash_marker = truncates, crash_marker
        self.info = {}  # One dict serves for all steps and resets.

    def reset(self, *, seed=None, options=None):
        self.count = 0
        self.info.clear()
        self.info["cost"] = -1
        return observed(0), self.info

    def step(self, action):
        if self.crash_marker and self.count == 2 and not Path(self.crash_marker).exists():
            Path(self.crash_marker).touch()
            os._exit(1)
        before, self.count = self.count, self.count + 1
        self.info.update(cost=before + 10, parts={"twice": np.float32(2 * before)}, picture=np.zeros(3))
        is_over = self.count == 3
        if is_over:
            self.info["is_last"] = True
        return (
            observed(self.count),
            before,
            is_over and not self.truncates,
            is_over and self.truncates,
            self.info,
        )


def vector_of_tolls(num_envs, mode):
    return gymnasium.vector.SyncVectorEnv([Tolls] * num_envs, autoreset_mode=mode)


class TensorTolls(gymnasium.vector.VectorEnv):
    """Its rows end at different times, and it overwrites its info's tensor."""

    metadata = {"autoreset_mode": "SameStep", "interleave_members": True}
    single_observation_space, single_action_space = OBSERVATION, ACTION

    def __init__(self, num_envs=2, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.cost = torch.zeros(num_envs, device=device)

    def reset(self, *, seed=None, options=None):
        self.count = torch.arange(self.num_envs, device=self.device) % 3
        return self._observed(), {}

    def step(self, actions):
        before, self.count = self.count, self.count + 1
        is_over, final = self.count == 3, self._observed()
        self.count = self.count % 3
        info = {"cost": self.cost.copy_(before + 10), "parts": {"twice": 2 * before}, "is_last": is_over}
        return (
            self._observed(),
            before.float(),
            is_over,
            torch.zeros_like(is_over),
            info | {"final_obs": final},
        )

    def _observed(self):
        return {"count": self.count[:, None].float(), "parity": 5 + self.count % 2}


class TollsInTurns:
    """Two agents count in turns, the second from 4. Each hears of its move when its next turn comes."""

    possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return OBSERVATION

    def action_space(self, agent):
        return ACTION

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.counts, self.turn = {"first": 0, "second": 4}, 0
        self.infos = {agent: {} for agent in self.agents}
        return {"first": observed(0)}, self.infos

    def step(self, actions):
        (agent,) = actions
        before = self.counts[agent]
        self.counts[agent] += 1
        self.turn += 1
        self.infos[agent] = {"cost": before + 10, "parts": {"twice": 2 * before}, "is_last": before % 4 == 2}
        is_over = self.turn == 6
        shown = self.agents if is_over else [self.agents[self.turn % 2]]
        ends = dict.fromkeys(self.agents, is_over)
        self.agents = [] if is_over else self.agents
        return {one: observed(self.counts[one]) for one in shown}, {agent: before}, ends, {}, self.infos

    def close(self):
        pass


class BatchedTollGames(gymnasium.vector.VectorEnv):
    """The second of three agents counts from 4."""

    metadata = {"autoreset_mode": "NextStep"}
    possible_agents = ["a_0", "b_0", "a_1"]
    single_observation_space, single_action_space = OBSERVATION, ACTION

    def __init__(self, num_envs=2):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        self.count = np.tile([0, 4, 0], (self.num_envs, 1))
        return self._observed(), {}

    def step(self, actions):
        before, self.count = self.count, self.count + 1
        if before[0, 0] == 3:
            self.reset()
        is_over = self.count[:, 0] == 3
        info = {"cost": before + 10, "parts": {"twice": 2 * before}, "is_last": is_over}
        return self._observed(), before.astype(float), is_over, np.zeros_like(is_over), info

    def _observed(self):
        return {"count": self.count[..., None].astype("f4"), "parity": 5 + self.count % 2}
