"""The supervisor's end of a worker on a Ray node."""

import contextlib
import dataclasses
import functools
import math
import pickle
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayError, RayTaskError

from corral.data.shared import Arrays, Layout
from corral.errors import CorralError, PlacementError
from corral.pool import logs, reaper
from corral.pool.cluster import connection, silence
from corral.pool.cluster.mirror import Mirror
from corral.pool.cluster.worker_actor import Answer, NodeAssignment, WorkerActor
from corral.pool.incident import Incident
from corral.pool.worker import Request, WorkerFailed
from corral.terminal import redacted_bytes

_CPU_PATIENCE_S = 10.0
_NETWORK_PATIENCE_S = 30.0
_STOP_PATIENCE_S = 3.0
_RETRY_S = 0.5
_PHASES = {"open": "import", "build": "construction", "call": "call", "close": "close", "learn": "update"}

Call = tuple[Any, ...]
"""The name of one of the actor's methods, and its arguments."""


class Carrier(Protocol):
    """What a worker uses of the transport that started it."""

    placements: dict[int, Mapping[str, str]]
    warnings: dict[int, Sequence[str]]
    log_folder: Path | None
    gpu_share: float
    modules: Any
    silences: silence.Silences

    def put(self, value: Any) -> Any: ...

    def rows_of(self, layout: Layout, size: int, rows: slice) -> Arrays: ...


def _ring(clapper: socket.socket) -> None:
    with contextlib.suppress(OSError):
        clapper.send(b"!")


