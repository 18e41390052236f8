"""`shaping.TERM` for a task with a reward manager: each row's own factor on the weight of that term.

The manager has one weight for all rows, which a curriculum may change. That is left alone, and so are the manager's
sums, which therefore compare members at the task's own weights. Only the reward that it returns is corrected.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...data.tensors import sent_to
from ..envs import build

METHOD = "set_reward_shaping"


def reward_terms(env: Any) -> dict[str, float] | None:
    """Each term's present weight. None if the env shapes its reward itself, or has no manager that shows its terms."""
    layers = build.layers(env)
    manager: Any = getattr(layers[-1], "reward_manager", None)
    if any(hasattr(layer, METHOD) for layer in layers) or not hasattr(manager, "_step_reward"):
        return None
    return {name: float(manager.get_term_cfg(name).weight) for name in manager.active_terms}


def set_factors(env: Any, rows: list[dict[str, float]]) -> None:
    """For an env that has `reward_terms`, whichever interface its wrappers give it."""
    manager = build.layers(env)[-1].reward_manager
    if not isinstance(manager.compute, _ShapedReward):
        manager.compute = _ShapedReward(manager)
    manager.compute.set_factors(rows)


class _ShapedReward:
    """Takes the place of a reward manager's `compute`."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._compute = manager.compute
        self._excess = manager._step_reward.new_zeros(manager._step_reward.shape)
        """[rows, terms] each factor, less 1."""

    def set_factors(self, rows: list[dict[str, float]]) -> None:
        factors = np.array([[own.get(name, 1) for name in self._manager.active_terms] for own in rows])
        self._excess.copy_(sent_to(self._excess.device, np.resize(factors - 1, self._excess.shape)))

    def __call__(self, dt: float) -> Any:
        """The manager's `_step_reward` [rows, terms] has the weighted terms, before they are multiplied by `dt`."""
        manager, reward = self._manager, self._compute(dt)
        scale = dt if getattr(manager, "_scale_by_dt", True) else 1
        reward[:, None, None].baddbmm_(manager._step_reward[:, None], self._excess[..., None], alpha=scale)
        return reward
