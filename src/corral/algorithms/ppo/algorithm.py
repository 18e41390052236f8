"""PPO, for one agent. The torch engine runs this loss, and the tests hold the fused kernel to it."""

from typing import Any

import torch
from torch import Tensor

from corral.algorithms.own.algorithm import Algorithm
from corral.algorithms.ppo.learner import PPOLearner
from corral.algorithms.ppo.settings import PPOConfig
from corral.learning.on_policy import OLD_NORMAL

_LARGEST_LOG_RATIO = 88
"""Its exponential still fits float32."""


class PPO(Algorithm):
    """Proximal policy optimisation (Schulman et al. 2017). Subclass it, and override what you want to change.

    A subclass writes for one member, though the loss here also broadcasts over a first axis of members.
    """

    __module__ = "corral"  # Snapshots store the class by its import name, so it must be the public one.
    _settings_class = PPOConfig
    _learner_class = PPOLearner
    _per_sample = ("advantage", "objective", "value_error")
    _broadcasts = True
    learns_from = "fragments"

    def build(self) -> None:
        """The MLPs that the settings describe, or else the run's own `actor` and `critic`."""
        self.actor = self._declared("actor")
        self.log_std = self._declared("log_std")
        self.critic = self._declared("critic")

    def act(self, observation: Tensor) -> torch.distributions.Distribution:
        return self.action_distribution(self.actor(observation), self.log_std)

    def value(self, critic_observation: Tensor) -> Tensor:
        return self.critic(critic_observation).squeeze(-1)

    def loss(self, batch: Any) -> Tensor:
        distribution = self.act(batch.observation)
        if hasattr(batch, OLD_NORMAL):
            kl = _exact_kl(getattr(batch, OLD_NORMAL), distribution) * batch.valid
            self._log_usual(approximate_kl=_of_played(kl, batch))
        policy_loss = self.policy_loss(distribution.log_prob(batch.action), batch)
        value_error = self.value_error(self.value(batch.critic_observation), batch) * batch.valid
        entropy = distribution.entropy() * batch.valid
        self._log_usual(policy_loss=policy_loss, value_loss=value_error, entropy=entropy)
        others = self.settings.value_weight * value_error - self.settings.entropy_weight * entropy
        loss = policy_loss + others.mean(dim=-1)
        return loss if batch._pairs is None else loss + self.mirror_loss(distribution, batch)

    def mirror_loss(self, distribution: torch.distributions.Distribution, batch: Any) -> Tensor:
        """One number, with its weight: how unlike the policy acts in a step and in its image. 0 without symmetry."""
        if batch._pairs is None:
            return batch.valid.new_zeros(())
        errors = batch._pairs.errors(distribution, batch.valid)
        self._log_usual(mirror_loss=errors)
        return (self.settings.mirror_weight * errors).mean(dim=-1)

    def policy_loss(self, log_probability: Tensor, batch: Any) -> Tensor:
        """One number, from the log-probabilities [batch] that the batch's actions have now."""
        log_ratio = torch.where(batch.valid > 0, log_probability - batch.log_probability, 0)
        log_ratio = log_ratio.clamp(max=_LARGEST_LOG_RATIO)
        ratio = log_ratio.exp()
        with torch.no_grad():
            change = ratio - 1
            is_clipped = change.abs() > self.settings.clip
            self._log_usual(approximate_kl=_of_played(change - log_ratio, batch), clip_fraction=is_clipped)
        objective = self.objective(ratio, self.advantage(batch))
        # What is no step, such as a game's padding, counts as 0.
        return -(objective * batch.valid).mean(dim=-1)

    def advantage(self, batch: Any) -> Tensor:
        """[batch] how much better each action was than expected, standardised over the fragment."""
        return batch.advantage

    def objective(self, ratio: Tensor, advantage: Tensor) -> Tensor:
        """[batch] what the actor raises: the clipped surrogate (eq. 7) of the ratio of new to old probabilities."""
        clip = self.settings.clip
        return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)

    def value_error(self, value: Tensor, batch: Any) -> Tensor:
        """[batch] the squared error, which stops falling once a value has moved by `value_clip`, if that is set."""
        clip = self.settings.value_clip
        if clip is not None:
            moved = value - batch.value
            nearest = (batch.value + moved.clamp(-clip, clip)).detach()
            is_worse = (nearest - batch.target).abs() > (value - batch.target).abs()
            value = torch.where((moved.abs() > clip) & is_worse, nearest, value)
        return (value - batch.target).square()


def _of_played(kl: Tensor, batch: Any) -> Tensor:
    """A mirror image would count the policy's asymmetry as a change of policy."""
    return kl if batch._pairs is None else batch._pairs.of_played(kl)


@torch.no_grad()
def _exact_kl(old: Tensor, present: torch.distributions.Distribution) -> Tensor:
    """[batch] from the normal distributions whose means and deviations are side by side in `old`."""
    mean, deviation = old.chunk(2, dim=-1)
    distance = (mean - present.mean) / present.stddev
    ratio = deviation / present.stddev
    return (0.5 * (ratio.square() - 1 + distance.square()) - ratio.log()).sum(dim=-1)
