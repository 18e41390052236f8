"""Plans a pool's workers: how many there are, which envs each holds, and what each is to become."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from corral.config.simulators import SimulatorConfig, Source, Variant
from corral.pool.launches import count_workers, split_rows
from corral.pool.recipes import make_recipes, plain_source
from corral.pool.transport import Transport, WorkerSpec

HOST = "corral.host.single.host:Host"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolSpec:
    """What a pool's owner asks for. `Pool` explains the fields."""

    entry: str
    config: SimulatorConfig
    variants: Sequence[Source | Variant]
    may_relay: bool
    own_size: bool
    first_index: int
    seed: int | None
    learning: Mapping[str, Any]

    @property
    def sources(self) -> list[Source]:
        return [plain_source(variant) for variant in self.variants]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    rows: list[slice]
    """Each worker's envs."""
    worker_specs: list[WorkerSpec]
    suits_batch: bool
    """Whether the plan stands if the simulator turns out to be batched, which may show only in a worker."""


def plan_workers(pool_spec: PoolSpec, transport: Transport, batched: bool) -> Plan:
    """Divide the envs among workers, and have the transport place those."""
    config, sources = pool_spec.config, pool_spec.sources
    available = transport.gpus if batched else transport.cores
    member_rows = pool_spec.learning.get("member_rows") if batched else None
    rows = _divide(len(sources), count_workers(config, sources, batched, available), member_rows or 1)

    # A batched simulator starts in a plain host. In another Python beyond a network, it needs a relay beside it.
    relays_batch = pool_spec.may_relay and config.backend == "ray" and bool(config.python)
    needs_host = batched and not relays_batch and not pool_spec.entry.startswith("corral.host.")
    relay = pool_spec.may_relay and not needs_host and bool(config.python)
    # One worker suits a batched simulator too, unless there are more GPUs to fill than there were cores.
    suits_batch = batched or (
        not (relay or relays_batch)
        and bool(config.workers or len(rows) == 1 == count_workers(config, sources, True, transport.gpus))
    )

    recipes = make_recipes(config, pool_spec.variants)
    transport.plan(sources, rows)
    worker_specs = [
        WorkerSpec(
            entry=HOST if needs_host else pool_spec.entry,
            recipes=recipes[own],
            batch_rows=(0 if pool_spec.own_size else own.stop - own.start) if suits_batch else None,
            relay=relay,
            first_index=pool_spec.first_index + own.start,
            seed=pool_spec.seed,
            learning=pool_spec.learning,
            envs=len(sources),
        )
        for own in rows
    ]
    return Plan(rows=rows, worker_specs=worker_specs, suits_batch=suits_batch)


def _divide(envs: int, workers: int, together: int) -> list[slice]:
    """Runs of `together` envs stay in one worker, if there are enough runs for all workers."""
    together = together if envs // together >= workers else 1
    runs = split_rows(envs // together, workers)
    return [slice(own.start * together, own.stop * together) for own in runs]
