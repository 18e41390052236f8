"""Gets a step's reply out of its worker when an info holds something that pickle cannot carry."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

_AS_TEXT = (
    "info{} holds a {}, which cannot leave its worker's process ({}), so you get its repr. "
    "To get more, have the env give numbers, text, arrays, lists or dicts."
)
_PLAIN = (str, bytes, int, float, bool, type(None))


def sealed(reply: Any) -> Any:
    """The reply with each object in its infos pickled apart. One that fails arrives as its `repr`, with a warning."""
    if not isinstance(reply, dict):
        return reply
    warnings = list(reply.get("warnings", ()))
    infos = {name: _sealed(reply[name], "", warnings) for name in ("info", "final_info") if name in reply}
    return {**reply, "warnings": warnings, **infos}


def _sealed(value: Any, path: str, warnings: list[str]) -> Any:
    if type(value) in _PLAIN or (isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject):
        return value
    if type(value) is dict:
        return {
            _sealed(key, path, warnings): _sealed(part, f"{path}[{key!r}]", warnings)
            for key, part in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(_sealed(part, path, warnings) for part in value)
    if type(value) is np.ndarray and value.dtype.kind == "O":
        copy = np.empty(value.shape, object)
        for index in np.ndindex(value.shape):
            copy[index] = _sealed(value[index], path, warnings)
        return copy
    return _Sealed(value, path, warnings)


class _Sealed:
    """Becomes the value again when it is unpickled."""

    def __init__(self, value: Any, path: str, warnings: list[str]) -> None:
        import cloudpickle

        payload: bytes | str
        try:
            payload = cloudpickle.dumps(value)
        except Exception as error:
            payload = type(error).__name__
        self._arguments = (payload, repr(value), path, type(value).__name__, warnings)

    def __reduce__(self) -> tuple:
        return _opened, self._arguments


def _opened(payload: bytes | str, text: str, path: str, kind: str, warnings: list[str]) -> Any:
    """`payload` is a pickle, or the error in its place. `warnings` is the very list that the reply arrives with."""
    if isinstance(payload, bytes):
        try:
            return pickle.loads(payload)
        except Exception as error:
            payload = type(error).__name__
    warnings.append(_AS_TEXT.format(path, kind, payload))
    return text
