"""ManiSkill 3: tensors with a batch axis even for one env, and no automatic reset."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import build
from . import vector


def make(order: vector.Order) -> Any:
    gymnasium = order.require("gymnasium", "mani_skill.envs")
    build.require_known(order.task, list(gymnasium.registry), "ManiSkill")
    kwargs = {**order.planned, **order.limit_argument, **order.kwargs}
    if order.rows > 1 and kwargs.get("sim_backend") in ("cpu", "physx_cpu"):
        raise build.Refusal(
            f"ManiSkill's CPU physics runs one env per process, not {order.rows}. "
            "Set workers to the number of envs, or use a GPU."
        )
    return gymnasium.make(order.task, num_envs=order.rows, **kwargs)


class Adapter(vector.Adapter):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # Only a factory can have put ManiSkillVectorEnv around it.
        self.autoreset = vector.SAME_STEP if self.find("auto_reset", False) else vector.DISABLED
        self.partial_reset = True

    def time_limit(self) -> int | None:
        return build.time_limit(vars(self.env).get("_env", self.env))

    def reset_rows(self, mask: np.ndarray, options: Any) -> tuple[Any, dict]:
        # With one env ManiSkill may rebuild the scene at a reset. With several it refuses to do so for some.
        partial = {} if mask.all() else {"env_idx": self.on_device(np.flatnonzero(mask))}
        return self.env.reset(options={**(options or {}), **partial})
