"""mjlab. It resets ended rows within its step, as under rsl_rl, and Corral looks at them just before."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import numpy as np

from ...data.tensors import loaded_torch
from ..batched import vector
from ..envs import build
from . import env_settings, groups, task_defaults

_OBSERVATION_MEMORIES = ("_group_obs_term_delay_buffer", "_group_obs_term_history_buffer")
"""The earlier values that the observation manager keeps. A reset drops its cache of the latest."""


def make(request: vector.BuildRequest) -> Any:
    registry = request.require("mjlab.tasks.registry", "mjlab.tasks")
    build.require_known(request.task, registry.list_tasks(), "mjlab")
    config, settings = registry.load_env_cfg(request.task), {**request.planned, **request.kwargs}
    if groups.asks_for_play(settings):
        in_training, config = config, registry.load_env_cfg(request.task, play=True)
        config.episode_length_s = in_training.episode_length_s  # Else an episode would never end.
        settings = env_settings.for_play(settings, in_training, config)
    device = settings.pop("device", "cuda:0" if request.require("torch").cuda.is_available() else "cpu")
    render_mode = settings.pop("render_mode", None)
    groups.configure(config, request, settings, lambda: config.sim.mujoco.timestep)
    _require_motions(config, request.task)
    env = request.require("mjlab.envs").ManagerBasedRlEnv(config, device=device, render_mode=render_mode)
    env.task_defaults = task_defaults.of_rsl_rl(registry.load_rl_cfg(request.task), precision="tf32")
    return env


def _require_motions(config: Any, task: str) -> None:
    for name, command in getattr(config, "commands", {}).items():
        if hasattr(command, "motion_file") and not Path(command.motion_file or "").is_file():
            problem = f"{command.motion_file} is no file" if command.motion_file else "it ships none"
            raise build.Refusal(
                f"{task} tracks a recorded motion, but {problem}. Give an .npz file from mjlab's csv_to_npz script "
                f"with --env-kwargs commands.{name}.motion_file=PATH."
            )


class Adapter(groups.Adapter):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        task = self.task
        self.partial_reset = True
        self._is_stepping = False
        # Taking final observations counts on the way in which mjlab 1.6 steps.
        task.cfg.auto_reset &= hasattr(getattr(task, "sim", None), "sense")
        self.autoreset = vector.SAME_STEP if task.cfg.auto_reset else vector.DISABLED
        # A term with a state of its own would be moved on twice.
        if task.cfg.auto_reset and not any(task.observation_manager._group_obs_class_term_cfgs.values()):
            groups.call_before(task, "_reset_idx", self._keep_finals)
        self.warm_up()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if not self.needs_finals:
            getattr(self.task, "extras", {}).pop(groups.FINALS, None)  # The warm-up may have left one.
        self._is_stepping = True
        try:
            return super().step(actions)
        finally:
            self._is_stepping = False

    def reset_rows(self, mask: np.ndarray, options: Any) -> tuple[Any, dict]:
        """mjlab's `reset` adds to the commands' metrics of all rows, as if they had taken a step."""
        commands = getattr(self.task, "command_manager", None)
        tables = [commands.get_term(name).metrics for name in commands.active_terms] if commands else []
        before = [{name: values.clone() for name, values in table.items()} for table in tables]
        result = super().reset_rows(mask, options)
        is_reset = self.on_device(mask.copy())
        for table, kept in zip(tables, before):
            for name, values in kept.items():
                table[name].copy_(table[name].where(is_reset, values))
        return result

    def _keep_finals(self) -> None:
        if self._is_stepping and self.needs_finals:
            self.task.extras[groups.FINALS] = _observed_without_trace(self.task)


def _observed_without_trace(task: Any) -> Any:
    """The observation of the present state. Histories, delays and random numbers go on as if nobody had looked."""
    torch, manager = loaded_torch(), task.observation_manager
    memories = {name: getattr(manager, name) for name in _OBSERVATION_MEMORIES}
    device = torch.device(task.device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        task.sim.forward()
        task.sim.sense()
        vars(manager).update(copy.deepcopy(memories))
        try:
            return manager.compute(update_history=True)
        finally:
            vars(manager).update(memories)
