"""Moves observations and actions between single envs and the step arrays."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ...data.shared import Arrays
from ...data.spaces import Description, Leaf, assemble, pick
from ...data.steps import named_leaves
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
from ..progress import ENV, Progress


class NotFinite(Exception):
    """Some envs' observations are not finite."""

    def __init__(self, rows: NonFiniteRows) -> None:
        self.rows = rows


class ObservationWriter:
    """Checks observations, then writes them. Nothing is written unless all are good."""

    def __init__(
        self,
        prefix: str,
        space: Description,
        arrays: Arrays,
        progress: Progress,
        notices: Notices,
        finite: bool,
        checks_choices: bool,
    ) -> None:
        """With `finite`, `write` raises `NotFinite` for values that a learner cannot take."""
        self._leaves = named_leaves(prefix, space)
        self._checks = [whole_number_check(leaf, notices, checks_choices) for leaf in self._leaves.values()]
        self._arrays = arrays
        self._progress = progress
        self._finite = finite
        # Most spaces are one array of floats, and at microseconds per env the walk over a tree would show.
        is_lone = "dtype" in space and np.dtype(space["dtype"]).kind == "f"
        self._lone = arrays[f"{prefix}.0"] if is_lone else None

    def write(self, observations: Sequence[Any], first: int = 0, is_terminal: Any = None) -> dict[str, list]:
        """Write the envs from `first` on. Returns the leaves that must travel by message.

        `is_terminal` is as `WholeNumberCheck.check` takes it.
        """
        if (
            self._lone is not None
            and len(observations) == len(self._lone)
            and self._write_lone(self._lone, observations)
        ):
            return {}
        try:
            batches = [
                _stack(leaf, observations, check is not None)
                for leaf, check in zip(self._leaves.values(), self._checks)
            ]
        except Exception:
            self._blame(observations, first)
            raise
        stop = first + len(observations)
        if self._finite:
            for batch in batches:
                if type(batch) is not list and not is_learnable(batch):
                    raise NotFinite(self._non_finite(batches, range(first, stop)))
        carried = {}
        for name, batch, check in zip(self._leaves, batches, self._checks):
            if check:
                stored = self._arrays[name][first:stop] = cast(batch, self._arrays[name].dtype)
                check.check(batch, stored, range(first, stop), is_terminal)
            elif name in self._arrays:
                self._arrays[name][first:stop] = batch
            else:
                carried[name] = batch
        return carried

    def _write_lone(self, array: np.ndarray, observations: Sequence[Any]) -> bool:
        """The quick way, for good observations of all envs. False leaves it to `write` to find what is wrong."""
        try:
            batch = np.array(observations, array.dtype)
        except Exception:
            return False
        if batch.shape != array.shape or (self._finite and not is_learnable(batch)):
            return False
        array[...] = batch
        return True

    def _non_finite(self, batches: list[Any], rows: range) -> NonFiniteRows:
        found: NonFiniteRows = {}
        for leaf, batch in zip(self._leaves.values(), batches):
            if leaf.dtype != "O" and not is_learnable(batch):
                found = {**non_finite_rows(leaf.label("observation"), batch, rows), **found}
        return found

    def _blame(self, observations: Sequence[Any], first: int) -> None:
        """Find the env and the key that spoiled a batch."""
        for index, observation in enumerate(observations, first):
            self._progress.words[ENV] = index
            for leaf, check in zip(self._leaves.values(), self._checks):
                try:
                    _stack(leaf, [observation], check is not None)
                except BadValue as problem:
                    raise BadValue(f"{leaf.label('observation')} {problem}. {FIT_THE_SPACE}") from None
                except (LookupError, OverflowError, TypeError, ValueError) as error:
                    raise BadValue(
                        f"{leaf.label('observation')} does not fit its space ({error!r}). {FIT_THE_SPACE}"
                    ) from None


def _stack(leaf: Leaf, observations: Sequence[Any], as_given: bool) -> Any:
    """One leaf of these observations. With `as_given`, numbers keep their own dtype, so none is changed."""
    values = [pick(observation, leaf.path) for observation in observations] if leaf.path else observations
    if leaf.dtype == "O":
        return list(values)
    batch = np.array(values, None if as_given else leaf.dtype)
    if as_given and batch.dtype.kind not in "biuf":
        batch = np.array(values, leaf.dtype)
    if batch.shape[1:] != leaf.shape:
        raise BadValue(f"has shape {batch.shape[1:]}, but its space has shape {leaf.shape}")
    return batch


class ActionReader:
    def __init__(self, space: Description, arrays: Arrays) -> None:
        self._space = space
        self._arrays = arrays
        self._names = list(named_leaves("action", space))
        self._is_tree = space["kind"] in ("Dict", "Tuple")

    def read(self, carried: dict[str, list] | None) -> Sequence[Any] | np.ndarray:
        """One action per env. They are copies, because an env may keep its action."""
        if not self._is_tree:
            return carried[self._names[0]] if carried else self._arrays[self._names[0]].copy()
        columns = [
            carried[name] if carried and name in carried else self._arrays[name].copy()
            for name in self._names
        ]
        return [assemble(self._space, iter(values)) for values in zip(*columns)]
