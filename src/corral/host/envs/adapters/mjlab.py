"""mjlab. Its own automatic reset loses the final observation, so that is turned off."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import build
from . import groups, vector


def make(order: vector.Order) -> Any:
    registry = order.require("mjlab.tasks.registry", "mjlab.tasks")
    build.require_known(order.task, registry.list_tasks(), "mjlab")
    config, settings = registry.load_env_cfg(order.task), {**order.planned, **order.kwargs}
    device = settings.pop("device", "cuda:0" if order.require("torch").cuda.is_available() else "cpu")
    render_mode = settings.pop("render_mode", None)
    groups.configure(config, order, config.sim.mujoco.timestep * config.decimation, settings)
    return order.require("mjlab.envs").ManagerBasedRlEnv(config, device=device, render_mode=render_mode)


class Adapter(groups.Adapter):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.find("cfg").auto_reset = False
        self.autoreset, self.partial_reset = vector.DISABLED, True
        # Warp compiles its kernels on first use. That takes minutes, which only `start_timeout_s` allows.
        self.reset(None, None)
        self.step(np.zeros((self.rows, *self.find("single_action_space").shape), np.float32))
