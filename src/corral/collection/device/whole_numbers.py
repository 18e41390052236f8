"""Checks the integer leaves of observations on their device, without waiting for it in every step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corral.collection.device.judging import Given
from corral.data.spaces import Leaf
from corral.data.tensors import torch_dtype
from corral.host.batched.vector import SAME_STEP
from corral.host.envs.notices import Notices
from corral.host.envs.values import whole_number_check


class DeferredChecks:
    """Keeps each value that does not fit its space, until `conclude` refuses it."""

    def __init__(self, leaves: Sequence[Leaf], notices: Notices) -> None:
        checks = {position: whole_number_check(leaf, notices) for position, leaf in enumerate(leaves)}
        self._checks = {position: check for position, check in checks.items() if check}
        self._dtypes = [torch_dtype(leaf.dtype) for leaf in leaves]
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}
        """By a leaf's position: where a value did not fit, and that value."""

    def __bool__(self) -> bool:
        return bool(self._checks)

    def note_step(self, given: Given, autoreset: str, order: Tensor | None) -> None:
        self.note(given.observations, None, None if autoreset == SAME_STEP else given.terminated, order)
        if given.finals:
            self.note(given.finals, given.terminated.logical_or(given.truncated), given.terminated, order)

    def note(
        self,
        leaves: Sequence[Tensor],
        is_given: Tensor | None,
        is_terminal: Tensor | None,
        order: Tensor | None = None,
    ) -> None:
        """`is_given` [rows] says which rows hold an observation, if not all do. `order` sorts them into the host's."""
        for position, check in self._checks.items():
            given = leaves[position]
            is_wrong = check.misfits(given, given.to(self._dtypes[position]), is_terminal)
            if is_wrong is None:
                continue
            if is_given is not None:
                is_wrong = is_wrong & is_given.reshape(-1, *[1] * (given.ndim - 1))
            if order is not None:
                is_wrong, given = is_wrong[order], given[order]
            was_wrong, kept = self._kept.get(position, (is_wrong, given))
            self._kept[position] = (was_wrong | is_wrong, torch.where(is_wrong, given, kept))

    def conclude(self) -> None:
        kept, self._kept = self._kept, {}
        for position, (is_wrong, given) in kept.items():
            self._checks[position].refuse_any(is_wrong, given, range(len(given)))
