"""Layers around an adapter, which change what its host sees of the simulator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...data.refusal import Refusal
from ...data.tensors import copied, is_tensor, like, map_leaves, sent_to, to_numpy
from ..infos.packing import UNSCORED
from ..simulators import logs
from .vector import DISABLED

_SHARED_SCORE = (
    "rank_by is {!r}, which this simulator logs as one number for all its envs, so it cannot tell members apart. "
    "Rank by return, or by a number that it gives for each env."
)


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
        return self._outwards(self._inner.step(self._inwards(actions)))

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


class RandomAges(Layer):
    """After a reset of all rows, each is some way into its episode. Else they would reach their limit together.

    No episode is scored until all those are over, since only the short ones could have ended by then.
    """

    def __init__(self, inner: Any, limit: int) -> None:
        super().__init__(inner)
        self._limit = limit
        self._steps_left = 0
        """Until every first episode is over."""

    def reset(self, seed: int | None, options: Any) -> Any:
        result = self._inner.reset(seed, options)
        ages = self._inner.find(self._inner.ages)
        ages[:] = like(ages, np.random.default_rng(seed).integers(self._limit, size=len(ages)))
        self._is_first: Any = np.ones(len(ages), bool)
        self._steps_left = self._limit + 1
        return result

    def step(self, actions: Any) -> Any:
        result = self._inner.step(actions)
        if not self._steps_left:
            return result
        observation, reward, terminated, truncated, info = result
        self._steps_left -= 1
        ended = (terminated != 0) | (truncated != 0)
        is_first = sent_to(ended.device, self._is_first) if is_tensor(ended) else self._is_first
        self._is_first = is_first & ~ended.reshape(-1)
        unscored = is_first | is_first.any()
        return observation, reward, terminated, truncated, _with_numbers(info, {UNSCORED: unscored})


class WithLogs(Layer):
    """What the simulator logs becomes numbers of its info: for each row where it can, and else for all."""

    def __init__(self, inner: Any, ranked_by: str | None) -> None:
        """`ranked_by` is the key by which several members are compared."""
        super().__init__(inner)
        self._ranked_by = ranked_by
        self._at_reset: dict[str, Any] = {}
        self._logged_at_reset: dict[str, Any] = {}
        self._task = logs.task_with_managers(inner.env)
        if self._task is not None and inner.autoreset != DISABLED:
            self._note_before_resets(self._task)

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        observation, info = self._inner.reset_rows(mask, options)
        self._logged_at_reset = logs.logged(info)
        return observation, info

    def step(self, actions: Any) -> Any:
        result = self._inner.step(actions)
        observation, reward, terminated, truncated, info = result
        is_before_reset = self._task is not None and self._inner.autoreset == DISABLED
        by_row = logs.by_row(self._task) if is_before_reset else self._at_reset
        numbers = {**self._logged_at_reset, **logs.logged(info), **by_row}
        if not numbers:
            return result
        if self._ranked_by in numbers and getattr(numbers[self._ranked_by], "shape", ()) != (self.rows,):
            raise Refusal(_SHARED_SCORE.format(self._ranked_by))
        rest = {key: value for key, value in info.items() if key != logs.LOG}
        return observation, reward, terminated, truncated, _with_numbers(rest, numbers)

    def _note_before_resets(self, task: Any) -> None:
        reset = task._reset_idx

        def note_and_reset(*arguments: Any, **keywords: Any) -> Any:
            self._at_reset = {name: copied(values) for name, values in logs.by_row(task).items()}
            return reset(*arguments, **keywords)

        task._reset_idx = note_and_reset


def _with_numbers(info: Mapping[str, Any], numbers: Mapping[str, Any]) -> dict[str, Any]:
    joined = {**numbers, **info}
    if isinstance(info.get("final_info"), Mapping):
        joined["final_info"] = {**numbers, **info["final_info"]}
    return joined
