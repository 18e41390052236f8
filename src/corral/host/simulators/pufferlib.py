"""PufferLib's native envs. Each agent becomes a row, and their C code resets a row in the step that ends it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..batched import vector
from ..envs import build


def converted(env: Any) -> Any:
    """An env that PufferLib only emulates is taken out of its wrapper."""
    classes = {base.__name__ for base in type(env).__mro__}
    if "PufferEnv" in classes:
        return PufferEnvAsVector(env)
    if classes & {"GymnasiumPufferEnv", "PettingZooPufferEnv"}:
        return env.env
    if hasattr(env, "async_reset"):
        raise build.Refusal(
            f"This {type(env).__name__} comes from pufferlib.vector, which runs copies of an env. Corral's workers "
            "do that, so name the env's own class or creator instead."
        )
    return env


class PufferEnvAsVector:
    def __init__(self, env: Any) -> None:
        self.env = env
        self.num_envs = env.num_agents
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        self.metadata = {"autoreset_mode": vector.SAME_STEP}
        self._log: dict[str, Any] = {}
        """The latest means over its episodes, which it reports only now and then."""

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        # The seed goes to C as an int, and must not be missing.
        observation, _ = self.env.reset(int(np.random.randint(2**31) if seed is None else seed % 2**31))
        return observation, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observation, reward, terminated, truncated, reports = self.env.step(actions)
        for report in reports:
            self._log.update(report)
        return observation, reward, terminated != 0, truncated != 0, {"log": dict(self._log)}
