"""Algorithms as a user would write them, with no code for memory, games or any one action space."""

import torch
from torch import nn

import corral


class PolicyGradient(corral.Algorithm):
    learns_from = "fragments"
    defaults = {"learning_rate": 0.01, "fragment_steps": 16, "epochs": 2, "minibatch": 128, "gamma": 0.9}

    def build(self):
        self.actor = nn.Sequential(
            nn.Linear(self.observation_size, 32), nn.Tanh(), nn.Linear(32, self.action_outputs)
        )
        self.log_std = nn.Parameter(torch.full((self.continuous_size,), -0.7))
        self.critic = nn.Linear(self.critic_observation_size, 1)

    def act(self, observation):
        return self.action_distribution(self.actor(observation), self.log_std)

    def value(self, critic_observation):
        return self.critic(critic_observation)[:, 0]

    def loss(self, batch):
        choice = self.act(batch.observation)
        log_probability = choice.log_prob(batch.action)
        self.log(drift=(log_probability - batch.log_probability).abs(), reward=batch.reward)
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-6)
        error = self.value(batch.critic_observation) - batch.target
        return (error**2 - advantage * log_probability - 0.02 * choice.entropy()).mean()


class Unchanged(corral.PPO):
    pass


class WithModel(corral.PPO):
    """PPO that also learns to predict its rewards, at a rate of its own."""

    defaults = {"model_learning_rate": 0.05}

    def build(self):
        super().build()
        self.model = nn.Linear(self.observation_size, 1)

    def loss(self, batch):
        error = (self.model(batch.observation)[:, 0] - batch.reward).square().mean()
        return super().loss(batch) + error
