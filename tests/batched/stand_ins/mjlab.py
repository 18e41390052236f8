"""Stands in for mjlab, which has Isaac Lab's managers, needs no launcher, and can leave its resets to the caller."""

from types import SimpleNamespace

import isaaclab
import isaaclab_tasks
from submodules import submodule


class ManagerBasedRlEnv(isaaclab.ManagerBasedRLEnv):
    def __init__(self, cfg, device, render_mode=None):
        cfg.sim.dt = cfg.sim.mujoco.timestep
        super().__init__(cfg, render_mode)

    def step(self, action):
        assert not self.cfg.auto_reset and not self.timed_out.any()
        self._walk(action)
        observation, reward, terminated, truncated, info = self._result()
        return observation, reward, terminated, truncated.clone(), info

    def _running_launch(self):
        return None

    def _reset_idx(self, rows):
        super()._reset_idx(rows)
        self.timed_out[rows] = False


def load_env_cfg(task):
    config = isaaclab_tasks.task_configuration("Isaac-Managed")
    config.sim.mujoco, config.auto_reset = SimpleNamespace(timestep=0.05), True
    return config


submodule("mjlab.envs", ManagerBasedRlEnv=ManagerBasedRlEnv)
submodule("mjlab.tasks")
submodule(
    "mjlab.tasks.registry",
    list_tasks=lambda: ["Mjlab-Managed"],
    load_env_cfg=load_env_cfg,
    load_rl_cfg=lambda task: None,
)
