"""PPO with curiosity opens a combination lock that plain PPO never opens.

    python examples/curiosity.py [SEED]

The curiosity is random network distillation (Burda et al. 2018). One network learns to predict another, which stays
random. It errs on the observations that it has rarely seen, and that error is paid as a reward.
"""

import sys
from typing import Any

import gymnasium
from torch import Tensor, nn

import corral


class CuriousPPO(corral.PPO):
    defaults = {"curiosity": 0.1, "predictor_learning_rate": 3e-3}

    def build(self) -> None:
        super().build()
        self.random = nn.Linear(self.observation_size, 32).requires_grad_(False)
        self.predictor = nn.Linear(self.observation_size, 32)

    def surprise(self, observation: Tensor) -> Tensor:
        return (self.predictor(observation) - self.random(observation)).square().sum(dim=-1)

    def rewards(self, batch: Any) -> Tensor:
        return batch.reward + self.settings.curiosity * self.surprise(batch.next_observation.detach())

    def loss(self, batch: Any) -> Tensor:
        surprise = self.surprise(batch.next_observation.detach()).mean()
        self.log(surprise=surprise)
        return super().loss(batch) + surprise


class Lock(gymnasium.Env):
    """Only the whole code pays. The observation is how much of it has been typed, and a wrong digit clears that."""

    CODE = (2, 0, 3, 1, 1, 3, 0, 2, 3, 1, 0, 2)
    observation_space = gymnasium.spaces.Discrete(len(CODE) + 1)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        self.typed = 0
        return self.typed, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self.typed = self.typed + 1 if action == self.CODE[self.typed] else 0
        is_open = self.typed == len(self.CODE)
        return self.typed, float(is_open), is_open, False, {}


def trained_return(algorithm: Any, seed: int) -> float:
    settings = {"fragment_steps": 32, "epochs": 4, "minibatch": 256, "learning_rate": 3e-3, "gamma": 0.9}
    config = corral.Config(
        env=Lock,
        max_episode_steps=32,
        algo=algorithm,
        algo_settings=settings,
        steps=30_000,
        seed=seed,
        backend="inline",
    )
    return corral.train(config).returns[0]


if __name__ == "__main__":
    for algorithm in (corral.PPO, CuriousPPO):
        result = trained_return(algorithm, seed=int(sys.argv[1]) if sys.argv[1:] else 0)
        print(f"{algorithm.__name__}'s return is {result:.2f}, of at most 1.")
