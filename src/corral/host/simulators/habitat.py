"""Habitat: single envs on old `gym`, one per process, whose `done` hides the time limit."""

from __future__ import annotations

import json
import sys
from typing import Any

from ...data.tensors import is_tensor, map_leaves, to_numpy
from ..envs import build, generators
from .old_gym import OldGymEnv

_DEVICE = "habitat.simulator.habitat_sim_v0.gpu_device_id"
_SEED = "habitat.seed"
_SCENES = "habitat.dataset.content_scenes"
_ALL_SCENES = "*"
_FIRST_EVALUATION_SEED = 1 << 30
"""Past the number of any env that trains."""


def placed(kwargs: dict[str, Any], planned: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a registered Habitat id, with the plan's GPU unless they name one."""
    overrides = list(kwargs.get("override_options") or [])
    if not planned or any(_DEVICE in override for override in overrides):
        return kwargs
    return {**kwargs, "override_options": [*overrides, f"{_DEVICE}={planned['gpu_device_id']}"]}


def with_own_episodes(
    source: str, kwargs: dict[str, Any], placement: dict[str, Any], env_index: int
) -> dict[str, Any]:
    """The arguments of a registered Habitat id, with this env's seed and scenes unless they name those.

    Habitat orders its episodes once, by `habitat.seed`, so envs that share it play the same ones.
    """
    arguments = {**_registered_arguments(source), **kwargs}
    if not _is_habitats_own(source) or "cfg_file_path" not in arguments:
        return kwargs
    overrides = list(arguments.get("override_options") or [])
    named = {override.partition("=")[0].strip("+~ ") for override in overrides}
    habitat = build.import_module("habitat")
    config = habitat.get_config(arguments["cfg_file_path"], overrides=list(overrides)).habitat

    shares = placement["learning"].get("member_rows") or placement["envs"]
    share = env_index % shares
    if _SEED not in named:
        # Evaluation's envs are numbered after training's. There every member gets the same episodes.
        number = _FIRST_EVALUATION_SEED + share if env_index >= placement["envs"] else env_index
        seed = generators.own_seed(placement, number)
        overrides.append(f"{_SEED}={config.seed + env_index if seed is None else seed}")
    if _SCENES not in named and shares > 1 and config.dataset.type:
        scenes = _scenes(habitat, config.dataset)
        if len(scenes) >= shares:
            overrides.append(f"{_SCENES}={json.dumps(scenes[share::shares], ensure_ascii=False)}")
    return {**kwargs, "override_options": overrides}


def _spec(source: str) -> Any:
    """The id's entry in old `gym`, if it is there."""
    gym = sys.modules.get("gym")
    specs = gym.envs.registry if gym else {}
    return getattr(specs, "env_specs", specs).get(source.rpartition(":")[2])


def _registered_arguments(source: str) -> dict[str, Any]:
    return getattr(_spec(source), "kwargs", None) or {}


def _is_habitats_own(source: str) -> bool:
    """Whether Habitat's factory builds it. Another may take no overrides."""
    return str(getattr(_spec(source), "entry_point", "")).startswith("habitat.gym")


def _scenes(habitat: Any, dataset_config: Any) -> list[str]:
    """Sorted, so that all workers divide them alike."""
    scenes = list(dataset_config.content_scenes)
    if _ALL_SCENES in scenes:
        scenes = habitat.make_dataset(dataset_config.type).get_scenes_to_load(dataset_config)
    return sorted(set(scenes))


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
