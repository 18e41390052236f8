"""PPO under a cost limit drives as fast as its fuel allows. Plain PPO drives flat out.

    python examples/cost_limit.py [SEED]

Each cost is charged at a price, which rises while the mean cost is over the limit, and falls while it is under. That
is a Lagrange multiplier, with a proportional term that damps its swings (Stooke et al. 2020).
"""

import sys
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

import corral


class LimitedPPO(corral.PPO):
    defaults = {"cost_limit": 0.25, "damping": 5.0, "log_price_learning_rate": 0.01}

    def build(self) -> None:
        super().build()
        inputs = self.critic_observation_size
        self.cost_critic = nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 1))
        self.log_price = nn.Parameter(torch.zeros(()))

    def costs(self, batch: Any) -> Tensor:
        return batch.info["fuel"]

    def cost_value(self, critic_observation: Tensor) -> Tensor:
        return self.cost_critic(critic_observation).squeeze(-1)

    def excess(self, batch: Any) -> Tensor:
        return batch.cost.mean() - self.settings.cost_limit

    def advantage(self, batch: Any) -> Tensor:
        price = (self.log_price.detach() + self.settings.damping * self.excess(batch)).exp()
        centred = batch.cost_advantage - batch.cost_advantage.mean()
        return (batch.advantage - price * centred / (centred.std() + 1e-8)) / (1 + price)

    def loss(self, batch: Any) -> Tensor:
        cost_error = (self.cost_value(batch.critic_observation) - batch.cost_target).square().mean()
        return super().loss(batch) + cost_error - self.log_price * self.excess(batch)


class Hills(gymnasium.Env):
    """A step pays the speed, from 0 to 1. It burns the speed's square in fuel, and four times that uphill."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.is_uphill = int(self.np_random.integers(2))
        return self.is_uphill, {}

    def step(self, action: np.ndarray) -> tuple[int, float, bool, bool, dict]:
        speed = float(action[0])
        fuel = speed**2 * (4 if self.is_uphill else 1)
        self.is_uphill = int(self.np_random.integers(2))
        return self.is_uphill, speed, False, False, {"fuel": fuel}


def return_and_fuel(algorithm: Any, seed: int) -> tuple[float, float]:
    """Of the trained policy, in episodes of 100 steps."""
    settings = {"fragment_steps": 32, "epochs": 4, "minibatch": 256, "learning_rate": 3e-3, "gamma": 0.8}
    config = corral.Config(
        env=Hills,
        max_episode_steps=100,
        algo=algorithm,
        algo_settings=settings,
        info_metrics=["fuel:sum"],
        steps=30_000,
        seed=seed,
        backend="inline",
    )
    score = corral.evaluate(corral.train(config).folder, 20, env=Hills, algo=algorithm, backend="inline")
    return score.mean_return, float(np.mean([info["fuel"] for info in score.infos]))


if __name__ == "__main__":
    for algorithm in (corral.PPO, LimitedPPO):
        result, fuel = return_and_fuel(algorithm, seed=int(sys.argv[1]) if sys.argv[1:] else 0)
        print(f"{algorithm.__name__}'s return is {result:.0f}, for {fuel:.0f} of fuel. The limit is 25.")
