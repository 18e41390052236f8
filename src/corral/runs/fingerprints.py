"""Checksums of the user's code that no file vouches for, such as a notebook's classes.

A checksum follows what the code does and the values that it names. Comments, file names and line numbers do not count.
"""

import contextlib
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from corral.algorithms.config import Config
from corral.config.env_kwargs import left_out, storable
from corral.config.literals import to_literal
from corral.data.tensors import is_tensor, loaded_torch, to_numpy
from corral.policy.factories import find
from corral.pool.recipes import import_name, registry_entry
from corral.runs.named_values import arrays_in, attribute, named_by
from corral.runs.stored_settings import CODE

_DEEPEST = 40
_SCALARS = (bool, int, float, complex, str, bytes, range, np.generic, np.dtype, Path, types.NoneType)
_HOLD_SETTINGS = ("argparse", "types", "gymnasium.spaces")
"""The modules whose objects are read as the user's own are."""
_WRAPPED = ("__wrapped__", "__func__", "func", "fget")
"""Where decorators, static methods and properties keep what they call."""
_AS_BEGUN: dict[str, str] = {}
"""By the checksum that something had when a run of this process ended, the one that it had when that run began."""


def fingerprints(config: Config) -> dict[str, dict[str, str]]:
    """By setting, the `name` and the `checksum` of what it holds.

    An env or a callback that has an import name needs none: workers vouch for the first, and its name for the second.
    """
    envs = [_registered(source) for source in config.env_sources(config.listed_envs or 1)]
    found = {
        key: _fingerprint(sources, with_state=key != "callbacks")
        for key, sources in {"env": envs, "wrappers": config.wrappers, "callbacks": config.callbacks}.items()
        if not all(map(import_name, sources))
    }
    for key in left_out(storable(config.env_kwargs)):
        found[f"env_kwargs.{key}"] = _fingerprint([config.env_kwargs[key]])
    for key in ("member_env_kwargs", "eval_env_kwargs"):
        if to_literal(getattr(config, key)) is None:
            found[key] = _fingerprint([getattr(config, key)])
    for key in CODE:
        source = getattr(config, key)
        if callable(source) or (isinstance(source, str) and ":" in source):
            found[key] = _fingerprint([find(source, key)], goes_by_files=False)
    for key in ("init", "teacher"):
        if not isinstance(agent := getattr(config, key), str | None):
            found[key] = _fingerprint([agent.as_policy().trained.weights]) | {"name": "a policy"}
    return found


def allow_for_run(config: Config, as_begun: Mapping[str, Mapping[str, str]]) -> None:
    """At a run's end: what its code has done to its own variables, such as gathering results, makes no other code."""
    for key, now in fingerprints(config).items():
        if key in as_begun:
            _AS_BEGUN[now["checksum"]] = as_begun[key]["checksum"]


def _registered(source: Any) -> Any:
    """An id that was registered with a class of this program stands for that class."""
    entry = registry_entry(source)
    if entry is None or not callable(entry.entry_point) or import_name(entry.entry_point):
        return source
    return functools.partial(entry.entry_point, **entry.kwargs)


def _fingerprint(sources: Any, with_state: bool = True, goes_by_files: bool = True) -> dict[str, str]:
    digest = hashlib.sha256()
    for part in _Reader(with_state, goes_by_files).parts(tuple(sources), depth=0):
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
        digest.update(b"\0")
    checksum = digest.hexdigest()[:12]
    return {
        "name": ", ".join(dict.fromkeys(map(_name, sources))),
        "checksum": _AS_BEGUN.get(checksum, checksum),
    }


def _name(source: Any) -> str:
    source = source.func if isinstance(source, functools.partial) else source
    return source if isinstance(source, str) else attribute(source, "__name__") or type(source).__name__


