"""Envs written for `gym`, whose API changed several times before it became Gymnasium's."""

from __future__ import annotations

import inspect
from typing import Any


class OldGymEnv:
    """Gives any `gym` env Gymnasium's `reset`, `step`, `render` and attribute access."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._inner = getattr(env, "unwrapped", env)
        # Wrappers forward any argument, so only the innermost signature tells what `reset` takes.
        self._reset_parameters = inspect.signature(self._inner.reset).parameters
        self._reset_returns_info: bool | None = False if "return_info" in self._reset_parameters else None

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        given = {"seed": seed, "options": options}
        if seed is not None and "seed" not in self._reset_parameters and hasattr(self.env, "seed"):
            self.env.seed(seed)
        result = self.env.reset(
            **{k: v for k, v in given.items() if v is not None and k in self._reset_parameters}
        )
        if self._reset_returns_info is None:
            looks_paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
            is_own_tuple = type(self.observation_space).__name__ == "Tuple" and not isinstance(
                result[0], tuple
            )
            self._reset_returns_info = looks_paired and not is_own_tuple
        return result if self._reset_returns_info else (result, {})

    def step(self, action: Any) -> tuple:
        result = self.env.step(action)
        if len(result) == 5:
            return result
        observation, reward, done, info = result
        timed_out = bool(done and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not timed_out, timed_out, info

    def render(self) -> Any:
        takes_mode = "mode" in inspect.signature(self._inner.render).parameters
        return self.env.render(mode="rgb_array") if takes_mode else self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def get_wrapper_attr(self, name: str) -> Any:
        return self.render if name == "render" else getattr(self.env, name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self.env if name in vars(self.env) else self._inner, name, value)
