"""The loss of imitation, for one agent. The torch engine runs it, and the tests hold the fused kernel to it."""

from typing import Any

import torch
from torch import Tensor

from corral.algorithms.ppo.algorithm import PPO
from corral.policy.torch.transforms import Joint

_SMOOTHING = 0.02
"""The chance that a student spreads over all legal options. With none, it could not explore when it is fine-tuned."""
_LOWEST_LEGAL_LOGIT = -1e29


class Imitation(PPO):
    """PPO's networks, with an actor that learns the batch's actions. The critic learns too, for a later `init`."""

    def loss(self, batch: Any) -> Tensor:
        distribution, action = self.act(batch.observation), batch.action
        if isinstance(distribution, Joint):
            choices, values = action[..., : -self.continuous_size], action[..., -self.continuous_size :]
            imitation_loss = self.choice_loss(distribution.choices, choices.long(), batch)
            imitation_loss = imitation_loss + self.continuous_loss(
                distribution.continuous.mean, values, batch
            )
        elif self.discrete:
            imitation_loss = self.choice_loss(distribution, action, batch)
        else:
            imitation_loss = self.continuous_loss(distribution.mean, action, batch)
        # Only imitation shapes the encoder and the memory.
        value_loss = _mean((self.value(batch.critic_observation.detach()) - batch.target).square(), batch)
        self.log(imitation_loss=imitation_loss, value_loss=value_loss)
        return imitation_loss + value_loss

    def continuous_loss(self, mean: Tensor, shown: Tensor, batch: Any) -> Tensor:
        """The squared error. Where the action that was shown lies on a bound, any mean beyond that is as good."""
        error = mean - shown
        if self.bounded:
            error = torch.where((shown.abs() >= 1) & (error * shown > 0), 0, error)
        self.log(action_error=_mean(error.abs().mean(dim=-1), batch))
        return _mean(error.square().mean(dim=-1), batch)

    def choice_loss(self, distribution: Any, shown: Tensor, batch: Any) -> Tensor:
        """The cross-entropy, with smoothed labels (Szegedy et al. 2016)."""
        logits = getattr(distribution, "base_dist", distribution).logits
        if shown.ndim == batch.valid.ndim:  # A lone choice has no axis of its own.
            logits, shown = logits[..., None, :], shown[..., None]
        is_legal = logits > _LOWEST_LEGAL_LOGIT
        of_shown = logits.gather(-1, shown[..., None])[..., 0]
        of_any = torch.where(is_legal, logits, 0).sum(dim=-1) / is_legal.sum(dim=-1)
        self.log(agreement=_mean((logits.argmax(dim=-1) == shown).float().mean(dim=-1), batch))
        return -_mean(of_shown.lerp(of_any, _SMOOTHING).mean(dim=-1), batch)


def _mean(term: Tensor, batch: Any) -> Tensor:
    """Over the samples that are steps."""
    return (term * batch.valid).sum(dim=-1) / batch.valid.sum(dim=-1).clamp(min=1)
