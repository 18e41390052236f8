"""Copies of an env that take the side effects of its methods, so that the one that is playing has none.

A real copy will not do. Many simulators cannot be copied, `EzPickle` builds a new env that has forgotten its
curriculum, and either costs far more than a goal function. A stand-in copies each attribute when it is first read.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import enum
import functools
import random
import types
from typing import Any

import numpy as np

_ORIGIN = "corral_origin"
_SHARED = (type(None), int, float, str, bytes, np.generic, type, types.ModuleType, enum.Enum)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def stand_in(value: Any, made: dict[int, tuple[Any, Any]] | None = None) -> Any:
    """Something that behaves as the value does, and that can change without changing the value.

    What Python cannot copy, such as a connection to a physics server, is shared.
    `made` has each value so far and its stand-in, by the value's id, so that two names for one thing stay so.
    """
    if isinstance(value, _SHARED):
        return value
    made = {} if made is None else made
    if id(value) in made:
        return made[id(value)][1]
    result = _shell(value, made)
    made[id(value)] = value, result
    if result is not value:
        _fill(result, value, made)
    return result


def _shell(value: Any, made: dict[int, tuple[Any, Any]]) -> Any:
    """The stand-in, without those of its parts that may lead back to it."""
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, stand_in(value.__self__, made))
    if isinstance(value, functools.partial):
        function, arguments, keywords = stand_in((value.func, value.args, value.keywords), made)
        return functools.partial(function, *arguments, **keywords)
    if isinstance(value, types.FunctionType):
        return _with_empty_cells(value) if value.__closure__ else value
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(stand_in(part, made) for part in value)
    if type(value) is tuple:
        return tuple(stand_in(part, made) for part in value)
    with contextlib.suppress(Exception):
        if isinstance(value, (dict, list, set, collections.deque, types.SimpleNamespace)):
            return copy.copy(value)
        if isinstance(value, _GENERATORS):
            return copy.deepcopy(value)
        with contextlib.suppress(TypeError):  # Which says that some of the class is written in C.
            if hasattr(value, "__dict__") or hasattr(value, "__slots__"):
                return _lazy_copy(value, made)
        if hasattr(value, "__deepcopy__"):  # Arrays, tensors, and MuJoCo's model and data.
            return copy.deepcopy(value)
    return value


def _fill(result: Any, value: Any, made: dict[int, tuple[Any, Any]]) -> None:
    if isinstance(value, dict):
        for key, part in value.items():
            dict.__setitem__(result, key, stand_in(part, made))  # A subclass may be frozen.
    elif isinstance(value, (list, collections.deque)):
        for index, part in enumerate(value):
            result[index] = stand_in(part, made)
    elif isinstance(value, types.SimpleNamespace):
        _fill(vars(result), vars(value), made)
    elif isinstance(value, types.FunctionType):
        for new, old in zip(result.__closure__, value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # A variable that has no value yet.
                new.cell_contents = stand_in(old.cell_contents, made)
    elif issubclass(type(result), _Lazy) and hasattr(type(value), "__slots__"):
        for slot in _slots_of(type(value)):
            with contextlib.suppress(AttributeError):
                slot.__set__(result, stand_in(slot.__get__(value), made))


def _with_empty_cells(function: Any) -> Any:
    cells = tuple(types.CellType() for _ in function.__closure__)
    result = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _lazy_copy(value: Any, made: dict[int, tuple[Any, Any]]) -> Any:
    kind: type = type(value)
    result: Any = object.__new__(_lazy_class(kind))
    object.__getattribute__(result, "__dict__")[_ORIGIN] = getattr(value, "__dict__", {}), made
    return result


@functools.lru_cache(maxsize=None)
def _lazy_class(kind: type) -> type:
    return types.new_class(kind.__name__, (_Lazy, kind))


def _slots_of(kind: type) -> list[Any]:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


class _Lazy:
    """The first base of a stand-in's class. It takes each attribute from the origin when that is first read."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Keeps the class out of any registry of the user's."""

    def __del__(self) -> None:
        """Closes nothing, since the origin still needs what they share."""

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return type(self).__bases__[1]
        own = object.__getattribute__(self, "__dict__")
        if name not in own and _ORIGIN in own:
            original, made = own[_ORIGIN]
            if name == "__dict__":
                del own[_ORIGIN]
                own.update({key: stand_in(part, made) for key, part in original.items() if key not in own})
            elif name in original:
                own[name] = stand_in(original[name], made)
        return object.__getattribute__(self, name)
