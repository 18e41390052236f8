"""ManiSkill 3: tensors with a batch axis even for one env, and no automatic reset."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...data.tensors import library_of
from ..batched import vector
from ..envs import build
from . import task_defaults


def make(request: vector.BuildRequest) -> Any:
    gymnasium = request.require("gymnasium", "mani_skill.envs")
    build.require_known(request.task, list(gymnasium.registry), "ManiSkill")
    kwargs = {**request.planned, **request.limit_argument, **request.kwargs}
    if request.rows > 1 and kwargs.get("sim_backend") in ("cpu", "physx_cpu"):
        raise build.Refusal(
            f"ManiSkill's CPU physics runs one env per process, not {request.rows}. "
            "Set workers to the number of envs, or use a GPU."
        )
    return gymnasium.make(request.task, num_envs=request.rows, **kwargs)


class Adapter(vector.Adapter):
    rebuilds_at_seed = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # Only a factory can have put ManiSkillVectorEnv around it.
        self.autoreset = vector.SAME_STEP if self.find("auto_reset", False) else vector.DISABLED
        self.partial_reset = True
        self._has_limit = self.time_limit() is not None
        self._succeeded: Any = None
        """[rows] whether the running episode has had a success."""
        registered = build.import_module("mani_skill.utils.registration").REGISTERED_ENVS
        spec = registered.get(getattr(self.find("spec", None), "id", None))
        if spec and not self.find("task_defaults", None):
            env.task_defaults = task_defaults.of_maniskill(spec.uid, spec.max_episode_steps)

    def time_limit(self) -> int | None:
        return build.time_limit(vars(self.env).get("_env", self.env))

    def reset(self, seed: int | None, options: Any) -> tuple[Any, dict]:
        """ManiSkill builds its scenes from fixed seeds, and draws other objects only when it is reconfigured."""
        self._succeeded = None
        return super().reset(seed, options if seed is None else {"reconfigure": True, **(options or {})})

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        """For a learner, a success does not terminate the episode, as it does in ManiSkill.

        That would forfeit all later rewards, so the policy would learn to stop just short of it.
        """
        observation, reward, terminated, truncated, info = super().step(actions)
        outcome = info.get("final_info", info)
        if not self.is_for_learner or "success" not in outcome:
            return observation, reward, terminated, truncated, info
        by_success = terminated & outcome["success"].bool()
        if "fail" in outcome:
            by_success = by_success & ~outcome["fail"].bool()
        if self.autoreset == vector.SAME_STEP or not self._has_limit:  # It cannot go on, but has a value.
            return observation, reward, terminated & ~by_success, truncated | by_success, info
        before = library_of(by_success).zeros_like(by_success) if self._succeeded is None else self._succeeded
        self._succeeded = before | outcome["success"].bool()
        return (
            observation,
            reward,
            terminated & ~by_success,
            truncated,
            {**info, "success_once": self._succeeded},
        )

    def reset_rows(self, mask: np.ndarray, options: Any) -> tuple[Any, dict]:
        # With one env ManiSkill may rebuild the scene at a reset. With several it refuses to do so for some.
        partial = {} if mask.all() else {"env_idx": self.on_device(np.flatnonzero(mask))}
        if self._succeeded is not None:
            self._succeeded = self._succeeded & ~self.on_device(mask)
        return self.env.reset(options={**(options or {}), **partial})
