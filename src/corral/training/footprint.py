"""How many copies of its large arrays a run holds: in this process, in its workers, and for its snapshots."""

from corral.collection.device.exchange import workers_device
from corral.devices.machine import available_memory
from corral.devices.memory_account import Budget, MemoryAccount, Need, Use, gpu_budget
from corral.learning.engines import Engine
from corral.planning.plan import Plan
from corral.pool.supervisor import Pool

_SNAPSHOT_COPIES = {
    # The states of the best row and of its challenger, and four earlier parameters, each a third of the networks.
    # Writing a file takes two more copies, for which an update's temporaries leave room.
    Use.NETWORKS: 2 + 4 / 3,
    Use.STATE: 2 + 2,
}


def open_account(plan: Plan, pool: Pool, engine: Engine, env_bytes: float) -> MemoryAccount:
    """The account in which a learner on this engine reserves its memory. The envs are in it already.

    Workers that learn each check their own GPU.
    """
    config = plan.config
    local_workers = 0 if config.backend == "ray" else len(pool.rows)
    workers_per_member = max(local_workers / config.population, 1)
    copies: dict[Use, float] = dict.fromkeys(Use, 1)
    # In a game, any player may be a guest in any worker.
    copies[Use.ACTING] += local_workers if plan.task.game else workers_per_member
    if config.snapshot_mode != "none":
        for use, count in _SNAPSHOT_COPIES.items():
            copies[use] += count
    if plan.site.loop != "main":  # They share a copy of the state with this process, and each has its own.
        are_on_cpu = local_workers > 0 and workers_device(config, plan.task.device) == "cpu"
        learners_per_member = max(len(pool.rows) / config.population, 1)
        shared_copies = learners_per_member if plan.site.loop == "worker" else 1
        # Of a worker on Ray, this process keeps a second copy, by which it finds what has changed.
        copies[Use.NETWORKS] += shared_copies + learners_per_member
        copies[Use.STATE] += 2
        copies[Use.REPLAY] += are_on_cpu
        copies[Use.DEMONSTRATIONS] += are_on_cpu * local_workers
        copies[Use.UPDATE] = are_on_cpu
    gpus = []
    if engine.device != "cpu":
        copies[Use.REPLAY] = copies[Use.DEMONSTRATIONS] = 0
        gpus.append(gpu_budget(engine.free_bytes()))

    envs = Need(f"{pool.size:,} envs", Use.ENVS, env_bytes, "Use fewer envs or members.")
    return MemoryAccount([Budget("memory", available_memory(), copies), *gpus], [envs])
