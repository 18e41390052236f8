"""robosuite, whose `GymWrapper` reports the horizon as a termination."""

from __future__ import annotations

import importlib
from typing import Any

from ..envs import build


def with_horizon_as_limit(env: Any) -> Any:
    if build.library_of(env) != "gymnasium":
        return env
    task = build.layers(env)[-1]

    class HorizonAsLimit(importlib.import_module("gymnasium").Wrapper):  # type: ignore[misc]
        def step(self, action: Any) -> tuple:
            observation, reward, terminated, truncated, info = self.env.step(action)
            is_horizon = bool(terminated) and task.timestep >= task.horizon
            return observation, reward, terminated and not is_horizon, truncated or is_horizon, info

    wrapped = HorizonAsLimit(env)
    wrapped._max_episode_steps = None if task.ignore_done else task.horizon
    return wrapped
