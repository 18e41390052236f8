"""The code that the runs in fixtures/ name. Those runs are never written again, so what is here must not change."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import corral

SIGNS = spaces.Box(-1, 1, (2,), np.float32)
OBSERVATIONS = {
    "signs": SIGNS,
    "grid": spaces.MultiBinary((5, 5, 2)),
    "picture": spaces.Dict(camera=spaces.Box(0, 255, (16, 16, 1), np.uint8), critic=SIGNS, joints=SIGNS),
    "goals": spaces.Dict(achieved_goal=SIGNS, desired_goal=SIGNS),
}
ACTIONS = {
    "choice": spaces.Discrete(3),
    "force": spaces.Box(-2, 2, (1,), np.float32),
    "mixed": spaces.Dict(force=spaces.Box(-2, 2, (1,), np.float32), tool=spaces.Discrete(3)),
}


class Shown(gymnasium.Env):
    """Shows random observations. Its episodes are terminated after 3 steps, or truncated after 5."""

    def __init__(self, sees="signs", does="choice", masked=False):
        self.observation_space, self.action_space, self.masked = OBSERVATIONS[sees], ACTIONS[does], masked
        self.has_goals = sees == "goals"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.goal = 0, self._draw(SIGNS)
        self.length = 5 if self.has_goals else int(self.np_random.choice([3, 5]))
        return self._show()

    def step(self, action):
        self.age += 1
        observation, info = self._show()
        reward = float(spaces.flatten(self.action_space, action)[0])
        if self.has_goals:
            reward = float(self.compute_reward(observation["achieved_goal"], observation["desired_goal"], {}))
        has_ended = self.age == self.length
        return observation, reward, has_ended and self.length == 3, has_ended and self.length == 5, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.5) - 1.0

    def _show(self):
        info = {"action_mask": np.arange(3) != self.age % 3} if self.masked else {}
        observation = self._draw(self.observation_space)
        return observation | {"desired_goal": self.goal} if self.has_goals else observation, info

    def _draw(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self._draw(part) for key, part in space.items()}
        if space.dtype == np.float32:
            return self.np_random.uniform(-1, 1, space.shape).astype(np.float32)
        return self.np_random.integers(256 if space.dtype == np.uint8 else 2, size=space.shape).astype(
            space.dtype
        )


class Pilots:
    """A game of four moves at once, in which one agent chooses and two push."""

    metadata = {}
    possible_agents = ["chooser", "pusher_0", "pusher_1"]

    def observation_space(self, agent):
        return SIGNS

    def action_space(self, agent):
        return ACTIONS["choice" if agent == "chooser" else "force"]

    def reset(self, seed=None, options=None):
        self.generator, self.age, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self._show(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.age += 1
        rewards = {agent: float(np.sum(action)) for agent, action in actions.items()}
        self.agents = [] if self.age == 4 else self.agents
        ended, never = dict.fromkeys(actions, self.age == 4), dict.fromkeys(actions, False)
        return self._show(), rewards, never, ended, {agent: {} for agent in actions}

    def state(self):
        return np.float32([self.age])

    def close(self):
        pass

    def _show(self):
        return {agent: self.generator.uniform(-1, 1, 2).astype(np.float32) for agent in self.possible_agents}


class Bidders(Pilots):
    """Of two agents, the one that bids more takes the difference from the other."""

    possible_agents = ["north", "south"]

    def action_space(self, agent):
        return ACTIONS["choice"]

    def step(self, actions):
        observations, _, *others = super().step(actions)
        lead = float(actions["north"] - actions["south"])
        return observations, {"north": lead, "south": -lead}, *others


class Rows:
    """A batched simulator in tensors, whose episodes last four steps."""

    single_observation_space, single_action_space = SIGNS, ACTIONS["force"]
    metadata, device, max_episode_steps = {"autoreset_mode": "SameStep"}, "cpu", 4

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, seed=None, options=None):
        self.age = 0
        return self._show(), {}

    def step(self, actions):
        self.age += 1
        ended = torch.full((self.num_envs,), self.age % 4 == 0)
        return self._show(), actions[:, 0], torch.zeros_like(ended), ended, {"final_obs": self._show()}

    def _show(self):
        return 2 * torch.rand(self.num_envs, 2) - 1


class Gradient(corral.Algorithm):
    learns_from = "fragments"
    defaults = {"width": 4}

    def build(self):
        self.actor = torch.nn.Sequential(
            torch.nn.Linear(self.observation_size, self.settings.width),
            torch.nn.Tanh(),
            torch.nn.Linear(self.settings.width, self.action_size),
        )
        self.critic = torch.nn.Linear(self.critic_observation_size, 1)

    def act(self, observation):
        return torch.distributions.Categorical(logits=self.actor(observation))

    def value(self, critic_observation):
        return self.critic(critic_observation).squeeze(-1)

    def loss(self, batch):
        error = self.value(batch.critic_observation) - batch.target
        return (error**2 - self.act(batch.observation).log_prob(batch.action) * batch.advantage).mean()


class Twin(corral.TD3):
    pass


class Scaled(torch.nn.Linear):
    """An encoder with a constant."""

    def __init__(self, space):
        super().__init__(space.shape[0], 4)
        self.register_buffer("scale", torch.linspace(1, 2, 4))

    def forward(self, observation):
        return super().forward(observation) * self.scale


def small_actor(inputs, outputs):
    return torch.nn.Linear(inputs, outputs)


def small_outputs(networks, batch):
    return networks.actor(batch.observation).square().mean()
