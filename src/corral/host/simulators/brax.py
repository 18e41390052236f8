"""Brax's own envs. Its automatic reset repeats one first state and loses the final observation, so it is left off."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np

from ..batched import vector
from ..envs import build
from . import jax_envs, jax_interfaces

_DISCOUNTS = {
    **dict.fromkeys(
        ("ant", "humanoid", "humanoidstandup", "inverted_pendulum", "inverted_double_pendulum"), 0.97
    ),
    **dict.fromkeys(("halfcheetah", "pusher", "reacher"), 0.95),
}
"""Those of the tasks that Brax's tutorial trains with PPO."""
_MANY_JOINTS = 6


def make(request: vector.BuildRequest) -> Any:
    jax_envs.import_jax()
    envs = request.require("brax.envs")
    build.require_known(request.task, list(envs._envs), "Brax")
    settings = dict(request.kwargs)
    repeat, render_mode = settings.pop("action_repeat", 1), settings.pop("render_mode", None)
    length = settings.pop("episode_length", jax_interfaces.BRAX_LIMIT)
    if not (type(repeat) is type(length) is int and 1 <= repeat <= length):
        raise build.Refusal(
            f"action_repeat is {repeat!r} and episode_length {length!r}. Use whole numbers from 1, of which "
            "episode_length is no smaller."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System")  # That it is no longer maintained.
        task = envs.get_environment(request.task, **settings)
    functions = jax_interfaces.of_brax(task, request.limit or length // repeat, repeat)
    if render_mode:
        functions = functions._replace(render=lambda state: task.render(state.pipeline_state))
    mend_model_check()
    env = jax_envs.JaxEnv(functions, request.rows, request.seed)
    env.task_defaults = _task_defaults(request.task, task.action_size)
    return env


def _task_defaults(name: str, actions: int) -> dict[str, Any]:
    """Brax ships no configuration. With wider noise, Ant's actions would cost more than living earns."""
    ppo = {"gamma": _DISCOUNTS.get(name), "initial_deviation": 0.35 if actions >= _MANY_JOINTS else None}
    return {
        "origin": "Brax",
        "cause": f"for Brax's {name}",
        "ppo": {key: value for key, value in ppo.items() if value},
    }


@functools.lru_cache(maxsize=None)
def mend_model_check() -> None:
    """At each reset, Brax 0.14 checks that a model's `geom_solmix` is uniform. MuJoCo 4 no longer has the field."""
    mjcf = build.import_module("brax.io.mjcf")
    check = mjcf.validate_model
    mjcf.validate_model = lambda model: check(model if hasattr(model, "geom_solmix") else _WithSolmix(model))


class _WithSolmix:
    geom_solmix = np.ones(1)

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
