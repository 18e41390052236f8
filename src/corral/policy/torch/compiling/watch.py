"""Finds out whether the user's Python does the same at every call, so that a recording may take its place.

It does if all that it can reach is known to be pure or is plain data, and none of that data changes.
"""

import contextlib
import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.policy.architecture import Architecture
from corral.policy.torch.compiling.purity import UNCHANGING, is_pure, is_users
from corral.policy.torch.members import OverMembers
from corral.policy.torch.private import version

_MOST_VALUES = 50_000
_LARGEST_ARRAY_BYTES = 1 << 22
_ABSENT = object()
_LOOKS_UP_ANY_NAME = {"getattr", "attrgetter", "__dict__"}
_BOOKKEEPING = ("_abc_impl", "_is_protocol")
"""What Python itself puts into classes, beside names with two underscores."""


class PythonWatch:
    """Follows the user's code through the calls that it is `watching`, and remembers what that code can reach."""

    def __init__(self, architecture: Architecture, extra_loss: Any = None) -> None:
        """It starts from the templates of the architecture's modules, and from any `extra_loss`."""
        modules = architecture.modules.values()
        self.obstacle: str | None = None
        """The first reason found why the code may not do the same again."""
        self._roots = {f"the {module.role}": module.template for module in modules} | {
            "extra_loss": extra_loss
        }
        self._lent = {(id(holder), key) for module in modules for holder, key in module.set_for_each_call()}
        self._device = torch.device(architecture.device).type
        self._reached: dict[int, Any] = {}
        self._values: list[tuple[str, Callable[[], Any], Any]] = []
        """Each one's name, a function that reads it, and what that gave at first."""
        self._unread: set[CodeType] = set()
        """The user's functions that are within reach, and have not run yet."""
        self._modules: list[ModuleType] = []
        self._attributes: set[str] = set()
        """The names that the code has used so far. Of a Python module, only those are within reach."""
        self._followed: set[tuple[int, str]] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._surviving():
            for name, root in self._roots.items():
                self._reach(root, name)
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            with torch.autograd.set_multithreading_enabled(
                False
            ):  # A GPU's backward pass has its own thread.
                yield
        finally:
            sys.settrace(before)
        self.look_for_changes()

    def look_for_changes(self) -> None:
        for name, read, first in self._values:
            if (now := read()) is not first and not _are_equal_data(now, first):
                self._note(f"{name} has changed, and your code can read it")
                return

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """Looking into an object may run its code, or go too deep. That must not end the run."""
        try:
            yield
        except Exception as error:
            self._note(f"your code uses an object that cannot be looked into: {error!r}")

    def _note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def _on_call(self, frame: FrameType, *_: Any) -> None:
        if frame.f_code is OverMembers.in_turns.__code__:
            self._note("members take turns, since vmap cannot stack your code")
        if frame.f_code in self._unread:
            self._unread.remove(frame.f_code)
            with self._surviving():
                self._read(frame)

    def _read(self, frame: FrameType) -> None:
        """Reach for all that a function names, before it runs."""
        code = frame.f_code
        self._unread.update(one for one in code.co_consts if isinstance(one, CodeType))
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname.endswith("_GLOBAL") or instruction.opname == "LOAD_NAME":
                self._follow(frame.f_globals, name, name)
                if name not in frame.f_globals:
                    self._reach(frame.f_builtins.get(name), name)
            elif instruction.opname == "IMPORT_NAME":
                self._reach(sys.modules.get(name, _ABSENT), f"an import of {name}")
                self._reach(sys.modules.get(name.partition(".")[0]), name)
        self._attributes.update(code.co_names, (one for one in code.co_consts if isinstance(one, str)))
        for module in self._modules:  # The list grows meanwhile.
            takes_all = is_users(module.__name__) and self._attributes & _LOOKS_UP_ANY_NAME
            for name in sorted(vars(module) if takes_all else self._attributes & vars(module).keys()):
                if not name.startswith("__"):
                    self._follow(vars(module), name, f"{module.__name__}.{name}")
            if is_users(module.__name__):
                self._keep_keys(vars(module), module.__name__, among=frozenset(self._attributes))

    def _follow(self, holder: Mapping[Any, Any], key: Any, name: str) -> None:
        if (id(holder), key) not in self._followed and (id(holder), key) not in self._lent:
            self._followed.add((id(holder), key))
            self._keep(name, functools.partial(holder.get, key, _ABSENT))
            self._reach(holder.get(key), name)

    def _keep(self, name: str, read: Callable[[], Any]) -> None:
        self._values.append((name, read, read()))
        if len(self._values) > _MOST_VALUES:
            self._note(f"your code can read over {_MOST_VALUES:,} Python values, such as {name}")

    def _keep_keys(self, holder: Mapping[str, Any], name: str, among: frozenset[str]) -> None:
        self._keep(name, lambda: len(among & holder.keys()))

    def _reach(self, value: Any, name: str) -> None:
        if isinstance(value, UNCHANGING):
            if is_users(type(value).__module__):
                self._reach(type(value), name)
            return
        if self.obstacle or id(value) in self._reached:
            return
        self._reached[id(value)] = value
        if isinstance(value, ModuleType):
            self._modules.append(value)
        elif isinstance(value, Tensor | np.ndarray):
            self._reach_array(value, name)
        elif isinstance(value, type):
            self._reach_class(value, name)
        elif isinstance(value, FunctionType):
            self._reach_function(value, name)
        elif (parts := _parts(value)) is not None:
            for part in parts:
                self._reach(part, name)
        elif isinstance(value, dict | list | tuple | set | frozenset):
            self._reach_items(value, name)
            self._reach_attributes(value, name)
        elif hasattr(value, "__qualname__") and type(value).__module__.startswith(("builtins", "numpy")):
            self._require(is_pure(value), name)
        else:
            is_plain = hasattr(value, "__dict__") or type(value).__module__ in ("typing", "types")
            self._require(is_plain, name)
            self._reach_attributes(value, name)

    def _require(self, is_known: bool, name: str) -> None:
        if not is_known:
            self._note(f"your code uses {name}, which may do something else at each call")

    def _reach_array(self, array: Tensor | np.ndarray, name: str) -> None:
        """A recording reads a tensor on its own device afresh at each call. Any other array may be copied into it."""
        if isinstance(array, Tensor):
            self._require(array.layout == torch.strided, name)
            is_copied = array.device.type != self._device
            if not self.obstacle:
                self._keep(name, array.data_ptr)
            if is_copied:
                self._keep(name, functools.partial(version, array))
        elif array.dtype.hasobject or array.nbytes > _LARGEST_ARRAY_BYTES:
            self._note(f"{name} is a NumPy array that cannot be checked for changes. Make it a tensor")
        else:
            self._keep(name, array.tobytes)

    def _reach_class(self, kind: type, name: str) -> None:
        self._reach(type(kind), name)
        for ancestor in kind.__mro__:
            if not is_users(ancestor.__module__):
                self._require(is_pure(ancestor), name)
                continue
            attributes = vars(ancestor)
            self._keep(ancestor.__name__, functools.partial(len, attributes))
            for key, value in attributes.items():
                is_field = type(value).__name__ == "_tuplegetter"
                is_pythons = key.startswith("__") or key in _BOOKKEEPING
                if not is_field and key != "__repr__" and (callable(value) or not is_pythons):
                    self._keep(f"{ancestor.__name__}.{key}", functools.partial(attributes.get, key))
                    self._reach(value, name if is_pythons else f"{ancestor.__name__}.{key}")

    def _reach_function(self, function: FunctionType, name: str) -> None:
        if wrapped := getattr(function, "__wrapped__", None):
            self._reach(wrapped, name)
        if not is_users(function.__globals__.get("__name__", "__main__")):
            is_decorated = wrapped and function.__globals__["__name__"].startswith(("torch.", "contextlib"))
            self._require(is_pure(function) or bool(is_decorated and is_users(function.__module__)), name)
            return
        self._unread.add(function.__code__)
        self._keep(name, functools.partial(getattr, function, "__code__"))
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._keep(key, functools.partial(_contents, cell))
            self._reach(_contents(cell, None), key)
        for part in (function.__defaults__, function.__kwdefaults__):
            self._reach(part, f"a default argument of {function.__name__}")
        self._reach_attributes(function, function.__name__)

    def _reach_items(self, container: Any, name: str) -> None:
        if isinstance(container, dict):
            self._keep(name, functools.partial(len, container))
            for key in list(container):
                self._follow(container, key, f"{name}[{key!r}]")
            return
        if isinstance(container, list | set):
            first = list(container)
            self._keep(
                name, lambda: len(container) == len(first) and all(map(operator.is_, container, first))
            )
        self._require(len(container) <= _MOST_VALUES, name)
        for item in container:
            self._reach(item, name)

    def _reach_attributes(self, value: Any, name: str) -> None:
        self._reach(type(value), name)
        attributes = getattr(value, "__dict__", None)
        if attributes is None:
            return
        # Corral gives a linear layer another `forward` when it first stacks it.
        ignored = {"forward", *(key for holder, key in self._lent if holder == id(attributes))}
        self._keep(name, lambda: len(attributes.keys() - ignored))
        owner = type(value).__name__ if isinstance(value, torch.nn.Module) else name
        for key in list(attributes):
            self._follow(attributes, key, f"{owner}.{key}")


def _parts(value: Any) -> list[Any] | None:
    """What a bound method or another of Python's wrappers is made of. None if it is no such thing."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, MethodDescriptorType) and not is_users(value.__objclass__.__module__):
        return [value.__objclass__]
    if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
        return [value.__self__]
    return None


def _contents(cell: Any, default: Any = _ABSENT) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def _are_equal_data(first: Any, second: Any) -> bool:
    return type(first) is type(second) and isinstance(first, UNCHANGING) and bool(first == second)
