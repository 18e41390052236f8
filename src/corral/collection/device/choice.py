"""Decides where a run learns: in its simulator's workers or in the user's process, and on which device."""

import dataclasses
from typing import Any

from corral.collection.allocation import EnvAllocation
from corral.config.run import RunSettings
from corral.errors import ConfigError
from corral.pool.supervisor import Pool
from corral.pool.worker import Request


def loops_in_workers(config: RunSettings, pool: Pool) -> bool:
    """Whether the run learns in its simulator's workers. If it is told to and cannot, that is refused."""
    if config.loop == "worker" and (obstacle := _obstacle(config, pool)):
        raise ConfigError(f"loop is worker, but {obstacle}. Change that, or set loop to main.")
    return config.loop == "worker" or (config.loop == "auto" and why_in_main(config, pool) is None)


def why_in_main(config: RunSettings, pool: Pool) -> str | None:
    """Why `auto` keeps the loop in the user's process. None if it does not."""
    device = pool.description.get("device")
    if pool.description.get("game"):
        return _obstacle(config, pool)
    if not device:
        return "the simulator gives no tensors"
    if config.device != "auto" and not _is_same(config.device, device, bool(config.gpus)):
        return f"device is {config.device}, and the simulator is on {device}"
    if device == "cpu" and len(pool.rows) > config.population:
        return "several workers on the CPU share one member"
    return _obstacle(config, pool)


def learning_device(config: RunSettings, pool: Pool) -> str:
    """The device for learning in the user's process.

    `auto` goes to a simulator's GPU, if torch can use that here.
    """
    simulators = pool.description.get("device") or ""
    follows = simulators.startswith("cuda") and config.backend != "ray" and config.engine != "fused"
    if config.device != "auto" or not (follows or config.needs_torch or config.engine == "torch"):
        return config.device
    from corral.learning.torch_engine import preferred_device

    return preferred_device(config.gpus if config.backend != "ray" and config.gpus else [simulators])


def for_workers(config: RunSettings) -> Any:
    """The config without what only the user's process needs. Learning asks only whether there is an `init`."""
    init = None if config.init is None else "given"
    return dataclasses.replace(config, callbacks=(), init=init, init_member=None, init_snapshot=None)


def _obstacle(config: RunSettings, pool: Pool) -> str | None:
    """Why the run cannot learn in its simulator's workers. None if it can."""
    if not pool.description["batched"]:
        return "the env is not a batched simulator"
    if pool.description.get("game"):
        return "the simulator has several agents in an env"
    if config.python:
        return "the simulator runs in another Python"
    if config.backend == "ray":
        return "the simulator runs on Ray"
    has_process_groups = len(pool.rows) > config.population
    if config.engine == "fused" and (
        has_process_groups or str(pool.description["device"]).startswith("cuda")
    ):
        return "the fused engine runs only on the CPU, in one process for each member"
    if has_process_groups and config.compile:
        return "a gradient that several workers share cannot be compiled"
    if not _divides_evenly(config, pool):
        return (
            f"{len(pool.rows)} workers cannot each have whole members, or an equal part of one, "
            f"of {config.population} with {config.envs_per_member:,} envs each"
        )
    try:
        pool.prepare(Request("attach", (for_workers(config),)), "the settings")
    except ConfigError:
        return "your networks, loss or algorithm cannot be sent to a worker"
    return None


def _divides_evenly(config: RunSettings, pool: Pool) -> bool:
    allocation = EnvAllocation(config.population, config.envs_per_member, config.seed)
    blocks = [allocation.blocks(rows) for rows in pool.rows]
    widths = {block.envs.stop - block.envs.start for own in blocks for block in own}
    return len(widths) == 1 and all(len(own) == 1 for own in blocks)


def _is_same(asked: str, simulators: str, is_masked: bool) -> bool:
    """Whether the device that was asked for is the simulator's.

    A worker that was given a GPU calls it cuda:0.
    """
    kind, _, index = asked.partition(":")
    own_kind, _, own_index = simulators.partition(":")
    return kind == own_kind and (is_masked or not index or index == (own_index or "0"))
