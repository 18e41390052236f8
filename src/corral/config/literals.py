"""Ordinary Python data as text that reads like Python, and back. Reading runs no code, and unpickles nothing."""

import ast
import collections
import datetime
import decimal
import enum
import fractions
import math
import pathlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

MOST_CHARACTERS = 2_000_000


class Missing(enum.Enum):
    LEFT_OUT = "..."


LEFT_OUT = Missing.LEFT_OUT
"""Stands in for a value that only a running program could hold."""


def to_literal(value: Any) -> str | None:
    """Text from which `from_literal` builds an equal value of the same types. None if there is no such text."""
    try:
        text = _write(value)
    except (ValueError, RecursionError):
        return None
    return text if len(text) <= MOST_CHARACTERS else None


def from_literal(text: str) -> Any:
    """The value that `to_literal` wrote as this text.

    Raises `ValueError`, with a phrase that completes "Use ...".
    """
    try:
        return _read(ast.parse(text.strip(), mode="eval").body)
    except (
        SyntaxError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        MemoryError,
    ):
        raise ValueError(
            """a Python value in quotes, such as "(1, 2)", "None" or "Path('maps')\""""
        ) from None


def _write(value: Any) -> str:
    # Types are compared exactly: a subclass may behave in ways that its base would lose.
    kind = type(value)
    if value is LEFT_OUT:
        return "..."
    if value is None or kind in (bool, str, bytes, float, range):
        return repr(value)
    if kind is int:  # Python refuses to read very long decimal numbers.
        return repr(value) if value.bit_length() < 2000 else hex(value)
    if kind is tuple:
        return f"({_joined(value)}{',' if len(value) == 1 else ''})"
    if kind in (set, frozenset):
        return f"{kind.__name__}([{', '.join(sorted(map(_write, value)))}])"
    if kind in _ARGUMENTS and type(getattr(value, "tzinfo", None)) in (type(None), datetime.timezone):
        name = "Path" if isinstance(value, pathlib.Path) else kind.__name__
        return f"{name}({_joined(_ARGUMENTS[kind](value))})"
    if kind.__module__.partition(".")[0] == "numpy" or kind is type:
        return _write_numpy(value)
    if isinstance(value, Mapping) and _adds_nothing(value, dict, collections.UserDict):
        return "{" + ", ".join(f"{_write(key)}: {_write(value[key])}" for key in value) + "}"
    if isinstance(value, Sequence) and _adds_nothing(value, list, collections.UserList):
        return f"[{_joined(value)}]"
    raise ValueError(kind)


def _joined(items: Iterable[Any]) -> str:
    texts = []
    length = 0
    for item in items:
        texts.append(_write(item))
        length += len(texts[-1])
        if length > MOST_CHARACTERS:
            raise ValueError("too long")
    return ", ".join(texts)


def _adds_nothing(container: Any, *usual: type) -> bool:
    """Whether a plain list or dict can stand in for this container, as it can for Hydra's."""
    if type(container) in usual or type(container).__module__.startswith("omegaconf."):
        return True
    added = set(dir(container)).difference(*map(dir, usual), ["data"])
    has_keys_as_attributes = "__getattr__" in added or getattr(container, "__dict__", None) is container
    return (
        not has_keys_as_attributes
        and "__missing__" not in added
        and all(name.startswith("_") for name in added)
    )


def _write_numpy(value: Any) -> str:
    numpy: Any = sys.modules.get("numpy")
    if isinstance(value, type):
        if numpy and value in numpy.sctypeDict.values():
            return f"numpy_type({numpy.dtype(value).name!r})"
        raise ValueError(value)
    if isinstance(value, numpy.dtype) and value.kind != "V":
        return f"dtype({str(value)!r})"
    is_scalar = isinstance(value, numpy.generic)
    if not (is_scalar or type(value) is numpy.ndarray) or value.size > MOST_CHARACTERS:
        raise ValueError(type(value))
    is_long_double = value.dtype.char in "gG"  # No Python float holds one.
    if value.dtype.kind not in "biufcSUmM" or is_long_double:
        raise ValueError(value.dtype)
    items = (value.astype("int64") if value.dtype.kind in "mM" else value).tolist()
    if is_scalar:
        return f"scalar({_joined([items, str(value.dtype)])})"
    shape = [] if value.size else [value.shape]
    return f"array({_joined([items, str(value.dtype), *shape])})"


def _read(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=value):
            return LEFT_OUT if value is ... else value
        case ast.Name(id=name):
            return {"inf": math.inf, "nan": math.nan}[name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_read(operand)
        case ast.List(elts=items):
            return [_read(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(map(_read, items))
        case ast.Set(elts=items):
            return set(map(_read, items))
        case ast.Dict(keys=keys, values=items):
            return dict(zip(map(_read, keys), map(_read, items), strict=True))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            return _BUILDERS[name](*map(_read, arguments))
    raise ValueError(node)


def _dtype(name: str) -> Any:
    import numpy

    return numpy.dtype(name)


def _array(items: Any, dtype: str, shape: tuple[int, ...] | None = None) -> Any:
    import numpy

    array = numpy.array(items, dtype)
    return array if shape is None else array.reshape(shape)


def _clock_arguments(value: datetime.time | datetime.datetime) -> list[Any]:
    return [value.isoformat(), value.fold] if value.fold else [value.isoformat()]


_ARGUMENTS: dict[type, Callable[[Any], Iterable[Any]]] = {
    complex: lambda value: (value.real, value.imag),
    bytearray: lambda value: [bytes(value)],
    slice: lambda value: (value.start, value.stop, value.step),
    pathlib.PosixPath: lambda value: [str(value)],
    pathlib.PurePosixPath: lambda value: [str(value)],
    collections.OrderedDict: lambda value: [dict(value)],
    collections.deque: lambda value: (list(value), value.maxlen),
    decimal.Decimal: lambda value: [str(value)],
    fractions.Fraction: lambda value: (value.numerator, value.denominator),
    datetime.timedelta: lambda value: (value.days, value.seconds, value.microseconds),
    datetime.date: lambda value: [value.isoformat()],
    datetime.time: _clock_arguments,
    datetime.datetime: _clock_arguments,
}
"""For each type that is written as a call, the arguments of that call."""

_BUILDERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (*_ARGUMENTS, set, frozenset, range)},
    "date": datetime.date.fromisoformat,
    "time": lambda text, fold=0: datetime.time.fromisoformat(text).replace(fold=fold),
    "datetime": lambda text, fold=0: datetime.datetime.fromisoformat(text).replace(fold=fold),
    "Path": pathlib.Path,
    "array": _array,
    "scalar": lambda item, dtype: _array(item, dtype)[()],
    "dtype": _dtype,
    "numpy_type": lambda name: _dtype(name).type,
}
"""All that a literal can call."""
