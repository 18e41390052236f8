"""Starts a batched simulator's first episodes at random ages, where its task allows that."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...data.tensors import is_tensor, library_of, like, sent_to
from ..envs import build
from ..infos.packing import UNSCORED
from .layers import Layer, with_numbers

_IN_STEP = {
    "isaaclab": ("FactoryEnv", "AssemblyEnv", "DisassemblyEnv"),
    "isaacgymenvs": ("FactoryBase",),
}
"""By simulator, the base classes of Factory, Forge, AutoMate and IndustReal, whose rows must all end together.

A reset of any row grasps the part again in every row, or all rows go by the age of the first.
"""
_NOT_APART = "random_ages is left out, because this task needs all its envs to end together."


def are_random(simulator: Any, wanted: bool | None) -> bool:
    """Whether this simulator gets them. With nothing `wanted`, as under the task's own trainer."""
    if wanted is False or simulator.find(simulator.ages, None) is None:
        return False
    classes = type(build.layers(simulator.env)[-1]).__mro__
    packages = {one.__module__.partition(".")[0] for one in classes}
    if any(one.__name__ in _IN_STEP.get(package, ()) for one in classes for package in packages):
        if wanted:
            simulator.warnings.append(_NOT_APART)
        return False
    defaults = simulator.find("task_defaults", None) or {}
    return bool(wanted or defaults.get("random_ages", "isaacgymenvs" not in packages))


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
        ended = library_of(terminated).logical_or(terminated, truncated).reshape(-1)
        is_first = sent_to(ended.device, self._is_first) if is_tensor(ended) else self._is_first
        self._is_first = is_first > ended
        return observation, reward, terminated, truncated, with_numbers(info, {UNSCORED: is_first.any()})
