"""gymnax. Its step resets an ended episode, and gives the final observation in its info."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..batched import vector
from ..envs import build
from . import jax_envs


def make(request: vector.BuildRequest) -> Any:
    jax_envs.import_jax()
    gymnax = request.require("gymnax")
    build.require_known(request.task, list(gymnax.registered_envs), "gymnax")
    _, usual = gymnax.make(request.task)
    parameter_names = {field.name for field in dataclasses.fields(usual)}
    changes = {key: value for key, value in request.kwargs.items() if key in parameter_names}
    for_task = {key: value for key, value in request.kwargs.items() if key not in parameter_names}
    task, parameters = gymnax.make(request.task, **for_task)
    if request.limit:
        changes["max_steps_in_episode"] = request.limit
    return Gymnax(request, task, parameters.replace(**changes))


class Gymnax(jax_envs.JaxEnv):
    def __init__(self, request: vector.BuildRequest, task: Any, parameters: Any) -> None:
        super().__init__(request, int(parameters.max_steps_in_episode))
        jax = self._jax
        as_space = build.import_module("gymnax.environments.spaces").gymnax_space_to_gym_space
        self.single_observation_space = as_space(task.observation_space(parameters))
        self.single_action_space = as_space(task.action_space(parameters))

        def reset(key: Any) -> Any:
            return jax.vmap(lambda own: task.reset(own, parameters))(jax.random.split(key, request.rows))

        def step(key: Any, state: Any, actions: Any) -> Any:
            key, now = jax.random.split(key)
            step_one = jax.vmap(lambda *own: task.step(*own, parameters))
            return key, step_one(jax.random.split(now, request.rows), state, actions)

        self._reset = jax.jit(reset)
        self._step = jax.jit(step)
        self.warm_up()

    def start(self, key: Any) -> Any:
        observation, self._state = self._reset(key)
        return observation

    def advance(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        self._key, result = self._step(self._key, self._state, actions)
        if len(result) != 6:
            raise build.Refusal(
                "This gymnax does not tell time limits from terminations. Install 1.1 or later."
            )
        observation, self._state, reward, terminated, truncated, info = result
        rest = {key: value for key, value in info.items() if key not in ("terminated", "truncated")}
        return self.as_tensors((observation, reward, terminated, truncated, rest))
