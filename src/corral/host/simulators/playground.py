"""MuJoCo Playground. Its own automatic reset repeats one first state and loses the final observation."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ..batched import vector
from ..envs import build
from . import jax_envs, jax_interfaces, task_defaults

_SUITES = ("dm_control_suite", "locomotion", "manipulation")


def make(request: vector.BuildRequest) -> Any:
    jax_envs.import_jax()
    playground = request.require("mujoco_playground")
    registry = playground.registry
    suites = {task: suite for suite in _SUITES for task in getattr(playground, suite).ALL_ENVS}
    build.require_known(request.task, list(suites), "MuJoCo Playground")
    settings = dict(request.kwargs)
    render_mode = settings.pop("render_mode", None)
    randomiser = _randomiser(registry, request.task) if settings.pop("domain_randomization", False) else None

    config = _configured(registry.get_default_config(request.task), settings, request)
    task = registry.load(request.task, config)
    batched = randomiser and _randomised(playground, task, randomiser, request)
    limit = config.episode_length // config.action_repeat
    functions = jax_interfaces.of_brax(task, limit, config.action_repeat, batched)
    if render_mode:
        functions = functions._replace(render=task.render)
    env = jax_envs.JaxEnv(functions, request.rows, request.seed)
    env.task_defaults = _task_defaults(suites[request.task], request.task, config)
    return env


def _configured(config: Any, settings: dict[str, Any], request: vector.BuildRequest) -> Any:
    settings = _flattened(settings, config, request.task)
    # Playground's trainer also chooses JAX, though the configurations name Warp. Only Warp has cameras.
    for_cameras = {"impl": "warp", "vision_config.nworld": request.rows}
    try:
        config.update_from_flattened_dict(
            {**(for_cameras if settings.get("vision") else {"impl": "jax"}), **settings}
        )
    except TypeError as error:
        raise build.Refusal(f"{request.task} does not take these env_kwargs: {error}") from None
    if request.limit:  # Some tasks read it.
        config.episode_length = request.limit * config.action_repeat
    return config


def _flattened(settings: Mapping[str, Any], config: Any, task: str, prefix: str = "") -> dict[str, Any]:
    """TOML reads a dotted name as tables, which would replace all the other settings of their group."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        try:
            old = config[name]
        except (KeyError, TypeError):
            hint = build.nearest_hint(name, _names(config))
            raise build.Refusal(f"env_kwargs has {name!r}, but {task} has no such setting.{hint}") from None
        is_group = isinstance(value, Mapping) and isinstance(old, type(config))
        flat.update(_flattened(value, config, task, f"{name}.") if is_group else {name: value})
    return flat


def _names(config: Any) -> list[str]:
    groups = {key: part for key, part in config.items() if isinstance(part, type(config))}
    return [*config, *(f"{key}.{name}" for key, part in groups.items() for name in _names(part))]


def _randomiser(registry: Any, name: str) -> Any:
    randomiser = registry.get_domain_randomizer(name)
    if randomiser is None:
        raise build.Refusal(f"Playground has no domain randomisation for {name}. Take it out of env_kwargs.")
    return randomiser


def _randomised(playground: Any, task: Any, randomiser: Any, request: vector.BuildRequest) -> Any:
    """The task as a batch in which each row has a model of its own, for as long as the simulator lives."""
    random = jax_envs.import_jax().random
    keys = random.split(random.fold_in(random.PRNGKey(request.seed or 0), 1), request.rows)
    return playground.wrapper.BraxDomainRandomizationVmapWrapper(
        task, functools.partial(randomiser, rng=keys)
    )


def _task_defaults(suite: str, name: str, config: Any) -> dict[str, Any]:
    trainers = build.import_module(f"mujoco_playground.config.{suite}_params")
    read = trainers.brax_vision_ppo_config if config.get("vision") else trainers.brax_ppo_config
    try:
        trainer = read(name, config.impl)
    except (ValueError, NotImplementedError):  # A task that the user registered has no such configuration.
        return {}
    return task_defaults.of_brax(trainer.to_dict(), config.action_repeat)
