"""Games of several agents with known answers. They have PettingZoo's interfaces without its package."""

import os
from pathlib import Path

import numpy as np

try:
    from gymnasium import spaces
    from gymnasium import vector as vector_envs
except ImportError:  # In the old Python.
    from gym import spaces
    from gym import vector as vector_envs


def vector(size):
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)


class Base:
    metadata = {"render_fps": 4}

    def observation_space(self, agent):
        return vector(2)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def close(self):
        pass


class InTurns(Base):
    """The bookkeeping of a turn-based env. A subclass has `begin`, `observe` and `move`."""

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = self.agents[0]
        self.begin(np.random.default_rng(seed))

    def last(self):
        agent = self.agent_selection
        flags = self.terminations[agent], self.truncations[agent]
        return self.observe(agent), self._cumulative_rewards[agent], *flags, self.infos[agent]

    def step(self, action):
        agent = self.agent_selection
        self._cumulative_rewards[agent] = 0.0
        if self.terminations[agent] or self.truncations[agent]:
            assert action is None
            self.agents.remove(agent)
        else:
            self.next_mover = self.move(agent, action)
        done = [one for one in self.agents if self.terminations[one] or self.truncations[one]]
        self.agent_selection = done[0] if done else self.next_mover

    def pay(self, agent, reward):
        self._cumulative_rewards[agent] += reward


class Script(InTurns):
    """Move number n is made by ORDER[n], and pays 10 ** n to each agent that is still in. Each sees (its seat, n).

    c is terminated by move 3, and the game is truncated after move 6.
    """

    possible_agents = ["a", "b", "c"]
    ORDER = "abcaaba"

    def __init__(self, crashes_once=None):
        self.marker = crashes_once

    def begin(self, generator):
        self.moves = 0

    def observe(self, agent):
        return np.array([self.possible_agents.index(agent), self.moves], np.float32)

    def move(self, agent, action):
        if self.marker and self.moves == 4 and not Path(self.marker).exists():
            Path(self.marker).touch()
            os._exit(1)
        for one in self.agents:
            self.pay(one, 10.0**self.moves)
        self.terminations["c"] |= self.moves == 3
        self.moves += 1
        if self.moves == len(self.ORDER):
            self.truncations = dict.fromkeys(self.possible_agents, True)
        return self.ORDER[self.moves % len(self.ORDER)]


class Careless(Script):
    """The same game. It fills one array for everybody, and drops an agent that is done without a last turn."""

    def __init__(self):
        super().__init__()
        self.shown = np.zeros(2, np.float32)

    def observe(self, agent):
        self.shown[:] = super().observe(agent)
        return self.shown

    def step(self, action):
        self._cumulative_rewards[self.agent_selection] = 0.0
        self.agent_selection = self.move(self.agent_selection, action)
        self.agents = [one for one in self.agents if not (self.terminations[one] or self.truncations[one])]


class Nim(InTurns):
    """Take one to three sticks, as far as there are any. Who takes the last one wins, so leave a multiple of four."""

    possible_agents = ["player_0", "player_1"]

    def __init__(self, sticks=None, mask_in="observation", crashes_once=None, render_mode=None):
        self.first_sticks, self.mask_in, self.marker = sticks, mask_in, crashes_once

    def observation_space(self, agent):
        own = spaces.Discrete(10)
        return spaces.Dict(sticks=own, action_mask=spaces.MultiBinary(3)) if self.mask_in != "info" else own

    def begin(self, generator):
        self.sticks = self.first_sticks or int(generator.integers(1, 10))
        self.show_masks()

    def show_masks(self):
        self.mask = (np.arange(3) < self.sticks).astype(np.int8)
        if self.mask_in == "info":
            self.infos = {agent: {"action_mask": self.mask} for agent in self.agents}

    def observe(self, agent):
        return self.sticks if self.mask_in == "info" else {"sticks": self.sticks, "action_mask": self.mask}

    def move(self, agent, action):
        assert self.mask[action], "an illegal move"
        if self.marker and self.sticks < 4 and not Path(self.marker).exists():
            Path(self.marker).touch()
            os._exit(1)
        (other,) = {*self.agents} - {agent}
        self.sticks -= int(action) + 1
        self.show_masks()
        if self.sticks == 0:
            self.pay(agent, 1)
            self.pay(other, -1)
            self.terminations = dict.fromkeys(self.agents, True)
        return other

    def render(self):
        return np.full((16, 16, 3), 25 * self.sticks, np.uint8)


def perfect_nim(agent, observation, mask):
    return max(observation["sticks"] % 4, 1) - 1


