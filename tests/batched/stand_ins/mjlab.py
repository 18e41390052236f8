"""Stands in for mjlab, which has Isaac Lab's managers, needs no launcher, and can leave its resets to the caller."""

from types import SimpleNamespace

import isaaclab
import isaaclab_tasks
import managers
import torch
from submodules import submodule


class ObservationManager:
    """The group `camera` is a history of two ages. Every computation draws noise, of which it keeps a trace."""

    def __init__(self, env):
        self._env, self.noise = env, []
        self._group_obs_class_term_cfgs, self._group_obs_term_delay_buffer = {"policy": []}, {}
        self._group_obs_term_history_buffer = {"camera": isaaclab.CameraFrameStack(env.num_envs)}

    def compute(self, update_history):
        assert self._env.sensed.equal(self._env.episode_length_buf), "The sensors show an earlier state."
        self.noise.append(float(torch.rand(())))
        return isaaclab.DirectRLEnv._observe(self._env)


class ManagerBasedRlEnv(isaaclab.ManagerBasedRLEnv):
    """It gives no final observations. Its `reset` also adds to the metrics of the rows that it leaves alone."""

    command_class = managers.SummingCommand

    def __init__(self, cfg, device, render_mode=None, **options):
        cfg.sim.dt = cfg.sim.mujoco.timestep
        super().__init__(cfg, render_mode, **options)
        self.observation_manager, self.metrics_manager = (
            ObservationManager(self),
            managers.MetricsManager(self),
        )
        self.sim.sense, self.passes = self._sense, 0

    def reset(self, *, seed=None, env_ids=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self._reset_idx(slice(None) if env_ids is None else env_ids)
        return self._result()[0], self.extras

    def step(self, action):
        assert (self.episode_length_buf < self.max_episode_length).all(), "An ended row was not reset."
        self._walk(action)
        self.metrics_manager.compute()
        if self.cfg.auto_reset and len(ended := (self.timed_out | self.fell).nonzero()[:, 0]):
            self._reset_idx(ended)
        return self._result()

    def _sense(self):
        self.sensed = self.episode_length_buf.clone()
        self.passes += 1

    def _observe(self):
        self.sim.sense()
        return self.observation_manager.compute(update_history=True)

    def _stacked(self, frame):
        return self.observation_manager._group_obs_term_history_buffer["camera"](frame)

    def _running_launch(self):
        return None

    def _reset_idx(self, rows):
        super()._reset_idx(rows)
        self.metrics_manager.reset(rows)


def load_env_cfg(task, play=False):
    config = isaaclab_tasks.task_configuration("Isaac-Managed")
    if play:
        config.play_mode()
        config.episode_length_s = int(1e9)
    config.sim.mujoco, config.auto_reset = SimpleNamespace(timestep=0.05), True
    config.rewards = {name: term for name, term in vars(config.rewards).items() if term}
    config.commands = {"motion": SimpleNamespace(motion_file="")} if "Tracking" in task else {}
    return config


submodule("mjlab.envs", ManagerBasedRlEnv=ManagerBasedRlEnv)
submodule("mjlab.tasks")
submodule(
    "mjlab.tasks.registry",
    list_tasks=lambda: ["Mjlab-Managed", "Mjlab-Tracking"],
    load_env_cfg=load_env_cfg,
    load_rl_cfg=lambda task: None,
)