class RayWorker:
    """A thread carries each request and its answer, and then makes `descriptor` readable, as a socket would be.

    No interrupt reaches that thread, so the two copies of the arrays always stay alike.
    """

    pid: int | None = None

    def __init__(self, transport: Carrier, assignment: NodeAssignment, reserves_cpu: bool) -> None:
        self._transport, self._assignment, self._reserves_cpu = transport, assignment, reserves_cpu
        self._bell, self._clapper = socket.socketpair()
        self.descriptor: int | None = self._bell.fileno()
        self._mirror = Mirror({})
        self._actor: Any = None
        self._stopping: Any = None
        self._place: dict[str, str] = {}
        self._killed = False
        self._method = "open"
        self._calls = 0
        self._asked_at = math.inf
        """When the call went out that the actor has not answered."""
        self._answer: Answer | Exception | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def send(self, request: Request) -> None:
        call = self._open if request.method == "open" else self._call(request)
        self._jobs.put(functools.partial(self._await, request.method, call))
        self._jobs.put(functools.partial(_ring, self._clapper))

    def rejoin(self) -> None:
        self._bell.close()
        self._jobs.put(self._clapper.close)
        self._bell, self._clapper = socket.socketpair()
        self.descriptor = self._bell.fileno()
        self._jobs.put(functools.partial(_ring, self._clapper))

    def receive(self) -> Any:
        self._bell.recv(1)
        answer = self._answer
        if answer is None:
            return None
        if isinstance(answer, RayTaskError):
            raise answer.cause from None
        if isinstance(answer, Exception):
            raise answer
        self.check()
        outcome = pickle.loads(answer.outcome)
        if isinstance(outcome, WorkerFailed):
            placement = {**self._place, **outcome.incident.placement}
            outcome.incident = dataclasses.replace(outcome.incident, placement=placement)
        if isinstance(outcome, WorkerFailed | CorralError):
            raise outcome
        if self._method == "open":
            index = self._assignment.index
            self._transport.placements[index] = {**self._place, **outcome[0]}
            self._transport.warnings[index] = outcome[1]
        return outcome

    def check(self) -> None:
        """The actor watches its worker, and the thread watches the actor. This only tells of a silent node."""
        if self._method != "open":  # Probing a node's devices can take long.
            self._transport.silences.check(self._place, self._asked_at)

    def has_ended(self) -> bool:
        return False

    def let_exit(self, timeout_s: float) -> None:
        if self._place and ray.is_initialized():
            self._stopping = self._stopping or self._actor.stop.remote(timeout_s)

    def kill(self) -> None:
        self._killed = True
        self._jobs.put(None)
        self.let_exit(0)  # Ray would end only the actor, and not all that the simulator has started.
        if self._actor and ray.is_initialized():
            is_silent = time.monotonic() > self._asked_at + _STOP_PATIENCE_S
            if self._stopping and not is_silent:
                ray.wait([self._stopping], timeout=_STOP_PATIENCE_S)
            ray.kill(self._actor)
        self._bell.close()
        self._clapper.close()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()

    def _call(self, request: Request) -> Callable[[], Call]:
        """Encodes the request, and returns what adds the arrays' changes once it is its turn."""
        if request.shares_first:
            common = self._transport.put(request.arguments[0])
            others = Request(request.method, request.arguments[1:])
            return lambda: ("ask_with", common, others, self._mirror.changes(with_history=True))
        attached = None
        if request.method == "attach":  # The node holds only this worker's rows.
            layout, size, start, stop, *rest = request.arguments
            self._mirror = Mirror(self._transport.rows_of(layout, size, slice(start, stop)))
            request = Request("attach", (layout, stop - start, 0, stop - start, *rest))
            attached = (layout, stop - start)
        # Encoded here, so that the actor need not import what the arguments are made of.
        portable = self._assignment.config.python is not None and not self._assignment.worker_spec.relay
        encoded = Request(request.method, (), {portable: request.encode(portable)})
        with_history = request.method != "step"
        return lambda: ("ask", encoded, self._mirror.changes(with_history), attached)

    def _open(self) -> Call:
        while not self._place:
            nodes = connection.node_ids()
            try:
                self._find_place()
            except RayError:  # Ray may have chosen a lost node that it had not given up on yet.
                if nodes <= connection.node_ids():
                    raise
        return "open", self._assignment

    def _find_place(self) -> None:
        """A core is reserved if one is free. If none is, as after the loss of a node, the worker shares one."""
        transport, limit_s = self._transport, self._assignment.config.start_timeout_s
        for cpus, patience_s in [(1, _CPU_PATIENCE_S), (0, limit_s)][not self._reserves_cpu :]:
            self._actor, arrival = WorkerActor.place(
                self._assignment.index, cpus, transport.gpu_share, transport.modules
            )
            with contextlib.suppress(GetTimeoutError):
                self._place = ray.get(arrival, timeout=patience_s)
                return
            ray.kill(self._actor)
        raise PlacementError(
            f"Ray found no place for a worker in {limit_s:g} s. Others may hold the GPUs: see `ray status`."
        )

    def _await(self, method: str, call: Callable[[], Call]) -> None:
        """Raises nothing, since the supervisor would wait for ever if the thread ended."""
        self._method = method
        try:
            self._answer = self._carry(call)
        except Exception as error:
            self._answer = error

    def _carry(self, call: Callable[[], Call]) -> Answer | None:
        try:
            answer = self._get(call())
            while answer is None:
                if self._is_abandoned:
                    return None
                answer = self._get(("wait",))
        except RayTaskError:
            raise
        except RayError as error:
            raise self._loss(error) from None
        self._mirror.apply(answer.changes)
        self._keep(answer.log)
        return answer

    @property
    def _is_abandoned(self) -> bool:
        return self._killed or not ray.is_initialized()

    def _get(self, call: Call) -> Answer | None:
        """A partition may break the connection and then heal, so the call is repeated until Ray gives up."""
        self._calls += 1
        self._asked_at = time.monotonic()
        deadline = self._asked_at + self._patience_s()
        while True:
            try:
                pending = self._actor.once.remote(self._calls, *call)
                answer: Answer | None = ray.get(pending, timeout=max(deadline - time.monotonic(), _RETRY_S))
                break
            except ActorUnavailableError:
                time.sleep(_RETRY_S)
                if self._is_abandoned or time.monotonic() > deadline:
                    raise
        self._asked_at = math.inf
        self._transport.silences.note_answer(self._place)
        return answer

    def _patience_s(self) -> float:
        config = self._assignment.config
        if self._method == "close":
            return silence.PATIENCE_S
        limit_s = config.start_timeout_s if self._method == "open" else config.step_timeout_s
        return limit_s + _NETWORK_PATIENCE_S

    def _keep(self, output: bytes) -> None:
        if output and (folder := self._transport.log_folder):
            file = folder / f"worker-{self._assignment.index}.log"
            # A full disk loses the output, as it does a local worker's.
            with contextlib.suppress(OSError), file.open("a+b", buffering=0) as log:
                logs.make_private(file)
                log.write(redacted_bytes(output))
                reaper.trim_log(log.fileno())

    def _loss(self, error: Exception) -> WorkerFailed:
        node, name = self._place.get("node"), self._place.get("host", "its node")
        # To ask a Ray that has been shut down would start another.
        needs_verdict = node is not None and self._method != "close" and not self._is_abandoned
        is_gone = needs_verdict and connection.is_gone(str(node), 2 * _NETWORK_PATIENCE_S)
        summary = f"the node {name} left the cluster" if is_gone else f"Ray lost its actor on {name}"
        incident = dataclasses.replace(self._incident("lost", summary), output=str(error))
        return WorkerFailed(incident, shared_cause=node if is_gone else None)

    def _incident(self, cause: str, summary: str) -> Incident:
        return Incident(
            worker=self._assignment.index,
            env=None,
            phase=_PHASES.get(self._method, "step"),
            cause=cause,
            summary=summary,
            placement=self._place,
        )
