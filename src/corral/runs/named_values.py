"""Finds what a function reads from outside itself, and the arrays that an object holds."""

import contextlib
import dis
import io
import pickle
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from corral.data.tensors import is_tensor
from corral.policy.loaded import Policy

_Path = tuple[str, ...]
"""A variable's name, and the attributes and keys that follow it."""


def named_by(function: types.FunctionType) -> tuple[list[Any], list[Any]]:
    """The globals that it reads, and the variables of enclosing functions.

    Of `args.size` or `options["size"]` that is the one part, so the seed beside it does not count.
    """
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    cells = {name: cell.cell_contents for name, cell in pairs if cell != types.CellType()}
    variables = {
        name: one for name, one in function.__globals__.items() if name not in ("__name__", "__file__")
    }
    return (
        [*_loaded(function.__code__, ("LOAD_GLOBAL", "LOAD_NAME"), variables).values()],
        [*_loaded(function.__code__, ("LOAD_DEREF",), cells).values()],
    )


def _loaded(code: types.CodeType, loads: tuple[str, ...], scope: Mapping[str, Any]) -> dict[_Path, Any]:
    found = {}
    instructions = list(dis.get_instructions(code))
    for place, one in enumerate(instructions):
        if one.opname in loads and one.argval in scope:
            path, value = _part_taken((one.argval,), scope[one.argval], iter(instructions[place + 1 :]))
            found[path] = value
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found |= _loaded(inner, loads, scope)
    return found


def _part_taken(path: _Path, value: Any, following: Iterator[dis.Instruction]) -> tuple[_Path, Any]:
    """As far as the instructions after its load only take attributes, or entries under constant keys."""
    for one in following:
        if one.opname == "LOAD_ATTR" and not isinstance(value, type | types.ModuleType):
            parts = attribute(value, "__dict__") or {}
        elif one.opname == "LOAD_CONST" and isinstance(one.argval, str) and _is_subscript(next(following)):
            parts = value if isinstance(value, dict) else {}
        else:
            break
        if one.argval not in parts:
            break
        path, value = (*path, one.argval), parts[one.argval]
    return path, value


def _is_subscript(instruction: dis.Instruction) -> bool:
    """Python 3.14 has the second form."""
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def attribute(value: Any, name: str) -> Any:
    """Without `__getattr__`, by which a proxy may answer to any name, or do anything."""
    try:
        return object.__getattribute__(value, name)
    except AttributeError:
        return None


def arrays_in(value: Any) -> list[Any]:
    """The arrays and tensors that a pickle of it would hold, such as a network's weights or a table's columns."""
    finder = _ArrayFinder()
    with contextlib.suppress(Exception):  # Pickling runs the object's own code, which may refuse in any way.
        finder.dump(value)
        return finder.found
    return []


class _ArrayFinder(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: list[Any] = []

    def persistent_id(self, value: Any) -> str | None:
        """Pickling goes no further into a value for which this gives a name."""
        if isinstance(value, Policy):  # The rest of it is room to act in.
            self.found.append(value.trained.weights)
        elif is_tensor(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            self.found.append(value)
        elif not (isinstance(value, type | types.FunctionType) or _is_generator(value)):
            return None
        return "left out"


def _is_generator(value: Any) -> bool:
    """Its state is an array too, but one that differs in every process."""
    return type(value).__module__.startswith("numpy.random") or type(value).__name__ == "Generator"
