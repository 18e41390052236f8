"""Adam (Kingma and Ba 2015) and gradient clipping in torch, with nothing shared between members."""

from typing import NamedTuple

import torch
from torch import Tensor


class Trainable(NamedTuple):
    """Parameters with Adam's averages, [P, size] each. The fields have the names of the learner's arrays."""

    parameters: Tensor
    first_moments: Tensor
    second_moments: Tensor


def adam(trainable: Trainable, gradient: Tensor, step: Tensor, rate: Tensor, epsilon: float) -> Trainable:
    """One step. `step` [P] counts from 1, and `rate` is [P]."""
    first = trainable.first_moments.lerp(gradient, 0.1)
    second = trainable.second_moments.lerp(gradient * gradient, 0.001)
    count = step.double()[:, None]
    root = (1 - 0.999**count).sqrt()
    corrected_rate = (rate[:, None] * root / (1 - 0.9**count)).float()
    movement = corrected_rate * first / (second.sqrt() + (epsilon * root).float())
    return Trainable(trainable.parameters - movement, first, second)


def clip_norm(gradient: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """Each member's gradient [P, size] scaled down to its `limit` [P], and its norm [P] before that."""
    norm = torch.linalg.vector_norm(gradient, dim=1)
    return gradient * (limit / (norm + 1e-6)).clamp(max=1)[:, None], norm