class _Reader:
    """Takes a value apart into pieces that are the same in every process."""

    def __init__(self, with_state: bool, goes_by_files: bool) -> None:
        """Unless `with_state`, only constants count: a callback's objects are mostly its logs.

        If it `goes_by_files`, a module's file stands for its variables, which workers import afresh.
        """
        self._with_state = with_state
        self._goes_by_files = with_state and goes_by_files
        self._seen: dict[int, Any] = {}

    def parts(self, value: Any, depth: int) -> Iterator[str | bytes | memoryview]:
        if isinstance(value, _SCALARS):
            yield repr(value)
        elif isinstance(value, types.ModuleType):
            file = _own_file(value)
            yield file.read_bytes() if file and value.__name__ != "__main__" else value.__name__
        elif isinstance(value, set | frozenset):
            is_counted = self._with_state or isinstance(value, frozenset)
            yield from sorted(repr(one) for one in value if is_counted and isinstance(one, _SCALARS))
        elif isinstance(value, type | types.FunctionType) and not _is_own(value):
            yield f"{value.__module__}:{value.__qualname__}"
            yield from self.parts(getattr(value, "__wrapped__", None), depth + 1)
        elif is_tensor(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            yield from _numbers(value) if self._with_state else ()
        elif depth < _DEEPEST and (isinstance(value, tuple) or id(value) not in self._seen):
            self._seen[id(value)] = value  # Kept, so that no other object gets its id.
            for one in self._contents(value):
                yield from self.parts(one, depth + 1)

    def _contents(self, value: Any) -> list[Any]:
        if isinstance(value, tuple):
            return ["(", *value, ")"]
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, types.FunctionType):
            named, cells = named_by(value)
            if self._goes_by_files and value.__module__ != "__main__" and value.__module__ in sys.modules:
                named = [sys.modules[value.__module__], *filter(callable, named)]
            return [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *named, *cells]
        if isinstance(value, type):
            own = {name: one for name, one in vars(value).items() if _is_users(name, one)}
            return [value.__bases__, *((name, to_literal(one) or one) for name, one in own.items())]
        if isinstance(value, functools.partial):
            return [value.func, value.args, *value.keywords.items()]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        wrapped = [one for name in _WRAPPED if callable(one := attribute(value, name))]
        return [
            type(value),
            attribute(value, "__name__"),
            *wrapped,
            *(_state(value) if self._with_state else ()),
        ]


def _numbers(value: Any) -> Iterator[str | memoryview]:
    """Of an array or a tensor, without a copy where that can be."""
    yield f"{tuple(value.shape)} {value.dtype}"
    if not is_tensor(value):
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return
    # It may be sparse, have escaped from vmap, or be on a broken GPU.
    with contextlib.suppress(RuntimeError):
        yield to_numpy(value.detach().reshape(-1).contiguous().view(loaded_torch().uint8)).data


def _state(value: Any) -> list[Any]:
    """What an object holds. Its private attributes are mostly caches and handles, so there only arrays count."""
    if isinstance(value, dict):  # One that comes from a set, or a file of weights, has its keys in any order.
        return sorted(value.items(), key=lambda item: item[0] if isinstance(item[0], str) else "")
    if isinstance(value, list):
        return value
    if callable(as_list := attribute(value, "tolist")):  # An array of another library.
        return [repr(as_list())]
    public = [item for item in (attribute(value, "__dict__") or {}).items() if not item[0].startswith("_")]
    if _is_own(type(value)) or type(value).__module__.startswith(_HOLD_SETTINGS):
        return [*public, *arrays_in(value)]
    # A library's object may lead to all that the process has done, as a logger does.
    return [to_literal(value), *((name, to_literal(one)) for name, one in public), *arrays_in(value)]


def _is_users(name: str, value: Any) -> bool:
    """Whether the user wrote this attribute of a class. Python and its libraries keep notes of their own there.

    Building an env often writes into its class's `metadata`, such as the frame rate.
    """
    is_method = isinstance(value, types.FunctionType | staticmethod | classmethod | property)
    return is_method or not (name == "metadata" or name.startswith(("__", "_abc_", "_is_")))


def _is_own(code: Any) -> bool:
    """Whether a class or a function is the user's, and not Python's, Corral's or an installed package's."""
    name = str(code.__module__)
    return name == "__main__" or name not in sys.modules or _own_file(sys.modules[name]) is not None


def _own_file(module: types.ModuleType) -> Path | None:
    file = Path(vars(module).get("__file__") or "")
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    is_pythons = file.is_relative_to(sysconfig.get_path("stdlib"))
    is_corrals = module.__name__.partition(".")[0] == "corral"
    return file if file.is_file() and not (is_installed or is_pythons or is_corrals) else None
