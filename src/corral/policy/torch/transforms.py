"""What `torch.distributions` lacks for giving actions in the env's units."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from corral.data.spaces import CHOICE_KINDS, pick
from corral.policy.actions import Actions

_NEAREST_TO_BOUND = 1 - 1e-6


class DiagonalNormal(torch.distributions.Independent):
    """Independent normals. Knowing the log deviations, it takes fewer operations than torch's own."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self._log_width = log_std + math.log(2 * math.pi) / 2
        self._std = log_std.exp()
        super().__init__(torch.distributions.Normal(mean, self._std, validate_args=False), 1, False)
        if log_std.shape[-1:] != mean.shape[-1:]:
            self._log_width = self._log_width.expand_as(mean)

    def log_prob(self, value: Tensor) -> Tensor:
        unit = (value - self.mean) / self._std
        return -torch.addcmul(self._log_width, unit, unit, value=0.5).sum(-1)

    def entropy(self) -> Tensor:
        return (self._log_width + 0.5).sum(-1).expand(self.batch_shape)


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


class Joint(Distribution):
    """Independent choices and continuous values, whose events are vectors. A sample has them side by side."""

    def __init__(self, choices: Distribution, continuous: Distribution) -> None:
        self.choices = choices
        self.continuous = continuous
        self._widths = [choices.event_shape[0], continuous.event_shape[0]]
        super().__init__(continuous.batch_shape, torch.Size([sum(self._widths)]), validate_args=False)

    @property
    def arg_constraints(self) -> dict:
        return {}

    @property
    def mode(self) -> Tensor:
        return torch.cat([self.choices.mode, self.continuous.mode], dim=-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.cat([self.choices.sample(sample_shape), self.continuous.sample(sample_shape)], dim=-1)

    def log_prob(self, value: Tensor) -> Tensor:
        choices, values = value.split(self._widths, dim=-1)
        return self.choices.log_prob(choices.long()) + self.continuous.log_prob(values)

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.continuous.entropy()


class OverTrees(Distribution):
    """A distribution of flat actions, as one of Dict or Tuple actions. Its samples are dicts or tuples of tensors."""

    def __init__(self, flat: Distribution, actions: Actions, device: torch.device) -> None:
        self.flat = flat
        self._actions = actions
        self._device = device
        super().__init__(flat.batch_shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict:
        return {}

    @property
    def mode(self) -> Any:
        return as_action(self._actions, self.flat.mode)

    def sample(self, sample_shape: Any = ()) -> Any:
        return as_action(self._actions, self.flat.sample(sample_shape))

    def log_prob(self, value: Any) -> Tensor:
        actions = self._actions
        pieces = {}
        for leaf, columns in zip(actions.leaves, actions.columns, strict=True):
            own = torch.as_tensor(pick(value, leaf.path), dtype=torch.float32, device=self._device)
            pieces[columns.start, columns.stop] = own.reshape(*own.shape[: own.ndim - len(leaf.shape)], -1)
        return self.flat.log_prob(torch.cat([pieces[place] for place in sorted(pieces)], dim=-1))

    def entropy(self) -> Tensor:
        return self.flat.entropy()


def as_action(actions: Actions, flat: Tensor) -> Any:
    """Actions [..., width] in the form of the env's, with choices as int64."""
    pairs = zip(actions.leaves, actions.as_leaves(flat), strict=True)
    return actions.as_tree([own.long() if leaf.space["kind"] in CHOICE_KINDS else own for leaf, own in pairs])
