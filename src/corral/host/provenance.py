"""Says which code a worker's envs are made of: each file's hash, and each installed simulator's version."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.util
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
    """Of what the recipes name, the classes of these built envs, and their helpers. Nothing new is imported."""
    distinct = {id(recipe): recipe for recipe in recipes}.values()
    named = {module for recipe in distinct for module in _modules_named_by(recipe)}
    layers = [layer for env in envs for layer in build.layers(env)]
    classes = {base.__module__ for layer in layers for base in type(layer).__mro__}
    found: Provenance = {}
    names = sorted({*named, *classes, *_ENGINES})
    for name in names:  # The list grows on the way.
        package = name.partition(".")[0]
        file = getattr(sys.modules.get(name), "__file__", None)
        if not file or package in _NOT_THE_ENVS:
            continue
        is_installed = name in _ENGINES or {"site-packages", "dist-packages"} & set(Path(file).parts)
        if is_installed and (version := _version_of(package)):
            found.setdefault(package, {})["version"] = version
        if name in named or not is_installed:
            with contextlib.suppress(OSError):  # It may be in an archive.
                source = Path(file).read_bytes()
                found.setdefault(name, {}).update(file=file, sha256=hashlib.sha256(source).hexdigest())
                names += [] if is_installed else sorted(_helpers_of(name, source) - {*names})
    return found


def _helpers_of(name: str, source: bytes) -> set[str]:
    """The modules that this one imports at its top level, of those in its own folder or below."""
    module = sys.modules[name]
    imported = set()
    with contextlib.suppress(SyntaxError, ValueError, ImportError):  # It may be compiled, or edited by now.
        for node in ast.parse(source).body:
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                parent = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), module.__package__
                )
                imported |= {parent, *(f"{parent}.{alias.name}" for alias in node.names)}
    folder = Path(str(module.__file__)).parent
    files = {one: Path(getattr(sys.modules.get(one), "__file__", None) or "") for one in imported}
    libraries = (Path(sys.prefix, "lib"), Path(sys.base_prefix, "lib"))  # A project may hold its own Python.
    return {
        one for one, file in files.items() if folder in file.parents and not {*libraries} & {*file.parents}
    }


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
