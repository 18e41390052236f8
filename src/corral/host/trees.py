"""Moves observations and actions between single envs and the step arrays."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from .progress import ENV, Progress
from .shared import Arrays
from .spaces import Description, Leaf, assemble, pick
from .steps import named_leaves

FLOAT32_MAX = float(np.finfo(np.float32).max)


class BadValue(Exception):
    """An env returned something that its space or the learner cannot hold."""


def is_learnable(values: np.ndarray) -> bool:
    """Finite, also as float32, which is what networks compute in."""
    if values.dtype.kind != "f" or float(np.vdot(values, values)) <= FLOAT32_MAX:  # The quick, usual way out.
        return True
    return float(np.abs(values).max()) <= FLOAT32_MAX


class ObservationWriter:
    """Checks observations, then writes them. Nothing is written unless all are good."""

    def __init__(
        self, prefix: str, space: Description, arrays: Arrays, progress: Progress, finite: bool
    ) -> None:
        self._leaves = named_leaves(prefix, space)
        self._arrays, self._progress, self._finite = arrays, progress, finite

    def write(self, observations: Sequence[Any], first: int = 0) -> dict[str, list]:
        """Write the envs from `first` on. Returns the leaves that must travel by message."""
        try:
            batches = [self._stack(leaf, observations) for leaf in self._leaves.values()]
        except Exception:
            self._blame(observations, first)
            raise
        carried = {}
        for name, batch in zip(self._leaves, batches):
            if name in self._arrays:
                self._arrays[name][first : first + len(batch)] = batch
            else:
                carried[name] = batch
        return carried

    def _stack(self, leaf: Leaf, observations: Sequence[Any]) -> Any:
        values = [pick(observation, leaf.path) for observation in observations] if leaf.path else observations
        if leaf.dtype == "O":
            return list(values)
        batch = np.array(values, leaf.dtype)
        if batch.shape[1:] != leaf.shape:
            raise BadValue(f"has shape {batch.shape[1:]}, but its space has shape {leaf.shape}")
        if self._finite and not is_learnable(batch):
            raise BadValue("is not finite")
        return batch

    def _blame(self, observations: Sequence[Any], first: int) -> None:
        """Find the env and the key that spoiled a batch."""
        for index, observation in enumerate(observations, first):
            self._progress.words[ENV] = index
            for leaf in self._leaves.values():
                try:
                    self._stack(leaf, [observation])
                except BadValue as problem:
                    raise BadValue(f"{leaf.label('observation')} {problem}") from None
                except (LookupError, TypeError, ValueError) as error:
                    raise BadValue(
                        f"{leaf.label('observation')} does not fit its space ({error!r})"
                    ) from None


class ActionReader:
    def __init__(self, space: Description, arrays: Arrays) -> None:
        self._space, self._arrays = space, arrays
        self._names = list(named_leaves("action", space))

    def read(self, carried: dict[str, list] | None) -> list[Any]:
        """One action per env. They are copies, because an env may keep its action."""
        columns = [
            carried[name] if carried and name in carried else list(self._arrays[name].copy())
            for name in self._names
        ]
        if self._space["kind"] not in ("Dict", "Tuple"):
            return columns[0]
        return [assemble(self._space, iter(values)) for values in zip(*columns)]
