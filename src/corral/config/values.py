"""Parsers for single settings. Each takes a Python value, a TOML value or the text of a flag.

A parser raises `ValueError` with a phrase that completes "Use ...".
"""

import ast
import contextlib
import datetime
import math
import numbers
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Parser = Callable[[Any], Any]


_MOST_NAME_BYTES = 255
_MOST_PATH_BYTES = 4000


def native(value: Any) -> Any:
    """An array or a scalar of NumPy or torch as Python's own. Anything else stays as it is."""
    return value.tolist() if hasattr(type(value), "tolist") else value


def is_sequence(value: Any) -> bool:
    """Whether it is a list of any kind, such as Hydra's or an array. Text is none."""
    return isinstance(native(value), Sequence) and not isinstance(value, str | bytes | bytearray)


def _items(value: Any) -> list[Any]:
    return [native(one) for one in native(value)] if is_sequence(value) else [native(value)]


def _real(value: Any) -> float:
    """The value as a float, or NaN, which fails every range check."""
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return math.nan


def whole(low: int, high: int = 2**53 - 1) -> Parser:
    """A whole number, written as 1000000, 1_000_000 or 1e6. Floats are exact up to the default limit."""

    def parse(value: Any) -> int:
        real = _real(value)
        if real > high:
            raise ValueError(f"at most {high:,}")
        if not (real >= low and real.is_integer()):
            raise ValueError(f"a whole number of at least {low}, in digits with no commas")
        return int(real)

    return parse


def number(low: float, high: float = math.inf, *, above: bool = False) -> Parser:
    """A finite number in [low, high], or in (low, high] with `above`."""

    def parse(value: Any) -> float:
        real = _real(value)
        if not (math.isfinite(real) and low <= real <= high) or (above and real == low):
            relation = "above" if above else "of at least"
            lower = f" {relation} {low:g}" if low > -math.inf else ""
            upper = f" and at most {high:g}" if high < math.inf else ""
            raise ValueError(f"a number{lower}{upper}")
        return real

    return parse


positive = number(0, above=True)
fraction = number(0, 1)


def choice(*options: str) -> Parser:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value not in options:
            raise ValueError("one of " + ", ".join(options))
        return options[options.index(value)]

    return parse


def matching(pattern: str, expected: str) -> Parser:
    def parse(value: Any) -> str:
        if not re.fullmatch(pattern, str(value)):
            raise ValueError(expected)
        return str(value)

    return parse


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path")
    try:
        encoded = os.fsencode(value)
    except UnicodeEncodeError:
        raise ValueError("a path that this system can encode") from None
    if b"\0" in encoded:
        raise ValueError("a path with no null character")
    if len(encoded) > _MOST_PATH_BYTES or max(map(len, encoded.split(b"/"))) > _MOST_NAME_BYTES:
        raise ValueError(f"a path of at most {_MOST_PATH_BYTES} bytes, and {_MOST_NAME_BYTES} for each name")
    return os.path.expanduser(os.fsdecode(encoded))  # noqa: PTH111  (Path would drop the "./" of "./python")


def clearable(parse: Parser, nothing: Any) -> Parser:
    """The word `none` undoes what a file or a stored run has set."""
    return lambda value: nothing if _items(value) == ["none"] else parse(value)


def importable(value: Any) -> Any:
    """A name to look up in a worker, or the callable itself."""
    if callable(value):
        return value
    if not isinstance(value, str) or not value.strip():
        raise ValueError(
            "a name such as CartPole-v1 or module:name, or a function (not an env already built)"
        )
    return value.strip()


def function(value: Any) -> Any:
    """A function or a class of the user's, or its name as `module:name`."""
    is_built_module = hasattr(value, "state_dict") and not isinstance(value, type)
    if is_built_module or not (callable(value) or (isinstance(value, str) and ":" in value)):
        raise ValueError(
            "a function or a class, or its name as module:name (not a module that is already built)"
        )
    return importable(value)


def is_table(value: Any) -> bool:
    return isinstance(value, Mapping)


def one_or_several(item: Parser) -> Parser:
    """One item as it is, or a tuple of at least one."""

    def parse(value: Any) -> Any:
        if callable(value) or not is_sequence(value):
            return item(value)
        if not len(value):
            raise ValueError("a list with at least one entry")
        return listed(item)(value)

    return parse


def listed(item: Parser, *, commas: bool = False) -> Parser:
    """A tuple of items. A lone item counts as a list of one; with `commas`, so does "a,b"."""

    def parse(value: Any) -> tuple:
        items = _items(value)
        if commas:
            items = [part for one in items for part in (one.split(",") if isinstance(one, str) else [one])]
        return tuple(item(one) for one in items)

    return parse


def per_member(item: Parser) -> Parser:
    """One value for the whole population, or a tuple with one for each member."""

    def parse(value: Any) -> Any:
        values = listed(item)(value)
        return values[0] if len(values) == 1 else values

    return parse


def table(value: Any) -> dict[str, Any]:
    """A mapping, or flags of the form key=value. Such a value is read as TOML or Python, else taken as text."""
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ValueError("a table whose keys are text")
        return dict(value)
    pairs = _items(value)
    if not all(isinstance(pair, str) and "=" in pair for pair in pairs):
        raise ValueError("a table, or on the command line key=value pairs")
    return {key.strip(): _literal(text) for key, _, text in (pair.partition("=") for pair in pairs)}


def _literal(text: str) -> Any:
    # Python's spelling of a boolean would otherwise be text, and any text is true.
    source = text.lower() if text in ("True", "False") else text
    try:
        value = tomllib.loads(f"value = {source}")["value"]
    except (ValueError, RecursionError):
        return _python_value(text)
    return text if isinstance(value, datetime.date | datetime.time) else value


def _python_value(text: str) -> Any:
    """What TOML cannot say: None, a tuple, or a list or dict in Python's spelling. Anything else stays text."""
    if text == "None" or text.startswith(("(", "[", "{")):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(text)
    return text
