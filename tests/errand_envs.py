"""One task with known answers, as every kind of env that Corral takes.

An agent runs four errands in turn, for ever. Only one action is ever legal, so no answer depends on the policy.
"""

from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

LENGTHS = (2, 4, 3, 3)
"""Errands 0 and 2 terminate, and the others run out of time. Only errand 2 is a success."""
ACTIONS = spaces.Discrete(3)
OBSERVATIONS = spaces.Box(0, 4, (2,), np.float32)
MASKED_OBSERVATIONS = spaces.Dict({"action_mask": spaces.MultiBinary(3), "place": OBSERVATIONS})


class Outcome(NamedTuple):
    reward: float
    terminated: bool
    truncated: bool
    info: dict


class Runner:
    """The task itself. Two agents have the `side`s -1 and 1, which cancel in their mean."""

    def __init__(self, errand=0, side=0):
        self.errand, self.side, self.age = errand, side, 0

    @property
    def is_done(self):
        return self.age == LENGTHS[self.errand]

    def begin(self):
        """A reset in mid-errand starts the same one again."""
        self.errand, self.age = (self.errand + self.is_done) % len(LENGTHS), 0

    def place(self):
        return np.float32([self.errand, self.age])

    def mask(self):
        return np.arange(3) == (self.errand + self.age) % 3

    def move(self, action):
        assert self.mask()[int(action)]
        self.age += 1
        terminated = self.is_done and self.errand % 2 == 0
        info = {
            "costs": {"fuel": self.age + self.side},
            "speed": (self.age % 3) * 2.0 + self.side,
            "load": 7.0,
        }
        if self.age == 1:
            info["bump"] = True
        if terminated:
            info["time_taken"] = self.age
        if terminated and self.errand == 2:
            info["is_success"] = True
        return Outcome(float(action) + self.age, terminated, self.is_done and not terminated, info)


def wrapped(info):
    """Its numbers as arrays and tensors of one element."""
    forms = {"speed": torch.tensor, "load": lambda value: np.array([[value]]), "is_success": np.array}
    return {key: forms.get(key, lambda value: value)(value) for key, value in info.items()}


class Single(gymnasium.Env):
    observation_space, action_space = OBSERVATIONS, ACTIONS

    def __init__(self):
        self.runner = Runner()

    def action_masks(self):
        return self.runner.mask()

    def reset(self, *, seed=None, options=None):
        self.runner.begin()
        return self.runner.place(), {}

    def step(self, action):
        *results, info = self.runner.move(action)
        return self.runner.place(), *results, wrapped(info)


def gymnasium_batch(num_envs, mode):
    return gymnasium.vector.SyncVectorEnv([Single] * num_envs, autoreset_mode=mode)


def batched(infos, convert):
    """Infos [rows, ...] as one, with Gymnasium's masks. Where a row lacks a key there is a value that would mislead."""
    shape, flat = np.shape(infos), np.ravel(infos)
    info = {}
    for key in {key: None for own in flat for key in own}:
        example = next(own[key] for own in flat if key in own)
        values = np.array([own.get(key, example) for own in flat]).reshape(shape)
        info[key] = batched(values, convert) if isinstance(example, dict) else convert(values)
        info[f"_{key}"] = convert(np.array([key in own for own in flat]).reshape(shape))
    return info


class Batch:
    """Resets within its step. With `tensors`, all that it gives is torch's."""

    single_observation_space, single_action_space = OBSERVATIONS, ACTIONS
    metadata = {"autoreset_mode": "SameStep"}

    def __init__(self, num_envs, tensors=False):
        self.num_envs = num_envs
        self.convert = torch.as_tensor if tensors else np.asarray
        self.runners = np.array([self.runners_of_row() for _ in range(num_envs)])

    def runners_of_row(self):
        return Runner()

    def each(self, function):
        values = np.array([function(runner) for runner in self.runners.flat])
        return self.convert(values.reshape(*self.runners.shape, *values.shape[1:]))

    def observe(self):
        return self.each(Runner.place)

    def masks(self):
        return {"action_mask": self.each(Runner.mask)}

    def reset(self, *, seed=None, options=None):
        self.each(lambda runner: runner.begin() or 0)
        return self.observe(), self.masks()

    def step(self, actions):
        moves = zip(self.runners.flat, np.ravel(np.asarray(actions)), strict=True)
        reward, terminated, truncated, infos = (
            np.array(values).reshape(self.runners.shape)
            for values in zip(*(runner.move(action) for runner, action in moves), strict=True)
        )
        info = batched(infos, self.convert)
        final = {"final_obs": self.observe(), "final_info": info | self.masks()}
        self.each(lambda runner: runner.is_done and bool(runner.begin()))
        flags = (self.convert(flag.reshape(self.num_envs, -1)[:, 0]) for flag in (terminated, truncated))
        return self.observe(), self.convert(reward), *flags, info | self.masks() | final


class BatchedGame(Batch):
    """Its agents end together, so both run the same errand."""

    possible_agents = ("runner_0", "runner_1")
    single_observation_space = MASKED_OBSERVATIONS

    def runners_of_row(self):
        return [Runner(side=-1), Runner(side=1)]

    def observe(self):
        return {"action_mask": self.each(Runner.mask), "place": self.each(Runner.place)}

    def masks(self):
        return {}


class Game:
    """One agent is an errand ahead of the other, so one of them usually leaves early."""

    metadata = {}
    render_mode = None
    possible_agents = ("runner_0", "runner_1")

    def __init__(self):
        self.runners = {"runner_0": Runner(0, -1), "runner_1": Runner(1, 1)}

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS

    def observe(self, agent):
        return self.runners[agent].place()

    def told(self, agent, info):
        return {**wrapped(info), "action_mask": self.runners[agent].mask()}

    def begin(self):
        self.agents = list(self.runners)
        for runner in self.runners.values():
            runner.begin()
        return {agent: self.told(agent, {}) for agent in self.agents}


class AllAtOnce(Game, ParallelEnv):
    def reset(self, seed=None, options=None):
        infos = self.begin()
        return {agent: self.observe(agent) for agent in self.agents}, infos

    def step(self, actions):
        outcomes = {agent: self.runners[agent].move(action) for agent, action in actions.items()}
        self.agents = [agent for agent in self.agents if not self.runners[agent].is_done]
        return (
            {agent: self.observe(agent) for agent in outcomes},
            *({agent: outcome[field] for agent, outcome in outcomes.items()} for field in range(3)),
            {agent: self.told(agent, outcome.info) for agent, outcome in outcomes.items()},
        )


class InTurns(Game, AECEnv):
    def reset(self, seed=None, options=None):
        self.infos = self.begin()
        self.agent_selection = self.agents[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            self.agent_selection = self.agents[0] if self.agents else agent
            return
        reward, self.terminations[agent], self.truncations[agent], info = self.runners[agent].move(action)
        self.infos[agent] = self.told(agent, info)
        self._cumulative_rewards[agent] = 0.0
        self.rewards = dict.fromkeys(self.agents, 0.0) | {agent: reward}
        self._accumulate_rewards()
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
