"""Turns a recipe into an env that speaks Gymnasium's API."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.util
import pickle
import sys
from typing import Any, Callable, Dict

from . import placement
from .adapters.old_gym import OldGymEnv

Recipe = Dict[str, Any]
"""`source` and each of `wrappers` is a name or a pickled callable; `spec` is a pickled registry entry.

`placement["arguments"]` maps a simulator family to the constructor arguments for this worker's GPU.
"""

# The start of an id: the module that registers such ids, and the package that provides it.
_REGISTRARS = {
    "ALE/": ("ale_py", "ale-py"),
    "BabyAI": ("minigrid", "minigrid"),
    "MiniGrid": ("minigrid", "minigrid"),
    "Panda": ("panda_gym", "panda-gym"),
    "Vizdoom": ("vizdoom.gymnasium_wrapper", "vizdoom"),
    "dm_control/": ("shimmy", "'shimmy[dm-control]'"),
}


class Refusal(Exception):
    """The request is mistaken; the simulator is not at fault. The message is for the user."""


def look_up(name: str) -> Any:
    """The object named by `module:attribute`."""
    module_name, colon, attribute = name.partition(":")
    if not colon:
        raise Refusal(f"{name!r} does not say where to find it. Write it as module:name.")
    module = _import(module_name)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        hint = _nearest(attribute, [*dir(module), *_registered_ids()])
        raise Refusal(f"The module {module_name} has no {attribute!r}.{hint}") from None


def prepare(recipe: Recipe) -> Callable[[], Any]:
    """Import all that the recipe names, and return a function that builds its env."""
    placement.follow(recipe["placement"])
    if recipe["spec"]:
        spec = pickle.loads(recipe["spec"])
        importlib.import_module("gymnasium").registry[spec.id] = spec
    source, limit = recipe["source"], recipe["max_episode_steps"]
    registered = _find_registered(source) if isinstance(source, str) else None
    factory = registered or _load(source)
    wrappers = [_load(wrapper) for wrapper in recipe["wrappers"]]
    kwargs = recipe["kwargs"]

    def build() -> Any:
        env = _construct(factory, pickle.loads(kwargs) if isinstance(kwargs, bytes) else kwargs)
        if limit:
            env = _with_time_limit(env, limit)
        for wrapper in wrappers:
            env = wrapper(env)
        return env if _library_of(env) == "gymnasium" else OldGymEnv(env)

    return build


def layers(env: Any) -> list[Any]:
    """The env and every env that it wraps, outermost first."""
    inner = vars(env).get("env")
    return [env] if inner is None or not hasattr(inner, "__dict__") else [env, *layers(inner)]


def time_limit(env: Any) -> int | None:
    limits = (vars(layer).get("_max_episode_steps") for layer in layers(env))
    return min((int(limit) for limit in limits if limit), default=None)


def _with_time_limit(env: Any, limit: int) -> Any:
    """A time limit that is already there is changed, because a second one could never raise it."""
    present = [layer for layer in layers(env) if type(layer).__name__ == "TimeLimit"]
    for layer in present:
        layer._max_episode_steps, layer._cached_spec = limit, None
    return env if present else importlib.import_module(f"{_library_of(env)}.wrappers").TimeLimit(env, limit)


def _library_of(env: Any) -> str:
    """An env that inherits from neither library's class is taken to follow the old API."""
    return "gymnasium" if any(c.__module__ == "gymnasium.core" for c in type(env).__mro__) else "gym"


def _construct(factory: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    try:
        env = factory(**kwargs)
    except Exception as error:
        if type(error).__name__ == "DependencyNotInstalled":
            raise Refusal(
                f"A package that this env needs is missing from {sys.executable}: {error}"
            ) from None
        if isinstance(error, TypeError) and any(f"keyword argument {key!r}" in str(error) for key in kwargs):
            raise Refusal(f"The env does not take these env_kwargs: {error}") from None
        raise
    for needed in ("observation_space", "action_space", "reset", "step"):
        if not hasattr(env, needed):
            raise Refusal(
                f"The factory returned a {type(env).__name__}, which has no {needed}. Return an env."
            )
    return env


def _load(source: Any) -> Any:
    if isinstance(source, bytes):
        return pickle.loads(source)
    return look_up(source) if isinstance(source, str) else source


def _find_registered(name: str) -> Callable[..., Any] | None:
    """A factory for an id. None for `module:name` where no registry has that name."""
    module_name, _, env_id = name.rpartition(":")
    if module_name:
        _import(module_name)
    for start, (registrar, package) in _REGISTRARS.items():
        if env_id.startswith(start) and not module_name and env_id not in _registered_ids():
            _import(registrar, package)
    for library in ("gymnasium", "gym"):
        # `module:name` can only be in a registry that the module has imported.
        if library in sys.modules or (not module_name and importlib.util.find_spec(library)):
            make = importlib.import_module(library).make
            if env_id in _registered_ids(library):
                return functools.partial(make, env_id)
    if module_name:
        return None
    if not _registered_ids():
        raise Refusal(
            f"{sys.executable} has neither gymnasium nor gym, so it knows no ids. Install one there."
        )
    raise Refusal(
        f"No env is registered as {name!r}.{_nearest(name, _registered_ids())} "
        "If a package registers it on import, write package:Id."
    )


def _registered_ids(*libraries: str) -> list[str]:
    loaded = [sys.modules[name] for name in libraries or ("gymnasium", "gym") if name in sys.modules]
    registries = [library.envs.registry for library in loaded]
    return [env_id for registry in registries for env_id in getattr(registry, "env_specs", registry)]


def _import(module_name: str, package: str | None = None) -> Any:
    if module_name.endswith(".py") or not all(part.isidentifier() for part in module_name.split(".")):
        raise Refusal(
            f"{module_name!r} is not a module name. For the file envs/maze.py, write envs.maze:name."
        )
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        fix = (
            f"Run: pip install {package}"
            if package
            else "Install its package, or run from the folder that has it."
        )
        raise Refusal(f"{sys.executable} cannot import {error.name}. {fix}") from None


def _nearest(word: str, known: list[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}  # Of equally near versions, the later one wins.
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
