"""A worker in Corral's Python that drives its own host in another one. It fails when its host does."""

import dataclasses
import os
import select
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, Any

from corral.data.shared import Arrays, Layout, anonymous_file, layout_bytes, map_arrays
from corral.host import progress
from corral.host.envs.build import Recipe
from corral.pool import reaper
from corral.pool.launches import own_search_path
from corral.pool.lifetime import Warden
from corral.pool.process import Launch, ProcessWorker
from corral.pool.worker import EXIT_TIMEOUT_S, Request

_CHECK_INTERVAL_MS = 100


def in_own_python(launch: Launch) -> Launch:
    """The relay's launch. It has its host's variables, and so its GPU."""
    config = dataclasses.replace(launch.config, python=None)
    return dataclasses.replace(launch, config=config, search_path=own_search_path(launch.folder))


class RelayedHost:
    def __init__(self, tracker: progress.Progress, launch: Launch) -> None:
        self._tracker, self._memory = tracker, anonymous_file()
        self._worker = ProcessWorker(launch, self._memory.fileno(), _Dependants(), inherits_log=True)
        self._poller = select.poll()
        assert self._worker.descriptor is not None
        self._poller.register(self._worker.descriptor, select.POLLIN)

    def open(self, entry: str, recipes: Sequence[Recipe]) -> None:
        self.ask(Request("open", (entry, recipes)))

    def attach(self, layout: Layout, rows: int, *arguments: Any) -> Arrays:
        self._memory.truncate(layout_bytes(layout, rows))
        self.ask(Request("attach", (layout, rows, 0, rows, None, *arguments)))
        return map_arrays(self._memory.fileno(), layout, rows)

    def ask(self, request: Request) -> Any:
        """The host's answer, or its `WorkerFailed`."""
        self._worker.send(request)
        while not self._poller.poll(_CHECK_INTERVAL_MS):
            # The host has its own deadline, and its hang is the one to report.
            self._tracker.enter(progress.STEP)
            self._worker.check()
        return self._worker.receive()

    def close(self) -> None:
        self.ask(Request("close"))
        self._worker.let_exit(EXIT_TIMEOUT_S)


class _Dependants(Warden):
    """Starts processes in this worker's own group and with its marker, so that whatever ends it ends them."""

    def __init__(self) -> None:
        pass

    def start(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        log: IO[bytes] | None = None,
        **options: Any,
    ) -> subprocess.Popen:
        marked = {**variables, reaper.MARKER: os.environ[reaper.MARKER]}
        return subprocess.Popen(command, env=marked, stdout=log, stderr=log, **options)

    def saw_stop(self, since: float) -> bool:
        """A signal to the whole job ends the relay too, so its supervisor decides."""
        return False
