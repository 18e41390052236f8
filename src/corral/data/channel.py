"""Length-prefixed messages over a Unix socket."""

from __future__ import annotations

import array
import io
import operator
import pickle
import socket
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import sealing

_LENGTH = struct.Struct("<Q")
_FIRST_READ_BYTES = 1 << 14

PLAIN_RESULTS = (bytes, type(None))
"""Nobody can change a result of these types, so both sides keep the latest one beside its encoding."""


class _PortablePickler(pickle.Pickler):
    """Writes only what any Python with any NumPy can read. Other objects become their `repr`."""

    def reducer_override(self, value: Any) -> Any:
        # NumPy's own pickles name private modules that differ between its versions 1 and 2.
        if isinstance(value, np.ndarray):
            return np.ndarray, ((0,), "b"), np.asarray(value).__reduce__()[2]
        if isinstance(value, np.generic):
            return operator.getitem, (np.asarray(value), ())
        if isinstance(value, np.dtype) or any(value is kept for kept in _PORTABLE):
            return NotImplemented
        if isinstance(value, Mapping):
            return dict, (list(value.items()),)
        for kind in (tuple, list, int, float):
            if isinstance(value, kind):
                return kind, (kind(value),)  # type: ignore[arg-type]
        return str, (repr(value),)


_PORTABLE = (np.ndarray, np.dtype, operator.getitem, dict, tuple, list, int, float, str)


def encode(message: Any, portable: bool) -> bytes:
    """Frame a message. `portable` is for a reader in another interpreter."""
    if portable:
        stream = io.BytesIO()
        _PortablePickler(stream, protocol=4).dump(message)
        payload = stream.getvalue()
    else:
        import cloudpickle

        payload = cloudpickle.dumps(message)
    return _framed(payload)


def encode_reply(message: Any, portable: bool) -> bytes:
    """The same for a worker. Nothing of the user's lives in its `__main__`, so plain pickle is safe, and quicker."""
    try:
        return encode(message, portable) if portable else _framed(pickle.dumps(message, 5))
    except (pickle.PicklingError, AttributeError):  # A class that came here by value.
        return encode(message, portable)


def _framed(payload: bytes) -> bytes:
    return _LENGTH.pack(len(payload)) + payload


def send_descriptor(connection: socket.socket, descriptor: int, data: bytes = b"d") -> None:
    connection.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))])


def receive_connection(control: socket.socket) -> socket.socket:
    """The next socket that the other side has passed with `send_descriptor`."""
    descriptors = array.array("i")
    _, attached, _, _ = control.recvmsg(1, socket.CMSG_SPACE(descriptors.itemsize))
    if not attached:
        raise EOFError
    descriptors.frombytes(attached[0][2])
    connection = socket.socket(fileno=descriptors[0])
    connection.set_inheritable(False)
    return connection


def receive(connection: socket.socket) -> bytes | bytearray:
    """Read one message's payload. The two sides take turns, so a read never runs into the next message."""
    data = connection.recv(_FIRST_READ_BYTES)
    if len(data) < _LENGTH.size:
        raise EOFError
    (length,) = _LENGTH.unpack_from(data)
    received = len(data) - _LENGTH.size
    if received == length:
        return data[_LENGTH.size :]
    payload = bytearray(length)
    payload[:received] = data[_LENGTH.size :]
    while received < length:
        count = connection.recv_into(memoryview(payload)[received:])
        if count == 0:
            raise EOFError
        received += count
    return payload


def encode_result(method: str, result: Any, portable: bool) -> bytes:
    """The reply to a request that succeeded."""
    try:
        return encode_reply((True, result), portable)
    except Exception as error:
        if method == "step" and not portable:
            return encode_reply((True, sealing.sealed(result)), portable)
        if method != "call":
            raise
        # The caller asked for something like a lock or a simulator's handle. The worker is sound.
        problem = (min(result[0]), type(error).__name__, f"the result cannot leave its worker ({error})")
        return encode((True, ({}, problem)), portable=True)
