"""One adapter per simulator family. Each translates its conventions into Corral's at the edge."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

BATCHED = {
    "vector": "vector",
    "envpool": "envpool",
    "maniskill": "maniskill",
    "mjlab": "mjlab",
    "isaaclab": "isaac_lab",
    "isaacgym": "isaac_gym",
    "playground": "playground",
    "gymnax": "gymnax",
    "brax": "brax",
}
"""The start of a name such as `envpool/Pong-v5`, and the module here that has its `make`."""

_INTERFACES = {"vector": "..batched.vector", "pettingzoo": "..games.pettingzoo"}
_BY_PACKAGE = {
    "mani_skill": "maniskill",
    "envpool": "envpool",
    "mjlab": "mjlab",
    "isaaclab": "isaac_lab",
    "isaacgymenvs": "isaac_gym",
}


def split_name(name: str) -> tuple[str, str | None, str]:
    """`module:family/task` as (module, the adapter's name, task). The module and the family may be missing."""
    module, _, rest = name.rpartition(":")
    family, slash, task = rest.partition("/")
    return (module, BATCHED[family], task) if slash and family in BATCHED else (module, None, rest)


def says_batched(source: Any) -> bool:
    """Whether a name or a factory shows, before anything is built, that it gives a batched simulator."""
    return bool(split_name(source)[1]) if isinstance(source, str) else size_parameter(source) is not None


def size_parameter(factory: Any) -> inspect.Parameter | None:
    try:
        return inspect.signature(factory).parameters.get("num_envs")
    except (TypeError, ValueError):
        return None


def packages_of(env: Any) -> list[str]:
    """The packages of its class and of its bases, nearest first."""
    return [base.__module__.partition(".")[0] for base in type(env).__mro__]


def adapter_for(layers: list[Any]) -> str | None:
    """The adapter for a built env, given with the envs that it wraps. None if it is a single env."""
    for position, layer in enumerate(layers):
        if named := vars(type(layer)).get("corral_adapter"):
            return str(named)
        family = _family_of(layer)
        if family is None and _keeps_conventions(layer, layers[position + 1 :]):
            continue
        is_sized = hasattr(layer, "num_envs") or family == "envpool"  # Before 1.2.2 it has no such attribute.
        if is_sized and (family in ("isaac_gym", "envpool") or hasattr(layer, "single_action_space")):
            outer_space = layer is not layers[0] and family == "maniskill" and layers[0].observation_space
            # ManiSkill's CPUGymWrapper, and others like it, take the batch axis away.
            unbatched = outer_space is not False and outer_space == layer.single_observation_space
            return None if unbatched else family or "vector"
    return None


def _family_of(env: Any) -> str | None:
    return next((_BY_PACKAGE[name] for name in packages_of(env) if name in _BY_PACKAGE), None)


def _keeps_conventions(layer: Any, inner: list[Any]) -> bool:
    """Whether it only wraps these envs, and is no adapter of the user's own, whose conventions may be others."""
    if not any(hasattr(env, "num_envs") for env in inner):
        return False
    metadata = getattr(layer, "metadata", None) or {}
    if "autoreset_mode" in metadata and metadata != getattr(inner[0], "metadata", None):
        return False
    is_forwarded = inspect.getattr_static(layer, "single_action_space", None) is None
    # These two have Gymnasium's interface already, so there is nothing to adapt.
    return is_forwarded or _family_of(inner[-1]) in ("mjlab", "isaac_lab")


def is_rsl_rl(env: Any) -> bool:
    """Whether it has the interface of rsl_rl's `VecEnv`, from which it need not inherit."""
    is_own = ("get_observations", "num_actions", "num_envs", "step")
    inherits = any(base.__name__ == "VecEnv" and "rsl_rl" in base.__module__ for base in type(env).__mro__)
    return inherits or (
        all(hasattr(env, name) for name in is_own) and not hasattr(env, "single_action_space")
    )


def is_functional(env: Any) -> bool:
    """Whether it is made of pure JAX functions. Its reset then takes a random key, where others take a seed."""
    try:
        first, *_ = inspect.signature(env.reset).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return False
    return first.name.endswith(("key", "rng")) and first.default is first.empty


def is_pettingzoo(env: Any) -> bool:
    """Whether it is meant to have one of PettingZoo's interfaces, in which the spaces are methods."""
    packages = set(packages_of(env))
    if any(inspect.ismethod(getattr(env, name, None)) for name in ("observation_space", "action_space")):
        return "pettingzoo" in packages or hasattr(env, "possible_agents")
    # A subclass with plain spaces is a mistake, unless it turns a game into another kind of env.
    is_wrapper = any(base.__name__.endswith("Wrapper") for base in type(env).__mro__)
    converts = is_wrapper or hasattr(env, "num_envs") or bool(packages & {"gymnasium", "gym"})
    return "pettingzoo" in packages and not converts


def load(adapter: str) -> Any:
    """The module of a family's adapter, or of one for an interface that many simulators share."""
    return importlib.import_module(_INTERFACES.get(adapter, f".{adapter}"), __package__)
