"""A new on-policy algorithm, for discrete and continuous actions. Corral gives it a population and PBT.

    python examples/own_algorithm.py
    corral train Pendulum-v1 --algo own_algorithm:PenalisedGradient --algo-settings radius=0.1   # From examples/.

Where PPO clips the probability ratio, this one pays a quadratic penalty for moving it away from 1.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

import corral


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


class PenalisedGradient(corral.Algorithm):
    learns_from = "fragments"
    defaults = {"radius": 0.2, "width": 64, "epochs": 5, "learning_rate": 1e-3, "max_gradient_norm": 1.0}

    def build(self) -> None:
        self.actor = mlp(self.observation_size, self.settings.width, self.action_size)
        self.critic = mlp(self.critic_observation_size, self.settings.width, 1)
        if not self.discrete:
            self.log_deviation = nn.Parameter(torch.zeros(self.action_size))

    def act(self, observation: Tensor) -> Distribution:
        if self.discrete:
            return Categorical(logits=self.actor(observation))
        return Independent(Normal(self.actor(observation), self.log_deviation.exp()), 1)

    def value(self, critic_observation: Tensor) -> Tensor:
        return self.critic(critic_observation).squeeze(-1)

    def loss(self, batch: Any) -> Tensor:
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
        ratio = (self.act(batch.observation).log_prob(batch.action) - batch.log_probability).exp()
        # The objective peaks where the ratio is 1 + radius for a good action, and 1 - radius for a bad one.
        penalty = advantage.abs() * (ratio - 1) ** 2 / (2 * self.settings.radius)
        value_error = (self.value(batch.critic_observation) - batch.target) ** 2
        self.log(ratio_distance=(ratio - 1).abs(), value_error=value_error)
        return (penalty - ratio * advantage + 0.5 * value_error).mean()


if __name__ == "__main__":
    search = {
        "radius": {"low": 0.1, "high": 0.4},
        "learning_rate": {"low": 3e-4, "high": 3e-3, "scale": "log"},
    }
    config = corral.Config(
        env="CartPole-v1",
        algo="own_algorithm:PenalisedGradient",  # The class will do too, but by its name the run can find it again.
        population=4,
        pbt=True,
        search=search,
        steps=30_000,
    )
    run = corral.train(config)
    print(f"The best member's return is {corral.evaluate(run.folder).mean_return:.0f}, of at most 500.")
