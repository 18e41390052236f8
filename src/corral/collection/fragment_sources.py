"""The usual sources: the policy goes to the simulators where it can, and stays by the learner where not."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corral.collection import info_log, notice_board
from corral.collection.allocation import EnvAllocation
from corral.collection.collector import (
    LASTING,
    Collector,
    Infos,
    PolicyFactory,
    as_fragment,
    fragment_layout,
    infos_of_a_step,
    infos_until_crash,
    joined_infos,
)
from corral.collection.positions import Position, mark
from corral.collection.source import Collected, RolloutJob, RolloutSource, Simulation, Stops, mark_crash
from corral.collection.supervised import Supervised
from corral.data.shared import Arrays, Layout, layout_bytes, map_arrays
from corral.data.tensors import copied, like, to_tensor
from corral.devices.machine import require_memory
from corral.host.progress import Progress
from corral.learning.learner import Learner
from corral.policy.noise import Stream
from corral.policy.parameters import NetworkLoader
from corral.pool.hosts import HOST
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed

_ACTOR = "corral.collection.actor:Actor"
_LARGE_INPUT_BYTES = 3000
"""A user's encoder that reads more than this is taken to be as costly as a CNN."""


def open_source(simulation: Simulation, must_overlap: bool = False) -> "FragmentSource":
    """Start the workers, as actors where they can be, and else as hosts that a policy in this process steps.

    With `must_overlap`, simulators in another Python get actors too, since only actors work unattended.
    """
    is_remote = simulation.config.backend == "ray"  # Then single steps must not cross the network.
    if simulation.config.python and not (must_overlap or is_remote):
        return HostSource(simulation.open_pool(HOST, relay=False))
    pool = simulation.open_pool(_ACTOR, relay=True)
    return HostSource(pool) if pool.task.batch and not is_remote else ActorSource(pool)


def suited_to(learner: Learner, source: RolloutSource) -> RolloutSource:
    """The source, or another of the same workers if that suits the learner better.

    A kernel acts in a batched simulator's worker, which saves two messages a step. Torch has more threads here.
    Pictures that are learned from on a GPU are also acted on there, in one batch, and so go up only once.
    """
    config = source.pool.config
    has_local_workers = config.backend != "inline" and not config.python
    if type(source) is HostSource and has_local_workers and learner.engine.name == "fused":
        return ActorSource(source.pool) if learner.numpy_actor or not learner.policy.algorithm else source
    has_pictures = (
        any(raw.picture for raw in learner.features.raw) or learner.features.raw_bytes > _LARGE_INPUT_BYTES
    )
    if learner.engine.device == "cpu" or not has_pictures or source.pool.task.batch:
        return source
    if learner.policy.agents:  # A game's seats are sorted out on the host.
        return source
    if type(source) is ActorSource and config.backend != "ray" and not config.python:
        source.pool.becomes = "corral.collection.actor:as_host"
        return GpuSource(source.pool)
    return GpuSource(source.pool) if type(source) is HostSource else source


def tensor_device(pool: Pool) -> str | None:
    """Where a simulator in this process keeps its tensors. None if it has none, or is in a worker."""
    device = pool.task.device if pool.config.backend == "inline" else None
    return "cuda:0" if device == "cuda" else device


