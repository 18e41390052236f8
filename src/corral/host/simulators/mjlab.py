"""mjlab. Its own automatic reset loses the final observation, so that is turned off."""

from __future__ import annotations

from typing import Any

from ..batched import vector
from ..envs import build
from . import groups, task_defaults


def make(request: vector.BuildRequest) -> Any:
    registry = request.require("mjlab.tasks.registry", "mjlab.tasks")
    build.require_known(request.task, registry.list_tasks(), "mjlab")
    config, settings = registry.load_env_cfg(request.task), {**request.planned, **request.kwargs}
    device = settings.pop("device", "cuda:0" if request.require("torch").cuda.is_available() else "cpu")
    render_mode = settings.pop("render_mode", None)
    groups.configure(config, request, settings, lambda: config.sim.mujoco.timestep)
    env = request.require("mjlab.envs").ManagerBasedRlEnv(config, device=device, render_mode=render_mode)
    env.task_defaults = task_defaults.of_rsl_rl(registry.load_rl_cfg(request.task))
    return env


class Adapter(groups.Adapter):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.find("cfg").auto_reset = False
        self.autoreset, self.partial_reset = vector.DISABLED, True
        self.warm_up()
