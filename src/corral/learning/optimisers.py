"""Adam (Kingma and Ba 2015) in torch, with nothing shared between members."""

import collections
from typing import NamedTuple

import torch
from torch import Tensor

from corral.config.adam import USUAL_BETAS
from corral.policy.torch.private import fused_adam
from corral.policy.torch.stacked import is_traced

Betas = tuple[float, float]


class Trainable(NamedTuple):
    """Parameters with Adam's averages, [P, size] each. The fields have the names of the learner's arrays."""

    parameters: Tensor
    first_moments: Tensor
    second_moments: Tensor


def adam(
    trainable: Trainable,
    gradient: Tensor,
    step: Tensor,
    rate: Tensor,
    epsilon: float,
    betas: Betas = USUAL_BETAS,
) -> Trainable:
    """One step. `step` [P] counts from 1, and `rate` is [P]."""
    # Each member's numbers come first, so that a compiled step makes one pass over the parameters.
    count = step.double()[:, None]
    root = (1 - betas[1] ** count).sqrt()
    corrected_rate = (rate[:, None] * root / (1 - betas[0] ** count)).float()
    floor = (epsilon * root).float()
    first = trainable.first_moments.lerp(gradient, 1 - betas[0])
    second = trainable.second_moments.lerp(gradient * gradient, 1 - betas[1])
    movement = corrected_rate * first / (second.sqrt() + floor)
    return Trainable(trainable.parameters - movement, first, second)


def adam_in_place(
    trainable: Trainable,
    gradient: Tensor,
    step: Tensor,
    rate: Tensor,
    epsilon: float,
    betas: Betas = USUAL_BETAS,
    *,
    decay: Tensor | None = None,
    moves: Tensor | None = None,
) -> None:
    """The same step, written into `trainable`.

    `decay` [P, size] is each parameter's weight decay, as in AdamW (Loshchilov and Hutter 2019).
    Members for which `moves` [P] is false stay exactly as they are.
    """
    if moves is not None:
        rate = rate * moves
    if decay is not None:
        trainable.parameters.mul_(1 - rate[:, None] * decay)
    if gradient.device.type != "cpu" or is_traced():  # Then the rates cannot be read.
        moved = adam(trainable, gradient, step, rate, epsilon, betas)
        for array, values in zip(trainable, moved, strict=True):
            array.copy_(values if moves is None else torch.where(moves[:, None], values, array))
        return
    # Torch's own kernel makes one pass over the memory where `adam` makes ten, but it takes only one rate.
    members_by_rate = collections.defaultdict(list)
    is_moving = [True] * len(rate) if moves is None else moves.tolist()
    for member, own_rate in enumerate(rate.tolist()):
        if is_moving[member]:
            members_by_rate[own_rate].append(member)
    arrays = (
        trainable.parameters,
        gradient.contiguous(),
        trainable.first_moments,
        trainable.second_moments,
        step.float(),
    )
    rows = [array.unbind() for array in arrays]
    for own_rate, members in members_by_rate.items():
        parameters, gradients, firsts, seconds, steps = (
            [each[member] for member in members] for each in rows
        )
        fused_adam(
            *(parameters, gradients, firsts, seconds, [], steps),
            lr=own_rate,
            beta1=betas[0],
            beta2=betas[1],
            weight_decay=0,
            eps=epsilon,
            amsgrad=False,
            maximize=False,
        )
