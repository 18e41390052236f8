"""Reads an env of pure JAX functions, whichever of three interfaces it has: Brax's, Jumanji's or gymnax's."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from typing import Any

import numpy as np

from .. import simulators
from ..envs import build
from .jax_envs import Functions, JaxEnv, import_jax

BRAX_LIMIT = 1000
"""Brax's envs have no time limit of their own. Its trainers give them this one."""
_LIMIT_FIELDS = ("max_steps_in_episode", "max_timesteps")
"""Among the parameters of gymnax and of Craftax."""
_TRAINING_WRAPPERS = ("AutoResetWrapper", "VmapWrapper", "EpisodeWrapper", "EnvironmentAutoReset")
"""The ends of the names of classes that batch, limit or reset an env."""


def as_simulator(env: Any, rows: int, limit: int | None, seed: int | None) -> JaxEnv:
    """For what a user's factory has returned."""
    _require_bare(env)
    if hasattr(env, "action_spec"):
        functions = of_jumanji(env, limit)
    elif hasattr(env, "action_size"):
        if "brax.io.mjcf" in sys.modules:
            simulators.load("brax").mend_model_check()
        own = getattr(env, "_config", {})  # Playground's.
        repeat = own.get("action_repeat", 1)
        functions = of_brax(env, limit or own.get("episode_length", BRAX_LIMIT) // repeat, repeat)
    elif hasattr(env, "action_space"):
        functions = of_gymnax(env, getattr(env, "default_params", None), limit)
    else:
        raise build.Refusal(
            f"{type(env).__name__} is an env of pure JAX functions, but does not say what its actions are. "
            "Give it a Gymnasium space as action_space."
        )
    simulator = JaxEnv(functions, rows, seed)
    simulator.task_defaults = getattr(env, "task_defaults", {})
    return simulator


def of_brax(task: Any, limit: int, action_repeat: int = 1, batched: Any = None) -> Functions:
    """One state holds the observation, the reward and the end. `batched` stands for the task under `vmap`."""
    jax = import_jax()
    reset_rows, step_rows = (
        (batched.reset, batched.step) if batched else map(jax.vmap, (task.reset, task.step))
    )

    def reset(keys: Any) -> Any:
        state = reset_rows(keys)
        return state.obs, state

    def step(_: Any, state: Any, actions: Any) -> Any:
        def once(state: Any, _: Any) -> Any:
            state = step_rows(state, actions)
            return state, (state.reward, state.done != 0)

        state, (rewards, ends) = jax.lax.scan(once, state, length=action_repeat)
        return state.obs, state, rewards.sum(axis=0), ends.any(axis=0), False, state.metrics

    return Functions(reset, step, _spaces().Box(-1, 1, (task.action_size,)), limit=limit)


def of_jumanji(env: Any, limit: int | None) -> Functions:
    """Its functions return a state and a time step. An end is a termination if its discount is 0."""
    jax = import_jax()

    def observed(time_step: Any) -> Any:
        """An agent with no legal action, such as a trapped snake, must still move to lose. So it may take any."""
        observation = _as_dicts(time_step.observation)
        mask = observation.get("action_mask") if isinstance(observation, dict) else None
        if mask is None or np.ndim(mask) != 1:
            return observation
        return {**observation, "action_mask": mask | ~mask.any()}

    def reset(key: Any) -> Any:
        state, time_step = env.reset(key)
        return observed(time_step), state

    def step(_: Any, state: Any, action: Any) -> Any:
        state, now = env.step(state, action)
        has_future = jax.numpy.any(now.discount > 0)
        ends = (now.last() & ~has_future, now.last() & has_future)
        return observed(now), state, now.reward, *ends, now.extras or {}

    action_space = build.import_module("jumanji.specs").jumanji_specs_to_gym_spaces(env.action_spec)
    return Functions(jax.vmap(reset), jax.vmap(step), action_space, limit=limit)


def of_gymnax(env: Any, parameters: Any, limit: int | None) -> Functions:
    """Its step takes a key, and returns five values or six. `parameters` is None if it takes none."""
    jax = import_jax()
    field = next((name for name in _LIMIT_FIELDS if hasattr(parameters, name)), None)
    if field and limit:
        parameters = parameters.replace(**{field: limit})
    own_limit = getattr(parameters, field) if field else getattr(env, "max_episode_steps", None)
    last = () if parameters is None else (parameters,)
    # gymnax's own `step` resets. A wrapper only forwards the name of the one that does not.
    step_once = env.step_env if hasattr(type(env), "step_env") else env.step

    def reset(key: Any) -> Any:
        observation, state = env.reset(key, *last)
        return _as_dicts(observation), state

    def step(key: Any, state: Any, action: Any) -> Any:
        result = step_once(key, state, action, *last)
        if len(result) not in (5, 6):
            raise build.Refusal(
                f"This JAX env's step returned {len(result)} values. Return the observation, the state, the "
                "reward, terminated, truncated and an info."
            )
        observation, state, reward, terminated, *truncated, info = result
        if not truncated and hasattr(env, "is_truncated"):
            truncated = [env.is_truncated(state, *last)]
        observation = info.get("final_observation", observation)
        numbers = {key: value for key, value in info.items() if key != "final_observation"}
        return _as_dicts(observation), state, reward, terminated, (truncated or [None])[0], numbers

    def space(name: str) -> Any:
        own = getattr(env, name, None)
        return own and _as_gymnasium(own(*last) if inspect.ismethod(own) else own)

    spaces = (space("action_space"), space("observation_space"))
    return Functions(jax.vmap(reset), jax.vmap(step), *spaces, limit or (own_limit and int(own_limit)))


def _require_bare(env: Any) -> None:
    layer = env
    while layer is not None:
        names = [base.__name__ for base in type(layer).__mro__ if base.__name__.endswith(_TRAINING_WRAPPERS)]
        if names and not hasattr(type(env), "step_env"):
            raise build.Refusal(
                f"This JAX env is batched, limited or reset by {names[0]}, which hides how its episodes end. "
                "Corral does those things itself, so return the env without it. In Brax that is "
                "get_environment, and in Craftax auto_reset=False."
            )
        layer = vars(layer).get("env", vars(layer).get("_env"))


def _as_dicts(tree: Any) -> Any:
    """With a dict for each named tuple and dataclass."""
    if dataclasses.is_dataclass(tree):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    elif hasattr(tree, "_asdict"):
        tree = tree._asdict()
    return {key: _as_dicts(value) for key, value in tree.items()} if isinstance(tree, dict) else tree


def _as_gymnasium(space: Any) -> Any:
    """gymnax and Craftax have spaces of their own, with Gymnasium's names."""
    spaces = _spaces()
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        shape, dtype = np.broadcast_shapes(space.shape), np.dtype(space.dtype)
        return spaces.Box(*(np.full(shape, bound, dtype) for bound in (space.low, space.high)), shape, dtype)
    if isinstance(space.spaces, dict):
        return spaces.Dict({key: _as_gymnasium(part) for key, part in space.spaces.items()})
    return spaces.Tuple(map(_as_gymnasium, space.spaces))


def _spaces() -> Any:
    return build.import_module("gymnasium.spaces", "gymnasium")
