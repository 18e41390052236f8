"""The Ray actor: it plans devices on its node, starts one worker there, and watches it as the supervisor would."""

import dataclasses
import pickle
import select
import socket
import time
from pathlib import Path
from typing import Any

import cloudpickle

from corral.config.simulators import SimulatorConfig
from corral.data.shared import Layout, anonymous_file, layout_bytes, map_arrays
from corral.errors import CorralError
from corral.host import own_modules
from corral.pool.cluster.mirror import Changes, Mirror
from corral.pool.cluster.node_actor import NodeActor
from corral.pool.launches import plan_launches
from corral.pool.reaper import LOG_KEPT_BYTES
from corral.pool.transport import WorkerSpec, start_process
from corral.pool.worker import Request, Worker, WorkerFailed

_HEARTBEAT_S = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class NodeAssignment:
    """It holds nothing of the user's that would need their modules to unpickle."""

    index: int
    rows: slice
    config: SimulatorConfig
    origin: str
    worker_spec: WorkerSpec
    keeps_log: bool


@dataclasses.dataclass(frozen=True)
class Answer:
    outcome: bytes
    """Pickled here, since Ray would hand arrays over read-only: the result, or an error to raise."""
    changes: Changes
    log: bytes


class WorkerActor(NodeActor):
    """No call takes long. One that returns None means "still working", and is to be followed by `wait`."""

    def __init__(self) -> None:
        super().__init__()
        self._memory, self._mirror = anonymous_file(), Mirror({})
        self._log, self._log_read = Path(self._scratch.name, ".log"), 0
        self._worker: Worker | None = None
        self._last_number = 0
        self._last_answer: Answer | None = None

    def once(self, number: int, method: str, *arguments: Any) -> Answer | None:
        """Call a method, unless this is a repeat by a driver whose connection broke before it had the answer."""
        if number > self._last_number:
            self._last_number, self._last_answer = number, getattr(self, method)(*arguments)
        return self._last_answer

    def open(self, assignment: NodeAssignment) -> Answer | None:
        # All GPUs are masked but the one that Ray granted, so that one is ordinal 0 here.
        config = dataclasses.replace(assignment.config, gpus=("0",) if assignment.config.gpus else ())
        try:
            (launch,) = plan_launches(config, assignment.origin, [assignment.rows], None)
            if config.python:  # It does not get this Python's search path.
                search_path = [*self._module_folders, own_modules.marker(launch.folder)]
                launch = dataclasses.replace(launch, search_path=search_path)
            log_file = self._log if assignment.keeps_log else None
            self._launch = dataclasses.replace(launch, index=assignment.index, log_file=log_file)
            memory = self._memory.fileno()
            self._worker, request = start_process(self._launch, assignment.worker_spec, memory, self._warden)
        except CorralError as error:
            return self._answer(type(error)(f"On {socket.gethostname()}: {error}"), False)
        return self._send(request)

    def ask(self, request: Request, changes: Changes, attached: tuple[Layout, int] | None) -> Answer | None:
        if attached:
            self._memory.truncate(layout_bytes(*attached))
            self._mirror = Mirror(map_arrays(self._memory.fileno(), *attached))
        self._mirror.apply(changes)
        return self._send(request)

    def ask_with(self, common: bytes, request: Request, changes: Changes) -> Answer | None:
        """`common` is the request's first argument, pickled. Ray brings a large one to this node only once."""
        return self.ask(Request(request.method, (pickle.loads(common), *request.arguments)), changes, None)

    def wait(self) -> Answer | None:
        assert self._worker and self._worker.descriptor is not None
        poller, deadline = select.poll(), time.monotonic() + _HEARTBEAT_S
        poller.register(self._worker.descriptor, select.POLLIN)
        try:
            while not poller.poll(100):
                self._worker.check()
                if time.monotonic() > deadline:
                    return None
            result = self._worker.receive()
        except WorkerFailed as failure:
            result = failure
        if self._method == "open" and not isinstance(result, WorkerFailed):
            result = self._launch.placement, self._launch.warnings
        return self._answer(result, self._method != "step" or isinstance(result, WorkerFailed))

    def stop(self, patience_s: float) -> None:
        if self._worker:
            self._worker.let_exit(patience_s)
        self.leave()

    def _send(self, request: Request) -> Answer | None:
        assert self._worker
        self._method = request.method
        self._worker.send(request)
        return self.wait()

    def _answer(self, outcome: Any, with_history: bool) -> Answer:
        log = b""
        if self._log.exists():
            with self._log.open("rb") as stream:
                was_trimmed = self._log.stat().st_size < self._log_read
                stream.seek(LOG_KEPT_BYTES if was_trimmed else self._log_read)
                log, self._log_read = stream.read(), stream.tell()
        return Answer(cloudpickle.dumps(outcome), self._mirror.changes(with_history), log)
