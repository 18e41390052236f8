"""TD3, for one agent. It uses nothing that a user's own `corral.Algorithm` could not."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from corral.algorithms.own.algorithm import Algorithm
from corral.algorithms.td3.settings import TD3Config
from corral.errors import ConfigError


class TD3(Algorithm):
    """Algorithm 1 of Fujimoto et al. (2018), except that the actor is judged by the critic before its step."""

    __module__ = "corral"  # Snapshots store the class by its import name, so it must be the public one.
    _settings_class = TD3Config
    learns_from = "replay"

    def build(self) -> None:
        if not self.bounded:
            raise ConfigError("TD3 needs Box actions with finite bounds. Bound them, or set algo to ppo.")
        hidden = self.settings.hidden
        critic_inputs = self.critic_observation_size + self.action_size
        self.actor = nn.Sequential(*_layers(self.observation_size, *hidden, self.action_size), nn.Tanh())
        # The twins are one network to Corral, with one loss.
        self.critic = nn.ModuleList(nn.Sequential(*_layers(critic_inputs, *hidden, 1)) for _ in range(2))
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)

    def act(self, observation: Tensor) -> torch.distributions.Distribution:
        return torch.distributions.Normal(self.actor(observation), self.settings.exploration_noise)

    def value(self, critic_observation: Tensor) -> Tensor:
        action = self.actor(critic_observation[:, : self.observation_size])
        return torch.minimum(*_action_values(self.critic, critic_observation, action))

    def loss(self, batch: Any) -> dict[str, Tensor]:
        settings = self.settings
        with torch.no_grad():
            noise = torch.randn_like(batch.action) * settings.target_noise
            noise = noise.clamp(-settings.target_noise_clip, settings.target_noise_clip)
            next_action = (self.target_actor(batch.next_observation) + noise).clamp(-1, 1)
            next_values = _action_values(self.target_critic, batch.next_critic_observation, next_action)
            target = batch.reward + settings.gamma * batch.continuing * torch.minimum(*next_values)
        first, second = _action_values(self.critic, batch.critic_observation, batch.action)
        losses = {"critic": ((first - target) ** 2 + (second - target) ** 2).mean()}
        self.log(value=first)

        if self.every(settings.policy_delay):
            action = self.actor(batch.observation)
            (value,) = _action_values([self.critic[0]], batch.critic_observation, action)
            losses["actor"] = -value.mean()
            self.follow(self.target_actor, self.actor, settings.tau)
            self.follow(self.target_critic, self.critic, settings.tau)
        return losses


def _layers(*sizes: int) -> list[nn.Module]:
    """Linear layers with a ReLU between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return layers[:-1]


def _action_values(critics: Any, observation: Tensor, action: Tensor) -> list[Tensor]:
    """[batch] from each critic."""
    inputs = torch.cat([observation, action], dim=-1)
    return [critic(inputs).squeeze(-1) for critic in critics]
