"""Layers around an adapter, which change what its host sees of the simulator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...data.tensors import map_leaves, to_numpy
from .vector import DISABLED


class Layer:
    """Wraps an adapter or another layer, and hands on all that it does not override."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class ClippedActions(Layer):
    """Clips actions as the task's own trainer does. The policy still learns from what it drew."""

    def __init__(self, inner: Any, limit: float) -> None:
        super().__init__(inner)
        self._limit = limit

    def step(self, actions: Any) -> Any:
        return self._inner.step(actions.clip(-self._limit, self._limit))


class FirstRows(Layer):
    """The first rows of a simulator whose size is fixed, and larger than needed. The others idle."""

    def __init__(self, inner: Any, rows: int) -> None:
        super().__init__(inner)
        self.rows = rows

    def reset(self, seed: int | None, options: Any) -> Any:
        self._ended = np.zeros(self._inner.rows, bool)
        return self._cut(self._inner.reset(seed, options))

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        return self._cut(self._inner.reset_rows(np.pad(mask, (0, self._inner.rows - self.rows)), options))

    def step(self, actions: Any) -> Any:
        whole = self._inner
        if whole.autoreset == DISABLED and self._ended.any():
            whole.reset_rows(self._ended, None)
        repeated = np.arange(whole.rows) % self.rows
        result = whole.step(map_leaves(lambda leaf: leaf[repeated], actions))
        if whole.autoreset == DISABLED:
            self._ended[self.rows :] = (to_numpy(result[2]) | to_numpy(result[3]))[self.rows :]
        return self._cut(result)

    def _cut(self, tree: Any) -> Any:
        size = (self._inner.rows,)
        return map_leaves(lambda x: x[: self.rows] if getattr(x, "shape", ())[:1] == size else x, tree)


class Interleaved(Layer):
    """The host has each member's rows together. In the simulator, row r belongs to member r % members."""

    def __init__(self, inner: Any, members: int) -> None:
        super().__init__(inner)
        self._members = members
        self._envs = inner.rows // members

    def reset(self, seed: int | None, options: Any) -> Any:
        return self._outwards(self._inner.reset(seed, options))

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        return self._outwards(self._inner.reset_rows(self._inwards(mask), options))

    def step(self, actions: Any) -> Any:
        return self._outwards(self.step_in_own_order(actions))

    def step_in_own_order(self, actions: Any) -> Any:
        """The result has the simulator's order, for a caller that copies it anyway."""
        return self._inner.step(self._inwards(actions))

    def own_rows(self) -> np.ndarray:
        """For each of the host's rows, the simulator's."""
        return self._outwards(np.arange(self.rows))

    def call(self, operation: str, name: str, arguments: dict[int, Any]) -> dict[int, Any]:
        hosts_rows = self._inwards(np.arange(self.rows)).tolist()
        own = {row: arguments[outer] for row, outer in enumerate(hosts_rows) if outer in arguments}
        return {hosts_rows[row]: value for row, value in self._inner.call(operation, name, own).items()}

    def _inwards(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: self._transposed(leaf, self._members), tree)

    def _outwards(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: self._transposed(leaf, self._envs), tree)

    def _transposed(self, leaf: Any, groups: int) -> Any:
        """The first row of each of so many groups, then the second of each, and so on."""
        size = self.rows // groups
        if isinstance(leaf, list) and len(leaf) == self.rows:
            return [row for start in range(size) for row in leaf[start::size]]
        if getattr(leaf, "shape", ())[:1] != (self.rows,):
            return leaf
        return leaf.reshape(groups, size, *leaf.shape[1:]).swapaxes(0, 1).reshape(leaf.shape)


def with_numbers(info: Mapping[str, Any], numbers: Mapping[str, Any]) -> dict[str, Any]:
    joined = {**numbers, **info}
    if isinstance(info.get("final_info"), Mapping):
        joined["final_info"] = {**numbers, **info["final_info"]}
    return joined
