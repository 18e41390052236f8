"""Says which code a worker's envs are made of: each file's hash, and each installed simulator's version."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import sys
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator

from .envs import build

Provenance = Dict[str, Dict[str, str]]
"""By module: its `file` and `sha256`, or the `version` of an installed package."""

_ENGINES = (
    *("gymnasium", "gym", "pettingzoo", "mujoco", "mujoco_warp", "dm_control", "pybullet", "Box2D", "ale_py"),
    *("sapien", "mani_skill", "envpool", "mjlab", "isaaclab", "isaacgymenvs", "mujoco_playground", "gymnax"),
    *("brax", "habitat_sim", "vizdoom"),
)
"""Packages that decide what an env does, even where no class of the env comes from them."""
_NOT_THE_ENVS = ("corral", "corral_host", "__main__", "builtins", "typing", "abc", "functools")


def provenance_of(recipes: Iterable[build.Recipe], envs: Iterable[Any]) -> Provenance:
    """Of what the recipes name, and of the classes of these built envs. Nothing new is imported."""
    distinct = {id(recipe): recipe for recipe in recipes}.values()
    named = {module for recipe in distinct for module in _modules_named_by(recipe)}
    layers = [layer for env in envs for layer in build.layers(env)]
    classes = {base.__module__ for layer in layers for base in type(layer).__mro__}
    found: Provenance = {}
    for name in sorted({*named, *classes, *_ENGINES}):
        package = name.partition(".")[0]
        file = getattr(sys.modules.get(name), "__file__", None)
        if not file or package in _NOT_THE_ENVS:
            continue
        is_installed = name in _ENGINES or {"site-packages", "dist-packages"} & set(Path(file).parts)
        if is_installed and (version := _version_of(package)):
            found.setdefault(package, {})["version"] = version
        if name in named or not is_installed:
            with contextlib.suppress(OSError):  # It may be in an archive.
                digest = hashlib.sha256(Path(file).read_bytes()).hexdigest()
                found.setdefault(name, {}).update(file=file, sha256=digest)
    return found


def _modules_named_by(recipe: build.Recipe) -> Iterator[str]:
    for source in (recipe["source"], *recipe["wrappers"]):
        if isinstance(source, str):
            yield source.rpartition(":")[0]
        else:
            factory = pickle.loads(source) if isinstance(source, bytes) else source
            yield str(getattr(getattr(factory, "func", factory), "__module__", ""))


def _version_of(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    if version:
        return str(version)
    from importlib import metadata  # It is slow to import, and few packages need it.

    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
