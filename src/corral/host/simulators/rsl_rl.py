"""A task that was written for rsl_rl, such as those of Genesis and legged_gym, as a vector env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...data.spaces import CRITIC
from ...data.tensors import is_tensor, loaded_torch, map_leaves, without_gradients
from ..batched import vector
from ..envs import build
from . import logs, task_defaults

_NOT_NUMBERS = ("time_outs", "observations", "episode", logs.LOG)


class VecEnvAsVector:
    """It takes the forms of rsl_rl 1, 2 and 3 onward. Such a task resets an ended row within its step."""

    corral_adapter = "rsl_rl"

    def __init__(self, env: Any) -> None:
        self.env = env
        self.num_envs = int(env.num_envs)
        self.device = env.device
        self.metadata = {"autoreset_mode": "SameStep", "interleave_members": True}
        limit: Any = getattr(env, "max_episode_length", 0)
        self.max_episode_steps = int(limit.max() if is_tensor(limit) else limit) or None
        # The wrappers of Isaac Lab and mjlab give no time-outs on purpose if nothing follows the limit.
        is_finite = getattr(getattr(env, "cfg", None), "is_finite_horizon", False)
        self._time_outs = _TimeOuts(env) if self.max_episode_steps and not is_finite else None
        if runner := getattr(env, "train_cfg", None):
            self.task_defaults = task_defaults.of_rsl_rl(runner)

        spaces = build.import_module("gymnasium.spaces", "gymnasium")

        def space_of(value: Any) -> Any:
            if isinstance(value, Mapping):
                return spaces.Dict({name: space_of(part) for name, part in value.items()})
            if value.dtype == loaded_torch().uint8:
                return spaces.Box(0, 255, tuple(value.shape[1:]), np.uint8)
            return spaces.Box(-np.inf, np.inf, tuple(value.shape[1:]), np.float32)

        with without_gradients():
            self.single_observation_space = self.observation_space = space_of(self.reset()[0])
        self.single_action_space = self.action_space = spaces.Box(-np.inf, np.inf, (int(env.num_actions),))

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        """Such tasks draw from torch's generator, which the host has seeded."""
        env = self.env
        if hasattr(env, "reset"):
            env.reset()
        elif self.max_episode_steps:  # The interface has no reset, so every episode is brought to its end.
            env.episode_length_buf[:] = self.max_episode_steps
            env.step(loaded_torch().zeros(self.num_envs, env.num_actions, device=self.device))
        if self._time_outs:
            self._time_outs.restart()
        given = env.get_observations()
        observation, extras = given if isinstance(given, tuple) else (given, {})
        return _groups(observation, getattr(env, "get_privileged_observations", lambda: None)(), extras), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if self._time_outs:
            self._time_outs.before_step()
        observation, *privileged, reward, done, extras = self.env.step(actions)
        done = done.bool()
        if "time_outs" in extras:
            self._time_outs = None
            # Some tasks leave those of their last reset standing.
            timed_out = done & extras["time_outs"].bool()
        else:
            timed_out = self._time_outs.after_step(done) if self._time_outs else done & False
        info = {key: value for key, value in extras.items() if key not in _NOT_NUMBERS}
        info[logs.LOG] = {**extras.get("episode", {}), **logs.logged(extras)}
        groups = _groups(observation, privileged[0] if privileged else None, extras)
        return groups, reward, done & ~timed_out, timed_out, info

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


class _TimeOuts:
    """Tells from the rows' ages which ends are time limits, for a task that does not say."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._outlasts: Any = False
        """Whether a row has gone on from the last step before the limit. In many tasks that step ends it."""
        self.restart()

    def restart(self) -> None:
        self._ages: Any = 0

    def before_step(self) -> None:
        self._ages = getattr(self._env, "episode_length_buf", self._ages) + 1

    def after_step(self, done: Any) -> Any:
        is_late = self._ages >= self._env.max_episode_length - 1
        self._outlasts = (is_late & ~done).any() | self._outlasts
        timed_out = done & (self._ages >= self._env.max_episode_length - 1 + self._outlasts)
        self._ages = self._ages * ~done
        return timed_out


class Adapter(vector.Adapter):
    """The task names its device, so it needs no trial reset."""


def _groups(observation: Any, privileged: Any, extras: Mapping[str, Any]) -> Any:
    if not is_tensor(observation):
        groups = observation.to_dict() if hasattr(observation, "to_dict") else observation
        return map_leaves(lambda leaf: leaf, groups)  # As new, plain dicts.
    if privileged is None:
        privileged = extras.get("observations", {}).get(CRITIC)
    return observation if privileged is None else {"policy": observation, CRITIC: privileged}
