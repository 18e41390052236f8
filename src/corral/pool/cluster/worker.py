"""The supervisor's end of a worker on a Ray node."""

import contextlib
import dataclasses
import pickle
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from corral import storage
from corral.errors import CorralError, PlacementError
from corral.host import channel
from corral.pool.cluster import connection
from corral.pool.cluster.mirror import Mirror
from corral.pool.cluster.worker_actor import Answer, Assignment, WorkerActor
from corral.pool.incident import Incident
from corral.pool.worker import Request, WorkerFailed

if TYPE_CHECKING:
    from corral.pool.cluster.transport import RayTransport

_CPU_PATIENCE_S = 10.0
_NETWORK_PATIENCE_S = 30.0
_STOP_PATIENCE_S = 3.0


class RayWorker:
    """A thread waits for each answer, and then makes `descriptor` readable, as a local worker's socket would be."""

    pid: int | None = None

    def __init__(self, transport: "RayTransport", assignment: Assignment, reserves_cpu: bool) -> None:
        self._transport, self._assignment, self._reserves_cpu = transport, assignment, reserves_cpu
        self._bell, self._clapper = socket.socketpair()
        self.descriptor: int | None = self._bell.fileno()
        self._mirror = Mirror({})
        self._actor: Any = None
        self._stopping: Any = None
        self._place: dict[str, str] = {}
        self._killed = False

    def send(self, request: Request) -> None:
        self._method, self._sent_at = request.method, time.monotonic()
        call = self._open if request.method == "open" else self._call(request)
        threading.Thread(target=self._await, args=(call,), daemon=True).start()

    def receive(self) -> Any:
        self._bell.recv(1)
        answer = self._answer
        if isinstance(answer, RayTaskError):
            raise answer.cause from None
        if isinstance(answer, RayError):
            raise self._loss(answer) from None
        if isinstance(answer, Exception):
            raise answer
        self._mirror.apply(answer.changes)
        if answer.log and (folder := self._transport.log_folder):
            storage.append(folder / f"worker-{self._assignment.index}.log", answer.log)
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

    def check(self, timeout_s: float | None = None) -> None:
        """The actor watches its worker, and the thread watches the actor. Only a shorter limit is left."""
        if timeout_s and time.monotonic() > self._sent_at + timeout_s:
            raise WorkerFailed(self._incident("hang", f"no answer for {timeout_s:g} s"))

    def let_exit(self, timeout_s: float) -> None:
        if self._place and ray.is_initialized():
            self._stopping = self._stopping or self._actor.stop.remote(timeout_s)

    def kill(self) -> None:
        self._killed = True
        self.let_exit(0)  # Ray would end only the actor, and not all that the simulator has started.
        if self._actor and ray.is_initialized():
            ray.wait([self._stopping] if self._stopping else [], timeout=_STOP_PATIENCE_S)
            ray.kill(self._actor)
        self._bell.close()
        self._clapper.close()

    def _call(self, request: Request) -> Callable[[], Any]:
        arguments, attached = request.arguments, None
        if request.method == "attach":  # The node holds only this worker's rows.
            layout, size, start, stop, *rest = arguments
            self._mirror = Mirror(self._transport.rows_of(layout, size, slice(start, stop)))
            arguments, attached = (layout, stop - start, 0, stop - start, *rest), (layout, stop - start)
        changes = self._mirror.changes(with_history=request.method != "step")
        if request.shares_first:
            common, others = self._transport.put(arguments[0]), Request(request.method, arguments[1:])
            answer = self._actor.ask_with.remote(common, others, changes)
        else:  # Encoded here, so that the actor need not import what the arguments are made of.
            portable = self._assignment.config.python is not None and not self._assignment.opening.relay
            encoded = Request(
                request.method, (), {portable: channel.encode((request.method, arguments), portable)}
            )
            answer = self._actor.ask.remote(encoded, changes, attached)
        return lambda: answer

    def _open(self) -> Any:
        """A core is reserved if one is free. If none is, as after the loss of a node, the worker shares one."""
        transport, limit_s = self._transport, self._assignment.config.start_timeout_s
        for cpus, patience_s in [(1, _CPU_PATIENCE_S), (0, limit_s)][not self._reserves_cpu :]:
            self._actor, arrival = WorkerActor.place(
                self._assignment.index, cpus, transport.gpu_share, transport.modules
            )
            with contextlib.suppress(GetTimeoutError):
                self._place = ray.get(arrival, timeout=patience_s)
                break
            ray.kill(self._actor)
        else:
            raise PlacementError(
                f"Ray found no place for a worker in {limit_s:g} s. Others may hold the GPUs: see `ray status`."
            )
        return self._actor.open.remote(self._assignment)

    def _await(self, call: Callable[[], Any]) -> None:
        config = self._assignment.config
        limit_s = config.start_timeout_s if self._method == "open" else config.step_timeout_s
        self._answer: Answer | Exception
        try:
            pending = call()
            while (answer := ray.get(pending, timeout=limit_s + _NETWORK_PATIENCE_S)) is None:
                if self._killed or not ray.is_initialized():
                    return
                pending = self._actor.wait.remote()
            self._answer = answer
        except Exception as error:
            self._answer = error
        with contextlib.suppress(OSError):
            self._clapper.send(b"!")

    def _loss(self, error: RayError) -> WorkerFailed:
        node, name = self._place.get("node"), self._place.get("host", "its node")
        is_gone = node is not None and connection.is_gone(node, 2 * _NETWORK_PATIENCE_S)
        summary = f"the node {name} left the cluster" if is_gone else f"Ray lost its actor on {name}"
        incident = dataclasses.replace(self._incident("lost", summary), output=str(error))
        return WorkerFailed(incident, shared_cause=node if is_gone else None)

    def _incident(self, cause: str, summary: str) -> Incident:
        phase = {"open": "import", "build": "construction", "call": "call", "close": "close"}.get(
            self._method, "step"
        )
        return Incident(
            worker=self._assignment.index,
            env=None,
            phase=phase,
            cause=cause,
            summary=summary,
            placement=self._place,
        )
