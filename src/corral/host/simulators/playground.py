"""MuJoCo Playground. Its own automatic reset repeats one first state and loses the final observation."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ..batched import vector
from ..envs import build
from . import jax_envs, task_defaults

_SUITES = ("dm_control_suite", "locomotion", "manipulation")
_STEPS_PER_DRAW = 16
"""Drawing first states for all rows costs as much as a step, so each row keeps one ready for this long."""


def make(request: vector.BuildRequest) -> Any:
    jax_envs.import_jax()
    playground = request.require("mujoco_playground")
    build.require_known(request.task, list(playground.registry.ALL_ENVS), "MuJoCo Playground")
    config = playground.registry.get_default_config(request.task)
    for name in request.kwargs:
        try:
            config[name]
        except (KeyError, TypeError):
            raise build.Refusal(f"env_kwargs has {name!r}, but {request.task} has no such setting.") from None
    config.update_from_flattened_dict({"impl": "jax", **request.kwargs})
    limit = request.limit or config.episode_length // config.action_repeat
    env = Playground(request, playground.registry.load(request.task, config), limit, config.action_repeat)
    suite = next(name for name in _SUITES if request.task in getattr(playground, name).ALL_ENVS)
    with contextlib.suppress(ValueError):  # A task that the user registered has no such configuration.
        trainer = build.import_module(f"mujoco_playground.config.{suite}_params").brax_ppo_config(
            request.task
        )
        env.task_defaults = task_defaults.of_brax(trainer.to_dict(), request.rows)
    return env


class Playground(jax_envs.JaxEnv):
    task_defaults: dict[str, Any]

    def __init__(self, request: vector.BuildRequest, task: Any, limit: int, action_repeat: int) -> None:
        super().__init__(request, limit)
        jax = self._jax
        self._task = task
        self._action_repeat = action_repeat
        self._draw = jax.jit(lambda key: jax.vmap(task.reset)(jax.random.split(key, request.rows)))
        self._step = jax.jit(self._step_and_reset)
        self.episode_length_buf = self._torch.zeros(request.rows, dtype=self._torch.int64, device=self.device)

        spaces = build.import_module("gymnasium.spaces", "gymnasium")
        boxes = jax.tree.map(
            lambda leaf: spaces.Box(-np.inf, np.inf, leaf.shape[1:]), self.start(self.next_key())
        )
        self.single_observation_space = spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
        self.single_action_space = spaces.Box(-1, 1, (task.action_size,))
        self.warm_up()

    def start(self, key: Any) -> Any:
        # A step's state has other weak types than a first one, and each kind would be compiled.
        self._state = self._jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), self._draw(key))
        self._steps = 0
        self.episode_length_buf[:] = 0
        return self._state.obs

    def advance(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if self._steps % _STEPS_PER_DRAW == 0:
            self._first_states = self._draw(self.next_key())
        self._steps += 1
        self.episode_length_buf += 1
        timed_out = self.episode_length_buf >= self.max_episode_steps
        self._state, outcome = self._step(self._state, actions, self.as_array(timed_out), self._first_states)
        observation, reward, terminated, info = self.as_tensors((self._state.obs, *outcome))
        self.episode_length_buf *= ~(terminated | timed_out)
        return observation, reward, terminated, timed_out, info

    def _step_and_reset(self, state: Any, actions: Any, timed_out: Any, first_states: Any) -> Any:
        jax = self._jax
        reward = 0
        for _ in range(self._action_repeat):
            state = jax.vmap(self._task.step)(state, actions)
            reward += state.reward
        terminated = state.done > 0
        ended = terminated | timed_out

        def renewed(first: Any, present: Any) -> Any:
            if present.shape[:1] != ended.shape:  # Warp's contacts are shared by all rows.
                return present
            return jax.numpy.where(ended.reshape(-1, *[1] * (present.ndim - 1)), first, present)

        info = {**state.metrics, "final_obs": state.obs}
        return jax.tree.map(renewed, first_states, state), (reward, terminated, info)
