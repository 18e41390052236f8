"""EnvPool. It answers a partial reset with those rows alone, and takes its seed only when it is built."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...data.tensors import map_leaves
from ..batched import vector
from ..envs import build


def make(request: vector.BuildRequest) -> Any:
    envpool = request.require("envpool")
    build.require_known(request.task, envpool.list_all_envs(), "EnvPool")
    return envpool.make_gymnasium(
        request.task, num_envs=request.rows, **request.limit_argument, **request.kwargs
    )


class Adapter(vector.Adapter):
    def __init__(self, env: Any) -> None:
        _complete(build.layers(env)[-1])
        super().__init__(env)
        if env.is_async:
            raise build.Refusal("This EnvPool steps only some of its envs at a time. Leave batch_size out.")
        self.partial_reset = True

    def time_limit(self) -> int | None:
        limit = self.env.config["max_episode_steps"]
        return limit if limit < np.iinfo(np.int32).max else None

    def reset(self, seed: int | None, options: Any) -> tuple[Any, dict]:
        if seed is not None:
            old = self.env
            self.env = type(old)(type(old.spec)(old.spec.config._replace(seed=seed % 2**30)))
            vars(self.env).update({name: value for name, value in vars(old).items() if "_render" in name})
            _complete(self.env)
            old.close()
        return self.reset_rows(np.ones(self.rows, bool), options)

    def reset_rows(self, mask: np.ndarray, options: Any) -> tuple[Any, dict]:
        observation, info = self.env.reset(np.flatnonzero(mask).astype(np.int32))
        places = np.zeros(self.rows, int)
        places[info["env_id"]] = np.arange(len(info["env_id"]))
        return map_leaves(lambda leaf: leaf[places], (observation, _without_ids(info)))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observation, reward, terminated, truncated, info = self.env.step(actions)
        return observation, reward, terminated, truncated, _without_ids(info)


def _complete(pool: Any) -> None:
    """Older versions lack these attributes."""
    if not hasattr(pool, "num_envs"):
        pool.num_envs = pool.config["num_envs"]
    if not hasattr(pool, "single_action_space"):
        pool.single_observation_space = pool.observation_space
        pool.single_action_space = pool.action_space


def _without_ids(info: dict) -> dict:
    return {key: value for key, value in info.items() if key not in ("env_id", "players")}
