"""What every Ray actor of Corral's does on arriving at a node, and on leaving it."""

import os
import socket
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral.devices.variables import MASK
from corral.errors import PlacementError
from corral.pool.cluster import connection
from corral.pool.cluster.modules import Modules
from corral.pool.lifetime import Warden
from corral.version import VERSION


class NodeActor:
    def __init__(self) -> None:
        self._warden = Warden(disowns_reaper=True)
        self._scratch = tempfile.TemporaryDirectory(prefix="corral-")

    @classmethod
    def place(cls, index: int, cpus: int, gpus: float, modules: Any) -> tuple[Any, Any]:
        """From the driver: a new actor, and a reference to what its `arrive` returns."""
        # Ray's own spreading goes by resources, so it heaps up actors that reserve none.
        strategy = "SPREAD" if cpus or gpus else connection.node_in_turn(index)
        options = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": strategy}
        actor = connection.connect().remote(cls).options(**options).remote()
        return actor, actor.arrive.remote(modules, connection.restored_variables, VERSION)

    def arrive(self, modules: Modules, variables: Mapping[str, str], version: str) -> dict[str, str]:
        host = socket.gethostname()
        if version != VERSION:
            raise PlacementError(f"{host} has Corral {VERSION}. Install {version} there.")
        self._module_folders, folder = modules.install(Path(self._scratch.name))
        sys.path[:0] = self._module_folders
        os.chdir(folder)
        ray = connection.connect()
        # Ray can be told not to set the mask itself.
        os.environ.update({**variables, MASK: ",".join(map(str, ray.get_gpu_ids()))})
        node = ray.get_runtime_context().get_node_id()
        return {"host": host, "address": ray.util.get_node_ip_address(), "node": node}

    def leave(self) -> None:
        self._warden.close()
        self._scratch.cleanup()
