"""What `torch.distributions` lacks for giving actions in the env's units."""

from typing import Any

import torch
from torch import Tensor

_NEAREST_TO_BOUND = 1 - 1e-6


class SafeTanh(torch.distributions.TanhTransform):
    """Gives an action that lies on its bound, as a teacher's often does, a finite log-probability."""

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.atanh(y.clamp(-_NEAREST_TO_BOUND, _NEAREST_TO_BOUND))


class ShiftedCategorical(torch.distributions.Categorical):
    """For a space whose options do not start at 0. `probs` and `logits` are still by position."""

    def __init__(self, logits: Tensor, start: Tensor) -> None:
        super().__init__(logits=logits, validate_args=False)
        self._start = start

    @property
    def mode(self) -> Tensor:
        return super().mode + self._start

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return super().sample(torch.Size(sample_shape)) + self._start

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value - self._start)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return super().enumerate_support(expand) + self._start
