"""What starts workers and carries their messages. This is the one for this machine; `cluster` has Ray's."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from corral.config.simulators import SimulatorConfig, Source
from corral.devices.inventory import APIS
from corral.devices.machine import usable_cores
from corral.devices.probes import Prober
from corral.host.envs.build import Recipe
from corral.pool.inline import InlineWorker
from corral.pool.launches import plan_launches
from corral.pool.lifetime import Warden
from corral.pool.process import Launch, ProcessWorker
from corral.pool.recipes import origin, placed
from corral.pool.relay import in_own_python
from corral.pool.worker import Request, Worker


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What a new worker is to become."""

    entry: str
    recipes: Sequence[Recipe]
    batch_rows: int | None
    """The size of a batched simulator: 0 for its own, None if none may be built."""
    relay: bool
    """Whether the entry runs in this Python, and drives a host in a process of its own."""
    first_index: int
    """The number of this worker's first env among all the copies of a run, evaluation's included."""
    seed: int | None
    """The user's seed, if it is known before the envs are built."""
    learning: Mapping[str, Any]
    envs: int
    """How many the whole pool has."""


class Transport(Protocol):
    placements: dict[int, Mapping[str, str]]
    warnings: dict[int, Sequence[str]]
    """By worker. Both are known once it has answered its first request."""

    def cores(self) -> int: ...

    def gpus(self) -> int:
        """How many the settings ask for."""

    def plan(self, sources: Sequence[Source], rows: list[slice]) -> None: ...

    def start(self, index: int, worker_spec: WorkerSpec) -> tuple[Worker, Request]:
        """A new worker, and the first request to send it."""

    def close(self) -> None: ...


class LocalTransport:
    def __init__(self, config: SimulatorConfig, log_folder: Path | None, memory_descriptor: int) -> None:
        self._config, self._log_folder, self._memory = config, log_folder, memory_descriptor
        self._warden: Warden | None = None
        self.placements: dict[int, Mapping[str, str]] = {}
        self.warnings: dict[int, Sequence[str]] = {}

    def cores(self) -> int:
        return usable_cores()

    def gpus(self) -> int:
        if "all" not in map(str.lower, self._config.gpus):
            return len(self._config.gpus)
        return len(Prober(self._config.python, dict(os.environ)).inventory(APIS).visible)

    def plan(self, sources: Sequence[Source], rows: list[slice]) -> None:
        self._launches = plan_launches(self._config, origin(sources[0]), rows, self._log_folder)
        self.placements = {launch.index: launch.placement for launch in self._launches}
        self.warnings = {launch.index: launch.warnings for launch in self._launches}

    def start(self, index: int, worker_spec: WorkerSpec) -> tuple[Worker, Request]:
        launch = self._launches[index]
        if self._config.backend == "inline":
            return InlineWorker(index, launch.first_env, self._memory), _first_request(launch, worker_spec)
        self._warden = self._warden or Warden()
        return start_process(launch, worker_spec, self._memory, self._warden)

    def close(self) -> None:
        if self._warden:
            self._warden.close()


def start_process(
    launch: Launch, worker_spec: WorkerSpec, memory: int, warden: Warden
) -> tuple[Worker, Request]:
    worker = ProcessWorker(in_own_python(launch) if worker_spec.relay else launch, memory, warden)
    return worker, _first_request(launch, worker_spec)


def _first_request(launch: Launch, worker_spec: WorkerSpec) -> Request:
    placement = {
        **launch.recipe_placement,
        "batch_rows": worker_spec.batch_rows,
        "first_index": worker_spec.first_index,
        "seed": worker_spec.seed,
        "learning": dict(worker_spec.learning),
        "envs": worker_spec.envs,
        "inline": launch.config.backend == "inline",
    }
    recipes = placed(worker_spec.recipes, placement)
    if worker_spec.relay:
        return Request("open", (worker_spec.entry, recipes, launch))
    return Request("open", (worker_spec.entry, recipes))
