"""A transform for `torch.distributions`."""

import torch
from torch import Tensor

_NEAREST_TO_BOUND = 1 - 1e-6


class SafeTanh(torch.distributions.TanhTransform):
    """Gives an action that lies on its bound, as a teacher's often does, a finite log-probability."""

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.atanh(y.clamp(-_NEAREST_TO_BOUND, _NEAREST_TO_BOUND))
