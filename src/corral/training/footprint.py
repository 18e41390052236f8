"""How many copies of its large arrays a run holds: in this process, in its workers, and for its snapshots."""

from corral.algorithms.config import Config
from corral.devices.machine import available_memory
from corral.devices.memory_account import Budget, MemoryAccount, Need, Use, gpu_budget
from corral.learning.engines import Engine
from corral.pool.supervisor import Pool

_SNAPSHOT_COPIES = {
    # The states of the best row and of its challenger, and four earlier parameters, each a third of the networks.
    # Writing a file takes two more copies, for which an update's temporaries leave room.
    Use.NETWORKS: 2 + 4 / 3,
    Use.STATE: 2 + 2,
}


def open_account(config: Config, pool: Pool, engine: Engine, workers_device: str | None) -> MemoryAccount:
    """The account in which a learner on this engine reserves its memory. The envs are in it already.

    `workers_device` is where the workers learn, if they do. Each of them checks its own GPU.
    """
    local_workers = 0 if config.backend == "ray" else len(pool.rows)
    workers_per_member = max(local_workers / config.population, 1)
    copies: dict[Use, float] = dict.fromkeys(Use, 1)
    # In a game, any player may be a guest in any worker.
    copies[Use.ACTING] += local_workers if pool.description.get("game") else workers_per_member
    if config.snapshot_mode != "none":
        for use, count in _SNAPSHOT_COPIES.items():
            copies[use] += count
    if workers_device:  # They share a copy of the state with this process, and each has its own.
        copies[Use.NETWORKS] += 1 + workers_per_member
        copies[Use.STATE] += 2
        copies[Use.REPLAY] += workers_device == "cpu"
        copies[Use.UPDATE] = workers_device == "cpu"
    gpus = []
    if engine.device != "cpu":
        copies[Use.REPLAY] = 0
        gpus.append(gpu_budget(engine.free_bytes()))

    envs = Need(f"{pool.size:,} envs", Use.ENVS, pool.env_bytes, "Use fewer envs or members.")
    return MemoryAccount([Budget("memory", available_memory(), copies), *gpus], [envs])