class Lives(Base):
    """All at once. Step n pays n + 10 * seat to each agent that is in, and each sees (its seat, n).

    `early` is terminated by step 1, `late` joins after step 2, and step 4 truncates the others.
    """

    possible_agents = ["steady", "early", "late"]

    def reset(self, seed=None, options=None):
        self.agents, self.steps = ["steady", "early"], 0
        return self.observations(self.agents), {}

    def observations(self, agents):
        return {one: np.array([self.possible_agents.index(one), self.steps], np.float32) for one in agents}

    def step(self, actions):
        assert list(actions) == self.agents
        rewards = {one: self.steps + 10 * self.possible_agents.index(one) for one in actions}
        terminations = {one: one == "early" and self.steps == 1 for one in actions}
        truncations = dict.fromkeys(actions, self.steps == 4)
        joining = ["late"] if self.steps == 2 else []
        self.agents = [one for one in actions if not (terminations[one] or truncations[one])] + joining
        self.steps += 1
        return self.observations([*actions, *joining]), rewards, terminations, truncations, {}


class Hands(Base):
    """Rock, paper, scissors, once."""

    possible_agents = ["player_0", "player_1"]

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.ones(2, np.float32)), {}

    def lead(self, first, second):
        return (0, 1, -1)[(first - second) % 3]

    def step(self, actions):
        lead = self.lead(*actions.values())
        self.agents = []
        rewards = dict(zip(actions, (lead, -lead)))  # noqa: B905
        return {}, rewards, dict.fromkeys(actions, True), {}, {}


class Higher(Hands):
    """The higher number wins."""

    def lead(self, first, second):
        return int(np.sign(first - second))


class Flawed(Higher):
    """With one flaw, which only concerns the second player."""

    def __init__(self, flaw):
        self.flaw = flaw

    def observation_space(self, agent):
        odd = {"fractions": spaces.Box(0, 9, (2,), np.uint8), "bounds": spaces.Box(2, 3, (2,))}
        return odd.get(self.flaw, vector(2)) if agent == "player_1" else vector(2)

    def reset(self, seed=None, options=None):
        observations, _ = super().reset()
        observations["player_1"] = observations["player_1"] / 2
        is_masked = self.flaw == "mask" or (self.flaw == "late mask" and seed != 0)
        self.is_lucky = np.random.default_rng(seed).random() < 0.1
        return observations, {"player_1": {"action_mask": [0, 0, 1]}} if is_masked else {}

    def step(self, actions):
        observations, rewards, terminations, *rest = super().step(actions)
        assert self.flaw != "mask" or actions["player_1"] == 2
        if self.is_lucky:
            rewards["player_1"] = {"nan": np.nan, "jackpot": 1e9}.get(self.flaw, rewards["player_1"])
        if self.flaw == "silence":
            self.agents, terminations = ["player_1"], {}
        return observations, rewards, terminations, *rest


class Cues(Base):
    """Each agent earns 1 for naming its own cue. The `seer` has pictures if asked, and the `walker`s say a number."""

    possible_agents = ["seer", "walker_0", "walker_1"]

    def __init__(self, pictures=False):
        self.pictures = pictures

    def observation_space(self, agent):
        if agent == "seer":
            return spaces.Box(0, 255, (36, 36, 1), np.uint8) if self.pictures else vector(3)
        return vector(1)

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "seer" else spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, seed=None, options=None):
        self.generator = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        return self.deal(), {}

    def deal(self):
        self.cues = self.generator.integers(3, size=3)
        seen = np.full((36, 36, 1), 100 * self.cues[0]) if self.pictures else np.eye(3)[self.cues[0]]
        return {"seer": seen, "walker_0": self.cues[1:2] - 1.0, "walker_1": self.cues[2:] - 1.0}

    def state(self):
        return self.cues.astype(np.float32)

    def step(self, actions):
        rewards = {"seer": float(actions["seer"] == self.cues[0])}
        for seat, agent in enumerate(self.possible_agents[1:], 1):
            rewards[agent] = 1 - abs(actions[agent][0] - (self.cues[seat] - 1))
        self.steps += 1
        truncations = dict.fromkeys(actions, self.steps == 5)
        self.agents = [] if self.steps == 5 else self.agents
        return self.deal(), rewards, {}, truncations, {agent: {"steps": self.steps} for agent in actions}


class Crowds(vector_envs.VectorEnv):
    """Batched. Step n of three pays n + 10 * seat, and 100 more for the action that is the seat's number."""

    possible_agents = ["red_0", "blue_0", "red_1"]
    single_observation_space = vector(2)
    single_action_space = spaces.Discrete(3)

    def __init__(self, num_envs, mode="SameStep"):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode}

    def observe(self):
        return np.tile([[seat, self.steps] for seat in range(3)], (self.num_envs, 1, 1)).astype(np.float32)

    def reset(self, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, actions):
        never = np.zeros(self.num_envs, bool)
        if self.steps == 3:
            return self.reset()[0], np.zeros(actions.shape), never, never, {}
        rewards = self.steps + 10 * np.arange(3) + 100 * (actions == np.arange(3))
        self.steps += 1
        truncated, info = never | (self.steps == 3), {}
        if self.steps == 3 and self.metadata["autoreset_mode"] == "SameStep":
            info = {"final_obs": self.observe()}
            self.reset()
        return self.observe(), rewards, never, truncated, info
