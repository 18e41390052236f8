"""A3C's loss and its optimiser in torch. B is the number of a member's samples in one actor."""

from typing import NamedTuple

import torch
from torch import Tensor

from corral.learning.networks import ActorCriticNetworks
from corral.learning.on_policy import Samples
from corral.learning.optimisers import clip_norm
from corral.policy.torch.networks import Tensors

_DECAY = 0.99
_EPSILON = 1e-5


class Terms(NamedTuple):
    """[P] each."""

    policy_loss: Tensor
    value_loss: Tensor
    entropy: Tensor
    gradient_norm: Tensor


def gradient(networks: ActorCriticNetworks, parameters: Tensor, batch: Tensors) -> tuple[Tensor, Terms]:
    """Each member's clipped gradient [P, size] (Mnih et al. 2016, algorithm S3). The batch has the settings [P]."""
    parameters = parameters.detach().requires_grad_()
    samples = Samples(*batch["samples"].unbind(-1))
    predicted = networks(parameters, batch)

    def mean(term: Tensor) -> Tensor:
        return (term * samples.valid).mean(dim=1)

    policy_loss = mean(-predicted.log_probability * samples.advantage)
    value_loss = mean((predicted.value - samples.target) ** 2)
    entropy = mean(predicted.entropy)
    losses = policy_loss + batch["value_weight"] * value_loss - batch["entropy_weight"] * entropy
    if predicted.extra_loss is not None:
        losses = losses + predicted.extra_loss
    (whole,) = torch.autograd.grad(losses.sum(), parameters)
    clipped, norm = clip_norm(whole, batch["max_gradient_norm"])
    return clipped, Terms(policy_loss.detach(), value_loss.detach(), entropy.detach(), norm)


def apply_rmsprop(parameters: Tensor, squares: Tensor, gradient: Tensor, steps: Tensor, rate: Tensor) -> None:
    """Shared RMSProp (Mnih et al. 2016, section 7 of the supplement), in place and with no lock.

    The first three are [P, size]. `steps` [P] counts from 1, and corrects the average's start from zero, which
    would make the first steps ten times too large.
    """
    squared = gradient * gradient
    # The divisor is this actor's own copy, which has its gradient in it and so bounds the step. The shared
    # average forgets that gradient if the actor stands still here, and would then make the step enormous.
    divisor = squares.lerp(squared, 1 - _DECAY).sqrt_().add_(_EPSILON)
    squares.lerp_(squared, 1 - _DECAY)
    root = (1 - _DECAY**steps).sqrt()
    parameters.addcdiv_(gradient * (rate * root).float()[:, None], divisor, value=-1)
