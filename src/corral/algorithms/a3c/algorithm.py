"""A3C's loss, for one agent."""

from typing import Any

from torch import Tensor

from corral.algorithms.ppo.algorithm import PPO


class A3C(PPO):
    """Algorithm S3 of Mnih et al. (2016). It has PPO's networks, and clips neither ratios nor values."""

    def policy_loss(self, log_probability: Tensor, batch: Any) -> Tensor:
        weight = batch.valid
        if batch._pairs:  # The policy may be far less likely to take an image's action than its mirror was.
            weight = weight * (log_probability.detach() - batch.log_probability).clamp(max=0).exp()
        return -(log_probability * batch.advantage * weight).mean(dim=-1)

    def mirror_loss(self, distribution: Any, batch: Any) -> Tensor:
        """It has none."""
        return batch.valid.new_zeros(())

    def value_error(self, value: Tensor, batch: Any) -> Tensor:
        return (value - batch.target).square()
