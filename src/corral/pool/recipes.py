"""Writes down how to build an env, in a form that a fresh interpreter can follow."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle

from corral.config import credentials
from corral.config.env_kwargs import storable
from corral.config.simulators import SimulatorConfig, Source, Variant
from corral.errors import ConfigError
from corral.host import own_modules
from corral.host.envs.build import Recipe


def make_recipes(config: SimulatorConfig, sources: Sequence[Source | Variant]) -> list[Recipe]:
    """One recipe per env. Envs with the same source share one, so it is pickled and imported once."""
    distinct = {id(source): source for source in sources}
    recipes = {key: _recipe(config, source) for key, source in distinct.items()}
    return [recipes[id(source)] for source in sources]


def plain_source(source: Source | Variant) -> Source:
    return source.source if isinstance(source, Variant) else source


def _kwargs_of(config: SimulatorConfig, source: Any) -> Mapping[str, Any]:
    return {**config.env_kwargs, **source.kwargs} if isinstance(source, Variant) else config.env_kwargs


def placed(recipes: Sequence[Recipe], placement: Mapping[str, Any]) -> list[Recipe]:
    """One worker's recipes, with its placement. Those that were one object still are."""
    copies = {id(recipe): {**recipe, "placement": placement} for recipe in recipes}
    return [copies[id(recipe)] for recipe in recipes]


def origin(source: Source) -> str:
    """The source's name and, where this process knows it, the module that defines the env."""
    entry = registry_entry(source)
    maker = entry.entry_point if entry else source
    module = maker if isinstance(maker, str) else getattr(maker, "__module__", "")
    return f"{source} {module}" if entry else str(module)


def import_name(source: Source) -> str | None:
    """`module:name` for anything that a new process could import, else None."""
    if isinstance(source, str):
        return source
    module, name = getattr(source, "__module__", "__main__"), getattr(source, "__qualname__", "")
    found: Any = functools.reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
    )
    return f"{module}:{name}" if module != "__main__" and found is source else None


def written_down(config: SimulatorConfig, source: Source | Variant | tuple[Source, ...]) -> dict[str, Any]:
    """The settings that build this env, or these envs, as data for a file.

    A setting that only Python can hold is None, and such an entry of `env_kwargs` is `LEFT_OUT`.
    """
    return {
        "env": import_names(source) if isinstance(source, tuple) else import_name(plain_source(source)),
        "env_kwargs": storable(_kwargs_of(config, source)),
        "wrappers": import_names(config.wrappers),
    }


def import_names(sources: Sequence[Source]) -> list[str | None] | None:
    names = [import_name(source) for source in sources]
    return names if all(names) else None


def _recipe(config: SimulatorConfig, given: Source | Variant) -> Recipe:
    source, kwargs = plain_source(given), _kwargs_of(config, given)
    credentials.require_revealed(kwargs)
    credentials.note(kwargs)
    for name in (source, *config.wrappers):
        if isinstance(name, str):  # An info may hold a class of that module, which is then unpickled here.
            own_modules.allow(name.rpartition(":")[0])
    elsewhere = config.backend != "inline" and not config.python
    spec = registry_entry(source) if elsewhere else None
    return {
        "source": _packed(config, source, "env factory"),
        "spec": spec and pickled(spec, f"The registry entry of {source}"),
        "kwargs": pickled(kwargs, "env_kwargs") if elsewhere else dict(kwargs),
        "wrappers": [_packed(config, wrapper, "wrapper") for wrapper in config.wrappers],
        "max_episode_steps": config.max_episode_steps,
    }


def registry_entry(source: Source) -> Any:
    """An id may be registered in this process alone, so its entry goes along."""
    gymnasium = sys.modules.get("gymnasium")
    return gymnasium.registry.get(source) if gymnasium and isinstance(source, str) else None


def _packed(config: SimulatorConfig, source: Source, role: str) -> Any:
    if isinstance(source, str) or config.backend == "inline":
        return source
    label = f"The {role} {getattr(source, '__qualname__', source)}"
    if not config.python:
        return pickled(source, label)
    if name := import_name(source):
        return name
    raise ConfigError(
        f"{label} cannot be sent to another Python. Put it in a module that {config.python} can import, "
        "and pass its name as 'module:name'."
    )


def pickled(value: Any, label: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(
            f"{label} cannot be sent to a worker: {error}. Create locks, open files, sockets and "
            "simulator handles inside the factory, not outside it."
        ) from None
