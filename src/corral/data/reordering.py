"""What a mirror does to a vector, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .tensors import like


class Reordering(NamedTuple):
    """Entry i of a vector's image is its entry `source[i]`, times `sign[i]`, plus `offset[i]`. Each is [width]."""

    source: Any
    sign: Any
    offset: Any

    def __call__(self, values: Any) -> Any:
        """The images of vectors [..., width]."""
        return values[..., self.source] * self.sign + self.offset

    def like(self, template: Any) -> Reordering:
        """For arrays, or for tensors on the template's device."""
        return Reordering(*(like(template, part) for part in self))

    @classmethod
    def of(cls, source: Any, sign: Any = 1, offset: Any = 0) -> Reordering:
        shape = np.shape(source)
        factors = (np.broadcast_to(part, shape).astype(np.float32) for part in (sign, offset))
        return cls(np.asarray(source, np.int64), *factors)


@dataclass(frozen=True)
class TabulatedMirror:
    """A symmetry function for torch tensors, as what it does to each flattened array."""

    observation: dict[tuple, Reordering]
    """By each leaf's path."""
    action: Reordering

    def __call__(self, observation: Any, action: Any) -> tuple[Any, Any]:
        return self._of_tree(observation, ()), _of_array(self.action, action)

    def _of_tree(self, tree: Any, path: tuple) -> Any:
        if isinstance(tree, dict):
            return {key: self._of_tree(part, (*path, key)) for key, part in tree.items()}
        return _of_array(self.observation[path], tree)


def _of_array(reordering: Reordering, values: Any) -> Any:
    return reordering.like(values)(values.flatten(1)).reshape(values.shape)
