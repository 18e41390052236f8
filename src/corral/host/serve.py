"""A worker's request loop: call methods of one entry object, and answer with results or failures."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from ..data import channel, history, sealing
from ..data.refusal import hint_of, onset_of
from ..data.shared import COMMON, Layout, map_arrays
from .envs.build import IsBatched, Refusal, look_up
from .progress import IDLE, IMPORT, PHASE, Progress
from .provenance import provenance_of
from .simulators.deployment import deployment_of
from .waiting import Vigil

_OWN_MODULES = ("corral.", "corral_host.")
_STEP = ("step", ())


class Dispatcher:
    """Holds the entry object: a host, or an actor. Every backend runs requests through this."""

    def __init__(self, progress: Progress, memory_descriptor: int) -> None:
        self._progress = progress
        self._memory_descriptor = memory_descriptor
        self._entry: Any = None
        self._token: str | None = None
        self._server: Any = None
        self.stays_awake = False

    def run(self, method: str, arguments: tuple) -> Any:
        if method == "step":
            return self._entry.step(*arguments)
        if method == "stay_awake":
            self.stays_awake = True
            return None
        if method == "open":
            self._progress.enter(IMPORT)
            entry, *rest = arguments
            self._entry = look_up(entry.replace("corral.host", str(__package__)))(self._progress, *rest)
            self._recipes = rest[0]
            return None
        if method == "attach":
            return self._attach(*arguments)
        if method == "once":
            return self._once(*arguments)
        if method == "describe_spaces":
            return self._describe_spaces(*arguments)
        if method == "space_generators":
            return [_generator_states(getattr(self._entry.envs[0], name)) for name in arguments]
        if method == "share":
            from .sharing import Server

            self._server = self._server or Server(self._entry, self._memory_descriptor, *arguments)
            return self._server.run()
        if method == "build":
            return self._build(*arguments)
        return getattr(self._entry, method)(*arguments)

    def _build(self, count: int) -> dict[str, Any]:
        description = self._build_entry(count)
        # It was told already, or this is the description or the failure of a host that the entry drives.
        if count > 1 or not isinstance(description, dict) or "provenance" in description:
            return description
        simulator = getattr(self._entry, "simulator", None)
        envs = [simulator.env] if simulator else getattr(self._entry, "envs", [])
        deployment = deployment_of(simulator.env) if simulator else None
        return {**description, "provenance": provenance_of(self._recipes, envs), "deployment": deployment}

    def _build_entry(self, count: int) -> Any:
        try:
            return self._entry.build(count)
        except IsBatched as found:
            from .batched.host import BatchedHost

            self._entry = BatchedHost(self._progress, self._recipes[0], found.make)
        return self._entry.build(count)  # Outside the handler, so that a failure shows its own stack alone.

    def _once(self, token: str, method: str, arguments: tuple) -> Any:
        """Run a request, unless it is a repeat by a sender who could not tell whether it had arrived."""
        if token != self._token:
            self._result = self.run(method, arguments)
            self._token = token
        return self._result

    def _describe_spaces(self, name: str, count: int) -> Any:
        """(env, its space) for the first env, and for each whose space may differ from the one before it."""
        found, previous = [], b""
        for index in range(count):
            outcome = self._entry.call("describe", name, {index: None})
            if not isinstance(outcome, tuple):  # The failure of a host that the entry drives.
                return outcome
            for space in outcome[0].values():
                encoded = channel.encode(space, portable=True)
                if encoded != previous or b"Custom" in encoded:  # Only its `repr` was compared.
                    found.append((index, space))
                previous = encoded
        return found

    def _attach(
        self, layout: Layout, rows: int, start: int, stop: int, becomes: str | None, *rest: Any
    ) -> Any:
        self._progress.enter(IMPORT)  # An actor may import torch for its policy.
        arrays = map_arrays(self._memory_descriptor, layout, rows)
        own = {
            name: array if name.startswith(COMMON) else array[start:stop] for name, array in arrays.items()
        }
        self._entry.record_into({name: own.pop(name) for name in layout if name.startswith(history.PREFIX)})
        if becomes:
            self._entry = look_up(becomes)(self._entry)
        return self._entry.attach(own, *rest)


def _generator_states(space: Any) -> list[Any]:
    """The state of the generator that a space samples with, then those of its parts. None in old `gym`."""
    generator = getattr(getattr(space, "np_random", None), "bit_generator", None)
    parts = getattr(space, "spaces", ())
    parts = parts.values() if isinstance(parts, Mapping) else parts
    return [generator and generator.state, *(state for part in parts for state in _generator_states(part))]


def describe_failure(error: BaseException) -> dict[str, Any]:
    """An exception as plain data. The stack leaves out the frames of this package that lead to the env."""
    frames = error.__traceback__
    while (
        frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith(_OWN_MODULES)
    ):
        frames = frames.tb_next
    hint = hint_of(error)
    stack = "".join(traceback.format_exception(type(error), error, frames))
    return {
        "refusal": isinstance(error, Refusal),
        "refusal_if_repeated": hint.text if hint and hint.refuses_if_repeated else None,
        "onset": onset_of(error),
        "types": [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__],
        "summary": str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}",
        "stack": stack + hint.text if hint else stack,
    }


class _Responder:
    """Turns a request's bytes into its reply's. Most steps repeat both, and then need no pickling."""

    def __init__(self, dispatcher: Dispatcher, tracker: Progress, portable: bool) -> None:
        self._dispatcher = dispatcher
        self._tracker = tracker
        self._portable = portable
        self._step_payload = b""
        self._plain_result: bytes | None = None
        self._plain_reply = channel.encode((True, None), portable=True)
        self._last_reply = self._plain_reply
        self._last_result: Any = None
        self.is_closed = False

    def answer(self, payload: bytes | bytearray) -> bytes:
        try:
            method, arguments = _STEP if payload == self._step_payload else self._decode(payload)
            if method == "repeat_sealed":
                self._last_reply = self._encode(method, sealing.sealed(self._last_result))
            elif method != "repeat_reply":
                self._last_reply = self._encode(method, self._dispatcher.run(method, arguments))
                self._tracker.enter(IDLE)
        except BaseException as error:  # `sys.exit` in a simulator is a failure too.
            self._last_reply = channel.encode((False, describe_failure(error)), portable=True)
        return self._last_reply

    def _decode(self, payload: bytes | bytearray) -> tuple[str, tuple]:
        phase = self._tracker.words[PHASE]
        self._tracker.enter(IMPORT)  # Unpickling a policy imports torch.
        method, arguments = pickle.loads(payload)
        self._tracker.enter(phase)
        if method == "step" and not arguments:
            self._step_payload = bytes(payload)
        self.is_closed = method == "close"
        return method, arguments

    def _encode(self, method: str, result: Any) -> bytes:
        if type(result) not in channel.PLAIN_RESULTS:
            self._last_result = result
            return channel.encode_result(method, result, self._portable)
        if result != self._plain_result:
            self._plain_reply = channel.encode_result(method, result, self._portable)
            self._plain_result = result
        return self._plain_reply


def serve(portable: bool, control_descriptor: int, progress_descriptor: int, memory_descriptor: int) -> None:
    """Answer each request with (True, result) or (False, failure), until closed or orphaned.

    Requests come over a connection that the parent passes through the control socket. After an interrupt it
    cannot know how much of a message has crossed, so it passes a new one, and asks for the last reply again.
    """
    control = socket.socket(fileno=control_descriptor)
    tracker = Progress(progress_descriptor)
    dispatcher = Dispatcher(tracker, memory_descriptor)
    search_path = os.environ.pop("CORRAL_SEARCH_PATH").split(os.pathsep)
    sys.path[:] = search_path + [entry for entry in sys.path if entry not in search_path]
    if hasattr(os, "SCHED_BATCH"):
        # A woken worker must not pre-empt the parent, which still has other workers to wake.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    responder = _Responder(dispatcher, tracker, portable)
    while not responder.is_closed:
        try:
            connection = channel.receive_connection(control)
        except (EOFError, ConnectionError):
            return
        vigil = Vigil(connection)
        with connection, contextlib.suppress(EOFError, ConnectionError):
            while not responder.is_closed:
                if dispatcher.stays_awake:
                    vigil.keep()
                connection.sendall(responder.answer(channel.receive(connection)))
