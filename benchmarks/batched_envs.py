"""Batched simulators for `batched.py`. They run on any Python from 3.8 on."""

from __future__ import annotations

from typing import Any

import numpy as np

try:
    from gymnasium import spaces
except ImportError:
    from gym import spaces


class Pendulums:
    """The task of Pendulum-v1, for many pendulums at once."""

    single_observation_space = spaces.Box(-8, 8, (3,), np.float32)
    single_action_space = spaces.Box(-2, 2, (1,), np.float32)
    max_episode_steps = 200

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": "SameStep"}
        self._random = np.random.default_rng()

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self._random = self._random if seed is None else np.random.default_rng(seed)
        self._angle, self._speed = self._random.uniform(-1, 1, (2, self.num_envs)) * [[np.pi], [1]]
        self._age = 0
        return self._observe(), {}

    def step(self, actions: np.ndarray) -> tuple:
        torque, lean = actions[:, 0], np.arccos(np.cos(self._angle))
        reward = -(lean**2) - self._speed**2 / 10 - torque**2 / 1000
        self._speed = np.clip(self._speed + 0.75 * np.sin(self._angle) + 0.15 * torque, -8, 8)
        self._angle, self._age = self._angle + self._speed / 20, self._age + 1
        timed_out, info = np.full(self.num_envs, self._age == self.max_episode_steps), {}
        if timed_out[0]:
            info["final_obs"] = self._observe()
            self.reset()
        return self._observe(), reward, np.zeros_like(timed_out), timed_out, info

    def _observe(self) -> np.ndarray:
        return np.stack([np.cos(self._angle), np.sin(self._angle), self._speed], axis=1).astype(np.float32)


class Still:
    """It does no work, so all the time of a step is the crossing."""

    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs: int, shape: list[int], dtype: str) -> None:
        self.num_envs, self.single_observation_space = num_envs, spaces.Box(0, 255, tuple(shape), dtype)
        self._observations, self._flags = np.ones((num_envs, *shape), dtype), np.zeros(num_envs, bool)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        return self._observations, {}

    def step(self, actions: np.ndarray) -> tuple:
        return self._observations, actions, self._flags, self._flags, {}