class FragmentSource(RolloutSource):
    """A `RolloutSource` in which every env takes the same number of steps for each fragment."""

    def start(self, learner: Learner, allocation: EnvAllocation) -> None:
        spec, numpy_actor = learner.policy, learner.numpy_actor
        if numpy_actor:
            spec = dataclasses.replace(spec, algorithm=None)  # Its class would make each worker import torch.
        bind, device = self._place_policy(learner)
        compiles = device != "cpu" or bool(learner.config.compile)  # A CUDA graph takes no time to make.
        make_policy = functools.partial(
            allocation.policy, spec, bind, device, numpy_actor=numpy_actor, compiles=compiles
        )
        self.start_policy(
            make_policy,
            allocation,
            allocation.extras(spec),
            learner.fragment_steps,
            allocation.memory_width(spec),
            info_keys=learner.info_keys,
        )

    def start_policy(
        self,
        make_policy: PolicyFactory,
        allocation: EnvAllocation,
        extras: Layout,
        length: int,
        memory_width: int = 0,
        info_format: str = "training",
        info_keys: Sequence[str] = (),
    ) -> None:
        """As `start`, for any policy. `extras` is what it records at each of a fragment's `length` steps."""
        self._allocation = allocation
        self._length = length
        self.pool.spare_steps = 2 * length
        layout = fragment_layout(self.pool.description, length, extras, memory_width, info_keys)
        self._attach(make_policy, layout, info_format)
        self.arrays["seed_key"][:] = allocation.keys(Stream.EPISODES)
        self._by_member = {name: allocation.by_member(array) for name, array in self.arrays.items()}

    def receive(self, copy: bool) -> Collected:
        job = self.pending
        assert job is not None
        infos = self._complete(job)
        self.pending = None
        arrays = {name: copied(array) for name, array in self._by_member.items()} if copy else self._by_member
        marked = mark(self.arrays, self.pool.history, self.pool.task.batch is not None)
        notice_board.warn_of_new(arrays[notice_board.BOARD], self.pool.warned_topics)
        return Collected(as_fragment(arrays, infos, job.version), marked, job)

    def abandon(self) -> None:
        """After an interrupt: drop the fragment under way. The next job must be one with `restart`."""
        self.pool.settle()
        self.pending = None

    def play_to(self, position: Position, stops: Stops) -> bool:
        if "length" not in position:
            return False
        for name, array in self.arrays.items():
            if name.startswith("obs."):
                array[:, -1] = like(array, position[name])
        for steps_left in sorted(stops, reverse=True):
            if not self._play_to(position, steps_left):
                return False
            stops[steps_left]()
        return self._play_to(position, 0)

    @abc.abstractmethod
    def _place_policy(self, learner: Learner) -> tuple[NetworkLoader | None, str]:
        """How a plain MLP runs when it acts, or None for in torch, and on which device torch acts."""

    @abc.abstractmethod
    def _attach(self, make_policy: PolicyFactory, layout: Layout, info_format: str) -> None: ...

    @abc.abstractmethod
    def _complete(self, job: RolloutJob) -> Infos: ...

    @abc.abstractmethod
    def _play_to(self, position: Position, steps_left: int) -> bool: ...


