"""Turns a recipe into an env that speaks Gymnasium's API."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.util
import inspect
import pickle
import re
import sys
from typing import Any, Callable, Dict, Iterable

from ...data import games
from ...data.refusal import Refusal as Refusal
from .. import own_modules, simulators
from ..simulators.old_gym import OldGymEnv, TimeLimit
from . import generators, placement

Recipe = Dict[str, Any]
"""`source` and each of `wrappers` is a name or a pickled callable; `spec` is a pickled registry entry.

`placement["arguments"]` maps a simulator family to the constructor arguments for this worker's GPU.
`placement["batch_rows"]` is the size for a batched simulator: 0 for its own, None if none may be built here.
`placement["first_index"]` is the number of the worker's first env, and `placement["seed"]` the user's or None.
`placement["learning"]` says how a run uses its simulators. `Pool` lists its keys.
"""

# The start of an id: the module or the module:function that registers such ids, and the package that provides it.
_REGISTRARS = {
    "ALE/": ("ale_py", "ale-py"),
    "BabyAI": ("minigrid", "minigrid"),
    "Habitat": ("habitat.gym", "habitat-lab"),
    "Meta-World/": ("metaworld", "metaworld"),
    "MinAtar/": ("minatar.gym:register_envs", "minatar"),
    "MiniGrid": ("minigrid", "minigrid"),
    "Panda": ("panda_gym", "panda-gym"),
    "Vizdoom": ("vizdoom.gymnasium_wrapper", "vizdoom"),
    "dm_control/": ("shimmy", "'shimmy[dm-control]'"),
}


class IsBatched(Exception):
    """The recipe gives a batched simulator. `make(rows)` returns it in its adapter."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make


def look_up(name: str) -> Any:
    """The object named by `module:attribute`."""
    module_name, colon, attribute = name.partition(":")
    if not colon:
        raise Refusal(f"{name!r} does not say where to find it. Write it as module:name.")
    own_modules.allow(module_name)
    module = import_module(module_name)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        hint = nearest_hint(attribute, [*dir(module), *_registered_ids()])
        raise Refusal(f"The module {module_name} has no {attribute!r}.{hint}") from None


def prepare(recipe: Recipe) -> Callable[[int], Any]:
    """Import all that the recipe names, and return a function that builds the env of a given number.

    Either may raise `IsBatched`.
    """
    placement.follow(recipe["placement"])
    if recipe["spec"]:
        spec = pickle.loads(recipe["spec"])
        importlib.import_module("gymnasium").registry[spec.id] = spec
    source, limit = recipe["source"], recipe["max_episode_steps"]
    if isinstance(source, str) and simulators.says_batched(source):
        raise IsBatched(lambda rows: _as_batched(_make_named(recipe, rows), recipe, rows))
    registered = find_registered(source) if isinstance(source, str) else None
    factory, wrappers = registered or _load(source), _wrappers(recipe)
    wants_index = _asks_for_index(factory)

    def arguments(env_index: int) -> dict[str, Any]:
        return {"env_index": env_index, **_kwargs(recipe)} if wants_index else _kwargs(recipe)

    if size := simulators.size_parameter(factory):

        def make(rows: int) -> Any:
            own = {"num_envs": rows or 1} if rows or size.default is size.empty else {}
            kwargs = {**own, **arguments(recipe["placement"]["first_index"])}
            return _as_batched(_construct(factory, kwargs, recipe), recipe, rows)

        raise IsBatched(make)

    def build(env_index: int) -> Any:
        kwargs = arguments(env_index)
        if registered and source.rpartition(":")[2].startswith("Habitat"):
            kwargs = simulators.load("habitat").placed(kwargs, _planned(recipe, "habitat"))
            kwargs = simulators.load("habitat").with_own_episodes(
                source, kwargs, recipe["placement"], env_index
            )
        env = _construct(factory, kwargs, recipe)
        if simulators.is_functional(env):
            raise IsBatched(functools.partial(_as_batched, env, recipe))
        if simulators.is_pettingzoo(env):
            env = _wrapped(env, wrappers)
            if simulators.is_pettingzoo(env):
                return simulators.load("pettingzoo").GameEnv(env, games.usage_in(recipe["placement"]), limit)
            if simulators.adapter_for(layers(env)):
                raise IsBatched(lambda _: _adapted(env))
            env = _with_time_limit(env, limit)
        elif simulators.adapter_for(layers(env)):
            env = _wrapped(env, wrappers)
            if simulators.adapter_for(layers(env)):
                raise IsBatched(lambda _: _adapted(env))
            env = _with_time_limit(env, limit)
        else:
            env = _wrapped(_with_time_limit(env, limit), wrappers)
        if "robosuite" in simulators.packages_of(layers(env)[-1]):
            env = simulators.load("robosuite").with_horizon_as_limit(env)
        if library_of(env) == "gymnasium":
            return env
        is_habitat = "habitat" in simulators.packages_of(getattr(env, "unwrapped", env))
        return simulators.load("habitat").HabitatEnv(env) if is_habitat else OldGymEnv(env)

    return build


