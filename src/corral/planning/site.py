"""Decides where a run learns: with which engine, on which device, and in which process."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from corral.algorithms.config import Config
from corral.collection.allocation import EnvAllocation
from corral.collection.device.exchange import workers_device
from corral.errors import ConfigError
from corral.learning.learner import StepSize
from corral.pool.task import Task

_MOST_WORK_PER_CORE = 10_000_000
"""Samples times parameters. `benchmarks/gpu.py threshold` shows what a GPU gains above it."""
_SAMPLES_IN_A_BLOCK = 64
"""A kernel gives a thread whole blocks, so a small batch cannot use many cores."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What a run has to work with. What is slow to find out is a function, which is called only if it matters."""

    rows: Sequence[slice]
    """The envs of each worker."""
    cores: int
    has_core: bool
    """Whether the fused engine is installed."""
    may_have_gpu: bool
    """Whether it is worth importing torch to look for one."""
    preferred_device: Callable[[Sequence[str]], str]
    """The first of these GPUs, or another, or else the CPU."""
    can_send: Callable[[Config], bool]
    """Whether a worker can be sent these settings, with the code that they name."""


@dataclass(frozen=True, kw_only=True)
class Site:
    engine: str
    device: str
    loop: Literal["main", "worker", "actors"]
    """Where it learns: in the user's process, beside a batched simulator, or in every actor."""
    why: str = ""
    """What keeps the loop in the user's process."""
    copy_engine: str | None = None
    """Where workers learn: the engine of the learner that holds their state in the user's process, on the CPU."""
    weighs_gpu: bool = False
    """Whether the user has left it to `auto` to take a GPU in place of the fused engine."""


def choose_site(config: Config, needs_torch: bool, task: Task, machine: Machine) -> Site:
    """`needs_torch` says that a policy or the algorithm asks for what the kernels lack."""
    may_fuse = machine.has_core and config.engine != "torch" and not needs_torch
    on_cpu = "fused" if may_fuse else "torch"
    why = _why_in_main(config, task, machine)
    if config.record.learns_in_workers:
        return Site(engine="torch", device="cpu", loop="actors", copy_engine=on_cpu)
    if why is None:
        device = workers_device(config, task.device)
        # Only the torch engine can average its gradients with other workers'.
        is_alone_on_cpu = device == "cpu" and not _shares_members(config, machine)
        return Site(
            engine=on_cpu if is_alone_on_cpu else "torch", device=device, loop="worker", copy_engine=on_cpu
        )
    device = _device_in_main(config, task, machine, may_fuse)
    engine = on_cpu if device == "cpu" else "torch"
    weighs_gpu = engine == "fused" and config.engine == config.device == "auto"
    return Site(engine=engine, device=device, loop="main", why=why, weighs_gpu=weighs_gpu)


def quicker_site(site: Site, config: Config, machine: Machine, step: StepSize, took_gpu: bool | None) -> Site:
    """A GPU, if `auto` may take one and gradient steps of this size are heavy for the cores. Else the same site.

    The engines round differently, so a resumed run keeps its choice, `took_gpu`, however many cores it has now.
    """
    busy_cores = min(config.threads or machine.cores, math.ceil(step.samples / _SAMPLES_IN_A_BLOCK))
    is_heavy = step.work > _MOST_WORK_PER_CORE * busy_cores
    wants_gpu = is_heavy if took_gpu is None else took_gpu
    if not (site.weighs_gpu and wants_gpu and machine.may_have_gpu):
        return site
    device = machine.preferred_device(_local_gpus(config) or [""])
    return site if device == "cpu" else dataclasses.replace(site, engine="torch", device=device)


def _device_in_main(config: Config, task: Task, machine: Machine, may_fuse: bool) -> str:
    """`auto` goes to a simulator's GPU, if torch can use that here."""
    if config.device != "auto":
        return config.device
    simulators = task.device or ""
    follows = simulators.startswith("cuda") and config.backend != "ray" and config.engine != "fused"
    if may_fuse and not follows:
        return "cpu"
    return machine.preferred_device(_local_gpus(config) or [simulators])


def _local_gpus(config: Config) -> Sequence[str]:
    return () if config.backend == "ray" else config.gpus


def _why_in_main(config: Config, task: Task, machine: Machine) -> str | None:
    """Why the loop stays in the user's process. None if it runs in the simulator's workers."""
    if config.loop == "main":
        return "loop is main"
    if config.loop == "worker":
        if obstacle := _obstacle(config, task, machine):
            raise ConfigError(f"loop is worker, but {obstacle}. Change that, or set loop to main.")
        return None
    if task.game:
        return _obstacle(config, task, machine)
    if not task.device:
        return "the simulator gives no tensors"
    if config.device != "auto" and not _is_same(config.device, task.device, bool(config.gpus)):
        return f"device is {config.device}, and the simulator is on {task.device}"
    if task.device == "cpu" and _shares_members(config, machine):
        return "several workers on the CPU share one member"
    if obstacle := _obstacle(config, task, machine):
        return obstacle
    # Ray's token does not guard the ports of `torch.distributed`, and nodes may lack what a learner needs.
    return "the simulator runs on Ray, and loop is not worker" if config.backend == "ray" else None


def _obstacle(config: Config, task: Task, machine: Machine) -> str | None:
    """Why the run cannot learn in its simulator's workers. None if it can."""
    if not task.batch:
        return "the env is not a batched simulator"
    if task.game:
        return "the simulator has several agents in an env"
    if config.python:
        return "the simulator runs in another Python"
    if config.backend == "ray" and config.demonstrations:
        return "the demonstrations are files that Ray's nodes may lack"
    shares_members = _shares_members(config, machine)
    if config.engine == "fused" and (shares_members or str(task.device).startswith("cuda")):
        return "the fused engine runs only on the CPU, in one process for each member"
    if shares_members and config.compile:
        return "a gradient that several workers share cannot be compiled"
    if config.share_replay and len(machine.rows) > 1:
        return "members that share replay must be in one process"
    if not _divides_evenly(config, machine):
        return (
            f"{len(machine.rows)} workers cannot each have whole members, or an equal part of one, "
            f"of {config.population} with {config.envs_per_member:,} envs each"
        )
    if not machine.can_send(config):
        return "your networks, loss or algorithm cannot be sent to a worker"
    return None


def _shares_members(config: Config, machine: Machine) -> bool:
    """Whether several workers train one member together."""
    return len(machine.rows) > config.population


def _divides_evenly(config: Config, machine: Machine) -> bool:
    allocation = EnvAllocation(config.population, config.envs_per_member, config.seed)
    blocks = [allocation.blocks(rows) for rows in machine.rows]
    widths = {block.envs.stop - block.envs.start for own in blocks for block in own}
    return len(widths) == 1 and all(len(own) == 1 for own in blocks)


def _is_same(asked: str, simulators: str, is_masked: bool) -> bool:
    """Whether the device that was asked for is the simulator's.

    A worker that was given a GPU calls it cuda:0.
    """
    kind, _, index = asked.partition(":")
    own_kind, _, own_index = simulators.partition(":")
    return kind == own_kind and (is_masked or not index or index == (own_index or "0"))