class ActorSource(FragmentSource):
    """Each worker collects its rows of the fragment by itself, and is woken once for it."""

    def request(self, job: RolloutJob) -> None:
        super().request(job)
        for index in range(len(self.pool.rows)):
            self._begin(index, job)

    def exchange(self, following: RolloutJob) -> Collected:
        """Each actor is sent on as soon as it is done, so a quick one does not wait for a slow one."""
        job = self.pending
        assert job is not None
        copies = {name: np.empty_like(array) for name, array in self.arrays.items()}
        marks = {}

        def send_on(index: int) -> None:
            rows = self.pool.rows[index]
            arrays = _rows_of(self.arrays, rows)
            for name, array in arrays.items():
                copies[name][rows] = array
            marks[index] = mark(arrays, _rows_of(self.pool.history, rows), self.pool.task.batch is not None)
            self._begin(index, following)

        infos = self._complete(job, send_on)
        self.pending = following
        by_member = {name: self._allocation.by_member(array) for name, array in copies.items()}
        marked = {name: np.concatenate([marks[index][name] for index in sorted(marks)]) for name in marks[0]}
        notice_board.warn_of_new(by_member[notice_board.BOARD], self.pool.warned_topics)
        return Collected(as_fragment(by_member, infos, job.version), marked, job)

    def abandon(self) -> None:
        super().abandon()
        self._finished.clear()
        self._salvaged.clear()

    def _place_policy(self, learner: Learner) -> tuple[NetworkLoader | None, str]:
        # Only an encoder is worth a CUDA context in each worker. One that was given a GPU sees only that.
        is_on_gpu = learner.engine.device != "cpu" and learner.config.gpus and learner.features.raw
        return learner.engine.acting, "cuda:0" if is_on_gpu else "cpu"

    def _attach(self, make_policy: PolicyFactory, layout: Layout, info_format: str) -> None:
        layout = layout | info_log.layout(self._length, self.pool.rows, info_format)
        if self.pool.task.batch and not self.pool.config.python:
            self.pool.becomes = "corral.collection.actor:around"
        self.arrays = self.pool.attach(layout, lambda rows: (make_policy, rows, info_format))
        logs = self.arrays.pop(info_log.NAME)
        self._logs = [info_log.InfoLog(logs[rows]) for rows in self.pool.rows]
        self._jobs: dict[int, RolloutJob] = {}
        self._finished: dict[int, Infos] = {}
        self._salvaged: dict[int, list[Infos]] = {}
        """By actor, the infos that those before it left of the fragment in hand."""

    def _play_to(self, position: Position, steps_left: int) -> bool:
        requests = {
            index: Request("resume", (_rows_of(position, rows), steps_left))
            for index, rows in enumerate(self.pool.rows)
        }
        outcomes = self.pool.ask(requests)
        for index, outcome in outcomes.items():
            if isinstance(outcome, WorkerFailed):
                self.pool.replace(index, outcome)
        return all(outcome is True for outcome in outcomes.values())

    def _begin(self, index: int, job: RolloutJob) -> None:
        rows = self.pool.rows[index]
        self._jobs[index] = job
        for name, array in self.arrays.items():
            if name.startswith("obs."):  # For an actor that died between fragments.
                array[rows, 0] = array[rows, -1]
        self._submit(index, 0)

    def _submit(self, index: int, start: int) -> None:
        job, rows = self._jobs[index], self.pool.rows[index]
        self.arrays["steps_done"][rows] = start
        self._logs[index].clear()
        arguments = (job.weights(rows), job.number * self._length, start, job.restart)
        self.pool.submit(index, Request("collect", arguments, shares_first=True, is_plain=True))

    def _complete(self, job: RolloutJob, on_done: Callable[[int], None] = lambda _: None) -> Infos:
        parts = []
        awaited = set(self._jobs)
        while True:
            for index in sorted(awaited & self._finished.keys()):
                own = [*self._salvaged.pop(index, ()), self._finished.pop(index)]
                parts += [(self.pool.rows[index], infos) for infos in own]
                awaited.remove(index)
                on_done(index)
            if not awaited & self.pool.busy:
                return joined_infos(parts, self.pool.size)
            for index, outcome in self.pool.wait().items():
                if isinstance(outcome, WorkerFailed):
                    self._recover(index, outcome)
                else:
                    self._finished[index] = outcome

    def _recover(self, index: int, failure: WorkerFailed) -> None:
        """A new actor goes on from the step after the one that failed."""
        rows = self.pool.rows[index]
        notice_board.warn_after_failure(self.arrays[notice_board.BOARD], rows, self.pool.warned_topics)
        self.pool.replace(index, failure)
        step = mark_crash(self.arrays, rows, int(self.arrays["steps_done"][rows].min()))
        infos = infos_until_crash(self._logs[index], failure.incident, rows, step, self._length)
        self._salvaged.setdefault(index, []).append(infos)
        self._submit(index, step + 1)