def _asks_for_index(factory: Any) -> bool:
    """Whether a factory has a parameter named `env_index`, to which nobody has given a value yet."""
    if isinstance(factory, functools.partial):
        if "env_index" in factory.keywords:
            return False
        library = str(getattr(factory.func, "__module__", "")).partition(".")[0]
        if library in ("gymnasium", "gym") and factory.func is sys.modules[library].make and factory.args:
            return _entry_asks_for_index(sys.modules[library], factory.args[0])
    try:
        return "env_index" in inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return False


def _entry_asks_for_index(library: Any, env_id: Any) -> bool:
    if env_id not in _registered_ids(library.__name__):
        return False
    spec = library.spec(env_id)
    if "env_index" in (getattr(spec, "kwargs", None) or {}):
        return False
    try:
        return _asks_for_index(_load(spec.entry_point))
    except Exception:  # Building the env meets the same failure, and explains it.
        return False


def require_known(task: str, known: list[str], family: str) -> None:
    if task not in known:
        raise Refusal(f"{family} has no task {task!r}.{nearest_hint(task, known)}")


def _make_named(recipe: Recipe, rows: int) -> Any:
    module, family, task = simulators.split_name(recipe["source"])
    assert family is not None
    kwargs, planned = _kwargs(recipe), _planned(recipe, family)
    rows = kwargs.pop("num_envs", rows or 1)

    def make(**own: Any) -> Any:
        limit, seed = recipe["max_episode_steps"], _own_seed(recipe)
        request = simulators.load("vector").BuildRequest(task, rows, limit, own, planned, module, seed)
        return simulators.load(family).make(request)

    return _construct(make, kwargs, recipe)


def _own_seed(recipe: Recipe) -> int | None:
    return generators.own_seed(recipe["placement"], recipe["placement"]["first_index"])


def _as_batched(env: Any, recipe: Recipe, rows: int) -> Any:
    """In its wrappers and its adapter. Only an env of pure functions has no size yet."""
    if simulators.is_functional(env):
        limit, seed = recipe["max_episode_steps"], _own_seed(recipe)
        env = simulators.load("jax_interfaces").as_simulator(env, rows or 1, limit, seed)
    return _adapted(_wrapped(env, _wrappers(recipe)))


def _adapted(env: Any) -> Any:
    adapter = simulators.adapter_for(layers(env))
    if adapter is None:
        raise Refusal(
            f"A batched simulator was expected, but this {type(env).__name__} is a single env. "
            "Only a factory that returns a batched simulator may have a parameter named num_envs."
        )
    return simulators.load(adapter).Adapter(env)


def _planned(recipe: Recipe, family: str) -> dict[str, Any]:
    return recipe["placement"]["arguments"].get(family, {})


def _kwargs(recipe: Recipe) -> dict[str, Any]:
    return dict(pickle.loads(recipe["kwargs"]) if isinstance(recipe["kwargs"], bytes) else recipe["kwargs"])


def _wrappers(recipe: Recipe) -> list[Callable[[Any], Any]]:
    return [_load(wrapper) for wrapper in recipe["wrappers"]]


def _wrapped(env: Any, wrappers: list[Callable[[Any], Any]]) -> Any:
    return functools.reduce(lambda inner, wrapper: wrapper(inner), wrappers, env)


def layers(env: Any) -> list[Any]:
    """The env and every env that it wraps, outermost first."""
    inner = vars(env).get("env", vars(env).get("aec_env"))  # PettingZoo's conversions use the second name.
    if inner is None and hasattr(type(env), "__getattr__"):  # It forwards to an env under another name.
        inner = next((part for part in vars(env).values() if _is_batched_env(part)), None)
    return [env] if inner is None or not hasattr(inner, "__dict__") else [env, *layers(inner)]


def _is_batched_env(value: Any) -> bool:
    return callable(getattr(type(value), "step", None)) and hasattr(value, "num_envs")


def class_name(env: Any) -> str:
    """The name of the class inside all wrappers."""
    return type(layers(env)[-1]).__name__


def time_limit(env: Any) -> int | None:
    limits = (vars(layer).get("_max_episode_steps") for layer in layers(env))
    return min((int(limit) for limit in limits if limit), default=None)


def step_s(env: Any) -> float | None:
    """The simulated time that a step takes, which Gymnasium's envs call `dt`. None if the env has no such number."""
    try:
        duration = float(layers(env)[-1].dt)
    except Exception:  # It may be anything, such as a property that needs a reset.
        return None
    return duration if duration > 0 else None


def _with_time_limit(env: Any, limit: int | None) -> Any:
    """The env with this limit. One that it has already is changed, because a second one could never raise it."""
    if not limit:
        return env
    present = [layer for layer in layers(env) if type(layer).__name__ == "TimeLimit"]
    for layer in present:
        layer._max_episode_steps = limit
        layer._cached_spec = None
    if present:
        return env
    if library_of(env) == "gym" and "gym" not in simulators.packages_of(env):
        return TimeLimit(env, limit)
    return importlib.import_module(f"{library_of(env)}.wrappers").TimeLimit(env, limit)


