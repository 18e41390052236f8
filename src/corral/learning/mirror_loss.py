"""How far a policy is from acting on a mirror image as the mirror says. The kernel has the same loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.data.reordering import Reordering
from corral.learning.mirror import Mirror
from corral.policy.actions import Actions
from corral.policy.torch.transforms import Joint


class MirroredPairs:
    """Reads a minibatch in which each sequence that was played is followed by its image in each mirror."""

    def __init__(self, mirrors: Sequence[Mirror], actions: Actions, sequence_steps: int, device: str) -> None:
        self._actions = actions
        self._steps = sequence_steps
        self._copies = 1 + len(mirrors)
        each = [Reordering.of(np.arange(actions.options + actions.continuous))]
        each += [mirror.actions.outputs for mirror in mirrors]
        self._outputs = Reordering(
            *(torch.as_tensor(np.stack(part), device=device) for part in zip(*each, strict=True))
        )
        """[copies, outputs] each."""
        is_option = np.arange(max(actions.categories, default=0)) < np.array(actions.categories)[:, None]
        self._options = torch.as_tensor(np.flatnonzero(is_option), device=device)
        """Where they lie among a distribution's logits, which are padded to the largest choice."""

    def of_played(self, term: Tensor) -> Tensor:
        """A term [..., B] whose mean is that of the given one over the samples that were played."""
        return torch.where(self._copy_numbers(term) == 0, self._copies * term, 0)

    def errors(self, distribution: Any, valid: Tensor) -> Tensor:
        """[..., B] whose mean is the loss: that over images and an action's columns, of a choice's KL or a mean's
        squared error.

        What the policy does in the observation that it really met is held still, and is the image's target.
        """
        copy = self._copy_numbers(valid)
        originals = torch.arange(len(copy), device=valid.device) - copy * self._steps
        outputs = self._outputs_of(distribution, valid.ndim)
        source, sign, offset = (part[copy] for part in self._outputs)
        wanted = (
            outputs.detach().index_select(-2, originals).gather(-1, source.expand_as(outputs)) * sign + offset
        )
        options, error = self._actions.options, outputs - wanted
        kl = -(wanted[..., :options].exp() * error[..., :options]).sum(dim=-1)
        total = (kl + error[..., options:].square().sum(dim=-1)) * valid * (copy > 0)
        return total * self._copies / ((self._copies - 1) * self._actions.width)

    def _copy_numbers(self, term: Tensor) -> Tensor:
        """[B] 0 for a sample that was played, and else the number of its mirror."""
        return torch.arange(term.shape[-1], device=term.device) // self._steps % self._copies

    def _outputs_of(self, distribution: Any, batch_axes: int) -> Tensor:
        """[..., B, outputs] the log-probability of each option, and then each mean."""
        pieces = []
        is_mixed = isinstance(distribution, Joint)
        for part in (distribution.choices, distribution.continuous) if is_mixed else [distribution]:
            while hasattr(part, "base_dist"):
                part = part.base_dist
            is_choice = isinstance(part, torch.distributions.Categorical)
            pieces.append(
                part.logits.flatten(batch_axes).index_select(-1, self._options) if is_choice else part.loc
            )
        return torch.cat(pieces, dim=-1)
