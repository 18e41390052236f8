"""Envs written for `gym`, whose API changed several times before it became Gymnasium's."""

from __future__ import annotations

import inspect
from typing import Any

from ..single.returns import as_reset_result, as_step_result


def _say_nothing(_: str) -> None:
    """The old forms are no fault in an env of the old library."""


class TimeLimit:
    """A time limit for an env that inherits from neither library's class. It keeps the form of its steps."""

    def __init__(self, env: Any, limit: int) -> None:
        self.env = env
        self.unwrapped = getattr(env, "unwrapped", env)
        self._max_episode_steps = limit
        self._elapsed_steps = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def reset(self, **arguments: Any) -> Any:
        self._elapsed_steps = 0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> tuple:
        result = self.env.step(action)
        observation, reward, terminated, truncated, info = as_step_result(result, _say_nothing)
        self._elapsed_steps += 1
        truncated = truncated or self._elapsed_steps >= self._max_episode_steps
        if len(result) == 5:
            return observation, reward, terminated, truncated, info
        marks = {"TimeLimit.truncated": not terminated} if truncated else {}
        return observation, reward, terminated or truncated, {**info, **marks}


class OldGymEnv:
    """Gives any `gym` env Gymnasium's `reset`, `step`, `render` and attribute access."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._inner = getattr(env, "unwrapped", env)
        # Wrappers forward any argument, so only the innermost signature tells what `reset` takes.
        self._reset_parameters = inspect.signature(self._inner.reset).parameters

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        given = {"seed": seed, "options": options}
        if seed is not None and "seed" not in self._reset_parameters and hasattr(self.env, "seed"):
            self.env.seed(seed)
        result = self.env.reset(
            **{k: v for k, v in given.items() if v is not None and k in self._reset_parameters}
        )
        return as_reset_result(result, self.observation_space, _say_nothing)

    def step(self, action: Any) -> tuple:
        return as_step_result(self.env.step(action), _say_nothing)

    def render(self) -> Any:
        takes_mode = "mode" in inspect.signature(self._inner.render).parameters
        return self.env.render(mode="rgb_array") if takes_mode else self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def get_wrapper_attr(self, name: str) -> Any:
        return self.render if name == "render" else getattr(self._owner(name), name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self._owner(name), name, value)

    def _owner(self, name: str) -> Any:
        """The outermost layer that has an attribute itself. Some wrappers hand on those of others, and some do not."""
        layer = self.env
        while hasattr(layer, "__dict__"):
            if name in vars(layer) or hasattr(type(layer), name):
                return layer
            layer = vars(layer).get("env")
        return self._inner
