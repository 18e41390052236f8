"""Reads a batched simulator's observations, as arrays or tensors, and checks them."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ...data.spaces import Leaf, pick
from ...data.tensors import copied, is_tensor, like, to_numpy
from ..envs.notices import Notices
from ..envs.values import (
    FIT_THE_SPACE,
    BadValue,
    NonFiniteRows,
    cast,
    is_learnable,
    non_finite_rows,
    whole_number_check,
)


class BatchReader:
    def __init__(
        self, leaves: Sequence[Leaf], notices: Notices, finite: bool, checks_choices: bool = False
    ) -> None:
        """With `finite`, values that a learner cannot take are found and left out."""
        self._leaves = leaves
        self._checks = [whole_number_check(leaf, notices, checks_choices) for leaf in leaves]
        self._has_checks = any(self._checks)
        self._finite = finite

    def read(
        self, observation: Any, shown: Sequence[Any], rows: np.ndarray | None = None, terminated: Any = None
    ) -> tuple[list[Any], NonFiniteRows]:
        """The leaves [all rows, ...], of the same kind as `shown`, and the rows that were not finite.

        Those rows have the values of `shown` instead. Only `rows` are checked, or all if it is None.
        `terminated` [all rows] marks those whose observation is the final one of a terminated episode.
        """
        batch = self.leaves_of(observation, shown)
        if not (self._finite or self._has_checks or is_tensor(shown[0])):
            return batch, {}
        numbers: Any = range(len(shown[0])) if rows is None else rows
        spoiled: NonFiniteRows = {}
        for leaf, values in zip(self._leaves, batch) if self._finite else ():
            checked = values if rows is None else values[rows]
            if not is_learnable(checked):
                spoiled = {**non_finite_rows(leaf.label("observation"), checked, numbers), **spoiled}
        for position, (target, check) in enumerate(zip(shown, self._checks)):
            given = batch[position]
            if spoiled:
                given = copied(given)
                given[list(spoiled)] = _as_dtype_of(given, target[list(spoiled)])
            # Unlike NumPy, torch does not cast when it writes some rows.
            stored = batch[position] = _as_dtype_of(target, given) if check or is_tensor(given) else given
            if check and rows is None:
                check.check(given, stored, numbers, terminated)
            elif check and len(numbers):
                check.check(
                    given[rows], stored[rows], numbers, None if terminated is None else terminated[rows]
                )
        return batch, spoiled

    def leaves_of(self, observation: Any, shown: Sequence[Any]) -> list[Any]:
        """The leaves, of the same kind as `shown`. Only their shapes are checked."""
        return [self._leaf(leaf, observation, target) for leaf, target in zip(self._leaves, shown)]

    def read_each(
        self, observations: Sequence[Any], shown: Sequence[Any], rows: np.ndarray, terminated: Any = None
    ) -> tuple[list[Any], NonFiniteRows]:
        """As `read`, for one observation per row, of which only those in `rows` exist."""
        tree: dict[Any, Any] = {}
        for leaf in self._leaves:
            given = np.stack([to_numpy(pick(observations[row], leaf.path)) for row in rows.tolist()])
            whole = np.zeros((len(observations), *given.shape[1:]), given.dtype)
            whole[rows] = given
            *branches, key = (None, *leaf.path)
            branch = tree
            for name in branches:
                branch = branch.setdefault(name, {})
            branch[key] = whole
        return self.read(tree[None], shown, rows, terminated)

    def _leaf(self, leaf: Leaf, observation: Any, target: Any) -> Any:
        try:
            values = like(target, pick(observation, leaf.path))
        except (LookupError, TypeError, ValueError) as error:
            raise BadValue(
                f"{leaf.label('observation')} does not fit its space ({error!r}). {FIT_THE_SPACE}"
            ) from None
        if values.shape != target.shape:
            found, expected = tuple(values.shape), tuple(target.shape)
            raise BadValue(
                f"{leaf.label('observation')} has shape {found}, but should have {expected}. {FIT_THE_SPACE}"
            )
        return values


def _as_dtype_of(template: Any, values: Any) -> Any:
    return values.to(template.dtype) if is_tensor(values) else cast(values, template.dtype)
