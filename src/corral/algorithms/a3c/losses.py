"""A3C's loss and its optimiser in torch. B is the number of a member's samples in one actor."""

import torch
from torch import Tensor

from corral.learning.networks import ActorCritic
from corral.learning.optimisers import Tensors, clip_norm

_DECAY, _EPSILON = 0.99, 1e-5


def gradient(networks: ActorCritic, parameters: Tensor, batch: Tensors) -> tuple[Tensor, Tensor]:
    """Each member's clipped gradient [P, size] (Mnih et al. 2016, algorithm S3), and metrics [P, 4]."""
    parameters = parameters.detach().requires_grad_()
    _, advantage, target, valid = batch["samples"].unbind(-1)
    value_weight, entropy_weight, limit = batch["settings"].unbind(-1)
    log_probability, entropy, value = networks(parameters, batch)
    means = [
        (term * valid).mean(dim=1) for term in (-log_probability * advantage, (value - target) ** 2, entropy)
    ]
    loss = (means[0] + value_weight * means[1] - entropy_weight * means[2]).sum()
    clipped, norm = clip_norm(torch.autograd.grad(loss, parameters)[0], limit)
    return clipped, torch.stack([*means, norm], dim=1).detach()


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
