"""Adam (Kingma and Ba 2015) and gradient clipping in torch, with nothing shared between members."""

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def adam(
    parameters: Tensor,
    first: Tensor,
    second: Tensor,
    gradient: Tensor,
    step: Tensor,
    rate: Tensor,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """New parameters and moments, all [P, size]. `step` [P] counts from 1, and `rate` is [P]."""
    first, second = first.lerp(gradient, 0.1), second.lerp(gradient * gradient, 0.001)
    count = step.double()[:, None]
    root = (1 - 0.999**count).sqrt()
    corrected_rate = (rate[:, None] * root / (1 - 0.9**count)).float()
    return parameters - corrected_rate * first / (second.sqrt() + (epsilon * root).float()), first, second


def clip_norm(gradient: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """Each member's gradient [P, size] scaled down to its `limit` [P], and its norm [P] before that."""
    norm = torch.linalg.vector_norm(gradient, dim=1)
    return gradient * (limit / (norm + 1e-6)).clamp(max=1)[:, None], norm
