"""Habitat: single envs on old `gym`, one per process, whose `done` hides the time limit."""

from __future__ import annotations

from typing import Any

from ...data.tensors import is_tensor, map_leaves, to_numpy
from .old_gym import OldGymEnv

_DEVICE = "habitat.simulator.habitat_sim_v0.gpu_device_id"


def placed(kwargs: dict[str, Any], planned: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a registered Habitat id, with the plan's GPU unless they name one."""
    overrides = list(kwargs.get("override_options") or [])
    if not planned or any(_DEVICE in override for override in overrides):
        return kwargs
    return {**kwargs, "override_options": [*overrides, f"{_DEVICE}={planned['gpu_device_id']}"]}


class HabitatEnv(OldGymEnv):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._max_episode_steps = self._inner.habitat_env._max_episode_steps

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        observation, info = super().reset(seed, options)
        return _in_host_memory(observation), info

    def step(self, action: Any) -> tuple:
        observation, reward, terminated, truncated, info = super().step(action)
        task, core = self._inner, self._inner.habitat_env
        if terminated and core._past_limit() and core.task.is_episode_active:
            terminated = bool(getattr(task, "_end_on_success", False) and task._episode_success())
            truncated = not terminated
        return _in_host_memory(observation), reward, terminated, truncated, info


def _in_host_memory(observation: Any) -> Any:
    """With `gpu_gpu`, cameras give CUDA tensors."""
    return map_leaves(lambda leaf: to_numpy(leaf) if is_tensor(leaf) else leaf, observation)