class HostSource(FragmentSource):
    """The policy acts here, for all rows at once, and the workers are woken for every step."""

    _tensor_device: str | None = None
    """For a batched simulator in this process and on the learner's device: observations are then tensors there."""

    def abandon(self) -> None:
        self._hosts.interrupted = True  # So its next reset expects no replies.
        super().abandon()

    def _place_policy(self, learner: Learner) -> tuple[NetworkLoader | None, str]:
        engine = learner.engine
        if engine.name == "torch" and engine.device == tensor_device(self.pool):
            self._tensor_device = engine.device
        is_large_batch = engine.device != "cpu" and self.pool.task.batch is not None
        return None if self._tensor_device or is_large_batch else engine.acting, engine.device

    def _attach(self, make_policy: PolicyFactory, layout: Layout, info_format: str) -> None:
        require_memory(
            layout_bytes(layout, self.pool.size), "A fragment", "Use fewer envs or shorter fragments."
        )
        simulators = Supervised(self.pool, info_format, infos_of_a_step(layout))
        self._hosts = simulators.hosts
        self.arrays = map_arrays(-1, layout, self.pool.size)
        self.arrays.update({name: simulators.arrays[name] for name in LASTING if name in layout})
        if self._tensor_device:
            self._observe_on(self._tensor_device, simulators.arrays)
        self._everyone = slice(0, self.pool.size)
        self._collector = Collector(simulators, self.arrays, make_policy(self._everyone), Progress())

    def _observe_on(self, device: str, step_arrays: Arrays) -> None:
        for arrays in (self.arrays, step_arrays):
            names = [name for name in arrays if name.startswith(("obs.", "final_obs."))]
            arrays.update({name: to_tensor(arrays[name], device) for name in names})
        for index, rows in enumerate(self.pool.rows):
            request = Request("observe_into", ({name: step_arrays[name][rows] for name in names},))
            self.pool.require({index: request})
            self.pool.repeat_on_replacements(index, request.method, request)

    def _play_to(self, position: Position, steps_left: int) -> bool:
        return self._collector.resume(position, steps_left)

    def _complete(self, job: RolloutJob) -> Infos:
        self._collector.policy.load(job.weights(self._everyone))
        if job.restart:
            self._collector.restart()
        return self._collector.collect(job.number * self._length)


class GpuSource(FragmentSource):
    """The policy acts here on a GPU, where the observations then stay.

    It acts for one half of the workers while the other half simulates.
    """

    def _place_policy(self, learner: Learner) -> tuple[NetworkLoader | None, str]:
        self._engine: Any = learner.engine
        return None, learner.engine.device

    def _attach(self, make_policy: PolicyFactory, layout: Layout, info_format: str) -> None:
        device, simulators = self._engine.device, Supervised(self.pool, info_format, infos_of_a_step(layout))
        observed = {name: one for name, one in layout.items() if name.startswith(("obs.", "final_obs."))}
        advice = "Use fewer envs or shorter fragments."
        require_memory(
            layout_bytes(observed, self.pool.size), "A fragment", advice, self._engine.free_bytes()
        )
        self.arrays = map_arrays(-1, layout, self.pool.size)
        self.arrays |= {name: simulators.arrays[name] for name in LASTING if name in layout}
        self.arrays |= {
            name: self._engine.zeros((self.pool.size, *shape), dtype)
            for name, (shape, dtype) in observed.items()
        }
        workers = simulators.hosts.everyone
        halves = [workers[: len(workers) // 2], workers[len(workers) // 2 :]]
        self._parts = [simulators.part(half, device) for half in halves if half]
        self._collectors = [
            Collector(part, _rows_of(self.arrays, part.rows), make_policy(part.rows), Progress())
            for part in self._parts
        ]

    def _play_to(self, position: Position, steps_left: int) -> bool:
        outcomes = [
            collector.resume(_rows_of(position, part.rows), steps_left)
            for part, collector in zip(self._parts, self._collectors, strict=True)
        ]
        return all(outcomes)

    def _complete(self, job: RolloutJob) -> Infos:
        infos, turns = [], []
        for part, collector in zip(self._parts, self._collectors, strict=True):
            collector.policy.load(job.weights(part.rows))
            if job.restart:
                collector.restart()
            own = collector.begin(0)
            infos.append((part.rows, own))
            turns.append(collector.acting(job.number * self._length, 0, own))
        with self._engine.active():
            for step in range(self._length + 1):
                for part, turn in zip(self._parts, turns, strict=True):
                    next(turn, None)  # Waits for this part's last step, and chooses its next actions.
                    if step < self._length:
                        part.send()
        return joined_infos(infos, self.pool.size)


def _rows_of(arrays: Arrays, rows: slice) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}
