"""Plans a pool's workers: how many there are, which envs each holds, and what each is to become."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from corral.config.networks import CONVENTIONS
from corral.config.simulators import SimulatorConfig, Source, Variant
from corral.pool.launches import count_workers, split_rows
from corral.pool.recipes import make_recipes, plain_source
from corral.pool.transport import Opening, Transport

HOST = "corral.host.single.host:Host"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Demand:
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
    openings: list[Opening]
    suits_batch: bool
    """Whether the plan stands if the simulator turns out to be batched, which may show only in a worker."""


def plan_workers(demand: Demand, transport: Transport, batched: bool) -> Plan:
    """Divide the envs among workers, and have the transport place those."""
    config, sources = demand.config, demand.sources
    available = transport.gpus if batched else transport.cores
    member_rows = demand.learning.get("member_rows") if batched else None
    rows = _divide(len(sources), count_workers(config, sources, batched, available), member_rows or 1)

    # A batched simulator is never inside an actor. The learner drives it, unless a network lies between.
    relays_batch = demand.may_relay and config.backend == "ray"
    needs_host = batched and not relays_batch and not demand.entry.startswith("corral.host.")
    relay = demand.may_relay and not needs_host and (batched or bool(config.python))
    # One worker suits a batched simulator too, unless there are more GPUs to fill than there were cores.
    suits_batch = batched or (
        not (relay or relays_batch)
        and bool(config.workers or len(rows) == 1 == count_workers(config, sources, True, transport.gpus))
    )

    recipes = make_recipes(config, demand.variants)
    transport.plan(sources, rows)
    openings = [
        Opening(
            entry=HOST if needs_host else demand.entry,
            recipes=recipes[own],
            batch_rows=(0 if demand.own_size else own.stop - own.start) if suits_batch else None,
            relay=relay,
            first_index=demand.first_index + own.start,
            seed=demand.seed,
            conventions=getattr(config, "conventions", CONVENTIONS),  # Only a run has that setting.
            learning=demand.learning,
            envs=len(sources),
        )
        for own in rows
    ]
    return Plan(rows=rows, openings=openings, suits_batch=suits_batch)


def _divide(envs: int, workers: int, together: int) -> list[slice]:
    """Runs of `together` envs stay in one worker, if there are enough runs for all workers."""
    together = together if envs // together >= workers else 1
    runs = split_rows(envs // together, workers)
    return [slice(own.start * together, own.stop * together) for own in runs]