def library_of(env: Any) -> str:
    """The library whose API it follows. An env that inherits from neither one's class counts as old `gym`."""
    return "gymnasium" if any(c.__module__ == "gymnasium.core" for c in type(env).__mro__) else "gym"


def library_classes(value: Any) -> set[str]:
    """The names of those of its classes that belong to Gymnasium or gym."""
    return {
        base.__name__ for base in type(value).__mro__ if base.__module__.startswith(("gymnasium.", "gym."))
    }


def _construct(factory: Callable[..., Any], kwargs: dict[str, Any], recipe: Recipe) -> Any:
    try:
        env = factory(**kwargs)
    except Exception as error:
        if type(error).__name__ == "DependencyNotInstalled":
            raise Refusal(
                f"A package that this env needs is missing from {sys.executable}: {error}"
            ) from None
        unknown = [key for key in kwargs if f"keyword argument {key!r}" in str(error)]
        if isinstance(error, TypeError) and unknown:
            raise Refusal(
                f"The env does not take these {_settings_behind(unknown, recipe)}: {error}"
            ) from None
        if kwargs and str(error) == f"{getattr(factory, '__name__', '')}() takes no arguments":
            raise Refusal(
                f"The env does not take these {_settings_behind(kwargs, recipe)}: {', '.join(kwargs)}. "
                "Its class has no __init__."
            ) from None
        raise
    if simulators.is_rsl_rl(env):
        return simulators.load("rsl_rl").VecEnvAsVector(env)
    if "pufferlib" in simulators.packages_of(env):
        return simulators.load("pufferlib").converted(env)
    if any(base.__name__ == "DirectMARLEnv" for base in type(getattr(env, "unwrapped", env)).__mro__):
        raise Refusal(
            "Isaac Lab's DirectMARLEnv is a batch of games, with a dict entry for each agent. Name the task as "
            "isaaclab/TASK, or return isaaclab.envs.multi_agent_to_single_agent(env)."
        )
    spaces = () if simulators.is_functional(env) else ("observation_space", "action_space")
    for needed in (*spaces, "reset", "step"):
        if not hasattr(env, needed) and not hasattr(env, f"single_{needed}"):
            raise Refusal(
                f"The factory returned a {type(env).__name__}, which has no {needed}. Return an env."
            )
    return env


def _settings_behind(keys: Iterable[str], recipe: Recipe) -> str:
    """The names of the settings that gave the env these arguments."""
    set_by = recipe["placement"]["learning"].get("kwargs_set_by", {})
    return " and ".join(sorted({set_by.get(key, "env_kwargs") for key in keys}))


def _load(source: Any) -> Any:
    if isinstance(source, bytes):
        return pickle.loads(source)
    return look_up(source) if isinstance(source, str) else source


def find_registered(name: str) -> Callable[..., Any] | None:
    """A factory for an id. None for `module:name` where no registry has that name."""
    module_name, _, env_id = name.rpartition(":")
    if module_name:
        own_modules.allow(module_name)
        import_module(module_name)
    if numbers := re.fullmatch(r"Meta-World/MT(10|25|50)/(\d+)", env_id):
        return functools.partial(simulators.load("meta_world").make, *map(int, numbers.groups()))
    for start, (registrar, package) in _REGISTRARS.items():
        if env_id.startswith(start) and not module_name and env_id not in _registered_ids():
            _register(registrar, package)
    for library in ("gymnasium", "gym"):
        # `module:name` can only be in a registry that the module has imported.
        if library in sys.modules or (not module_name and importlib.util.find_spec(library)):
            make = importlib.import_module(library).make
            if env_id in _registered_ids(library):
                if sys.modules[library].spec(env_id).entry_point is None:
                    return functools.partial(_refuse_as_single, module_name, env_id)
                return functools.partial(make, env_id)
    if module_name:
        return None
    if not _registered_ids():
        raise Refusal(
            f"{sys.executable} has neither gymnasium nor gym, so it knows no ids. Install one there."
        )
    raise Refusal(
        f"No env is registered as {name!r}.{nearest_hint(name, _registered_ids())} "
        "For the class or function Maze in the file maze.py, write maze:Maze. "
        "If a package registers the env on import, write package:Id."
    )


def _refuse_as_single(module_name: str, env_id: str, /, **_: Any) -> None:
    name = f"{module_name}:vector/{env_id}".lstrip(":")
    raise Refusal(f"{env_id} is registered only as a vector env. Name it {name}.")


def _register(registrar: str, package: str) -> None:
    module_name, _, function = registrar.partition(":")
    module = import_module(module_name, package)
    if function:
        getattr(module, function)()


def _registered_ids(*libraries: str) -> list[str]:
    loaded = [sys.modules[name] for name in libraries or ("gymnasium", "gym") if name in sys.modules]
    registries = [library.envs.registry for library in loaded]
    return [env_id for registry in registries for env_id in getattr(registry, "env_specs", registry)]


def import_module(module_name: str, package: str | None = None) -> Any:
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


def nearest_hint(word: str, known: list[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}  # Of equally near versions, the later one wins.
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
