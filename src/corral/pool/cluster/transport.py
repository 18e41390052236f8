"""Decides what each worker asks of Ray, and refuses what the cluster cannot supply."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from corral.config.simulators import SimulatorConfig, Source
from corral.data.shared import Arrays, Layout, map_arrays
from corral.errors import PlacementError
from corral.pool.cluster import connection, modules, scaling
from corral.pool.cluster.silence import Silences
from corral.pool.cluster.worker_actor import NodeAssignment
from corral.pool.recipes import origin, plain_source
from corral.pool.transport import WorkerSpec
from corral.pool.worker import Request, Worker

_WORKERS_CODE = ("encoder", "actor", "critic", "extra_loss", "symmetry", "algo")
"""The settings that may name code with which a worker acts or learns."""
_MOST_BYTES_IN_A_CALL = 90_000
"""Ray moves what is over 100 kB through its store, from which a node needs several round trips to fetch it."""


class RayTransport:
    def __init__(self, config: SimulatorConfig, log_folder: Path | None, memory_descriptor: int) -> None:
        self._ray = connection.connect()
        self._config, self.log_folder, self._memory = config, log_folder, memory_descriptor
        self.placements: dict[int, Mapping[str, str]] = {}
        self.warnings: dict[int, Sequence[str]] = {}
        self.silences = Silences()
        if not connection.nodes():
            workers = config.workers or 1
            scaling.scale_from_zero(
                [scaling.one_cpu(self._share_of_each(workers))] * workers, config.start_timeout_s
            )

    def cores(self) -> int:
        cores = connection.total("CPU")
        return max(min(cores, self.gpus()) if self._config.gpu_share else cores, 1)

    def gpus(self) -> int:
        """Or with `gpu_share`, how many such shares."""
        return _shares(self._config.gpu_share or 1) if self._config.gpus else 0

    def plan(self, sources: Sequence[Source], rows: list[slice]) -> None:
        config, workers, cores = self._config, len(rows), connection.total("CPU")
        if workers > cores:
            raise PlacementError(
                f"{workers} workers need a CPU each, and the Ray cluster has {cores}. Lower workers, or add nodes."
            )
        self.gpu_share = self._share_of_each(workers)
        self._rows, self._origin, self.placements, self.warnings = rows, origin(sources[0]), {}, {}
        self._require_gpus()
        own_code = [getattr(config, name, None) for name in _WORKERS_CODE]
        self.modules = self._ray.put(
            modules.gather([*map(plain_source, sources), *config.wrappers, *own_code])
        )
        self._sent: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=2)
        self._free_cores = connection.free_cpus()

    def start(self, index: int, worker_spec: WorkerSpec) -> tuple[Worker, Request]:
        from corral.pool.cluster.worker import RayWorker

        if index in self.placements:  # A replacement, for which the cluster may have changed.
            self._require_gpus()
            self._free_cores = connection.free_cpus()
        self._free_cores -= 1
        assignment = NodeAssignment(
            index=index,
            rows=self._rows[index],
            config=_for_planning(self._config),
            origin=self._origin,
            worker_spec=worker_spec,
            keeps_log=self.log_folder is not None,
        )
        return RayWorker(self, assignment, self._free_cores >= 0), Request("open")

    def close(self) -> None:
        """Ray stays up for the next pool, and ends with this process."""

    def put(self, value: Any) -> Any:
        """The value pickled, or if that is large a reference to it, which workers that get it in a row share."""
        for sent, reference in self._sent:
            if sent is value:
                return reference
        pickled = cloudpickle.dumps(value)
        self._sent.append(
            (value, self._ray.put(pickled) if len(pickled) > _MOST_BYTES_IN_A_CALL else pickled)
        )
        return self._sent[-1][1]

    def rows_of(self, layout: Layout, size: int, rows: slice) -> Arrays:
        return {name: array[rows] for name, array in map_arrays(self._memory, layout, size).items()}

    def _share_of_each(self, workers: int) -> float:
        """The share of a GPU that each of so many workers asks for."""
        config = self._config
        return (config.gpu_share or connection.even_share(workers)) if config.gpus else 0.0

    def _require_gpus(self) -> None:
        if self.gpu_share and len(self._rows) > (room := _shares(self.gpu_share)):
            raise PlacementError(
                f"{len(self._rows)} workers need {self.gpu_share:g} of a GPU each, and the {_shares(1)} GPUs of the "
                f"Ray cluster hold {room}. Lower workers or gpu_share, or add a node with GPUs."
            )


def _shares(share: float) -> int:
    """A share cannot span two GPUs."""
    return connection.total("GPU") * int(1 / share + 1e-9)


def _for_planning(config: SimulatorConfig) -> SimulatorConfig:
    own = {name: getattr(config, name) for name in SimulatorConfig.fields_by_key()}
    plain = {key: value for key, value in config.env_kwargs.items() if type(value) in (str, bool)}
    own.update(env="unused", env_kwargs=plain, wrappers=(), backend="process", gpu_share=None)
    return SimulatorConfig(**own)
