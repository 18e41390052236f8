"""A3C's loss, for one agent."""

from typing import Any

from torch import Tensor

from corral.algorithms.ppo.algorithm import PPO


class A3C(PPO):
    """Algorithm S3 of Mnih et al. (2016). It has PPO's networks, and clips neither ratios nor values."""

    def policy_loss(self, log_probability: Tensor, batch: Any) -> Tensor:
        return -(log_probability * batch.advantage * batch.valid).mean(dim=-1)

    def value_error(self, value: Tensor, batch: Any) -> Tensor:
        return (value - batch.target).square()
