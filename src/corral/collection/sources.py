"""Sources of fragments: the policy goes to the simulators where it can, and stays by the learner where not."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corral.collection.collector import (
    OUTCOMES,
    Collector,
    FinalInfos,
    PolicyFactory,
    as_fragment,
    fragment_layout,
)
from corral.collection.positions import Position, mark
from corral.collection.supervised import Supervised
from corral.config.simulators import SimulatorConfig
from corral.config.simulators import Source as EnvSource
from corral.devices.machine import require_memory
from corral.host.data.shared import Arrays, Layout, layout_bytes, map_arrays
from corral.host.data.tensors import copied, to_tensor
from corral.host.progress import Progress
from corral.learning.fragment import Fragment
from corral.pool.hosts import HOST
from corral.pool.supervisor import IncidentHandler, Pool, warn_of_incident
from corral.pool.worker import Request, WorkerFailed

WeightsFor = Callable[[slice], Any]
"""The weights that the policy of some rows loads."""


@dataclass(frozen=True)
class Order:
    weights: WeightsFor
    first_step: int
    version: int
    restart: bool


class Source(abc.ABC):
    """Opening one builds the first envs, so `pool.description` is known before a policy is chosen."""

    arrays: Arrays

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.pending: Order | None = None

    def start(
        self, make_policy: PolicyFactory, extras: Layout, length: int, seed_keys: np.ndarray, memory: int = 0
    ) -> None:
        """`seed_keys` [P, N] seeds each env's episodes, and says how the rows divide into members."""
        self._length, self.pool.spare_steps = length, 2 * length
        self._attach(
            make_policy, fragment_layout(self.pool.description, length, extras, memory), seed_keys.ravel()
        )
        self._by_member = {
            name: array.reshape(*seed_keys.shape, *array.shape[1:]) for name, array in self.arrays.items()
        }

    def request(self, weights: WeightsFor, number: int, version: int, restart: bool = False) -> None:
        """Ask for the `number`th fragment. With `restart`, every env begins a new episode first."""
        self.pending = Order(weights, number * self._length, version, restart)

    def receive(self, copy: bool = False) -> Fragment:
        """Wait for the fragment. Only a copy stays valid after the next request."""
        order = self.pending
        assert order is not None
        final_infos, self.pending = self._complete(order), None
        arrays = {name: copied(array) for name, array in self._by_member.items()} if copy else self._by_member
        return as_fragment(arrays, final_infos, order.version)

    def abandon(self) -> None:
        """After an interrupt: drop the fragment under way. The next request must be one with `restart`."""
        self.pool.settle()
        self.pending = None

    def play_to(self, position: Position) -> bool:
        """Before the first request: whether every env could be brought to its place in its episode."""
        for name, array in self.arrays.items():
            if name.startswith("obs.") and "length" in position:
                array[:, -1] = position[name]
        return "length" in position and self._play_to(position)

    @abc.abstractmethod
    def _play_to(self, position: Position) -> bool: ...

    @abc.abstractmethod
    def _attach(self, make_policy: PolicyFactory, layout: Layout, seed_keys: np.ndarray) -> None: ...

    @abc.abstractmethod
    def _complete(self, order: Order) -> FinalInfos: ...


def open_source(
    config: SimulatorConfig,
    envs: Sequence[EnvSource],
    log_folder: Path | None = None,
    on_incident: IncidentHandler = warn_of_incident,
    must_overlap: bool = False,
    seed: int | None = None,
) -> Source:
    """With `must_overlap`, simulators in another Python get actors too, since only actors work unattended."""
    is_remote = config.backend == "ray"  # Then single steps must not cross the network.
    if config.python and not (must_overlap or is_remote):
        return HostSource(Pool(HOST, config, envs, log_folder, on_incident, seed=seed))
    pool = Pool("corral.collection.actor:Actor", config, envs, log_folder, on_incident, relay=True, seed=seed)
    return HostSource(pool) if pool.description["batched"] and not is_remote else ActorSource(pool)


def mark_crash(arrays: Arrays, rows: slice, steps_done: int) -> int:
    """Make the step in hand an invalid, truncated one, and return its index."""
    step = min(steps_done, arrays["reward"].shape[1] - 1)
    for name, value in zip(OUTCOMES, (0.0, False, True, False), strict=True):
        arrays[name][rows, step] = value
    return step


class ActorSource(Source):
    """Each worker collects its rows of the fragment by itself, and is woken once for it."""

    def _attach(self, make_policy: PolicyFactory, layout: Layout, seed_keys: np.ndarray) -> None:
        self.arrays = self.pool.attach(layout, lambda rows: (make_policy, rows))
        self.arrays["seed_key"][:] = seed_keys
        self._orders: dict[int, Order] = {}
        self._finished: dict[int, FinalInfos] = {}

    def request(self, weights: WeightsFor, number: int, version: int, restart: bool = False) -> None:
        super().request(weights, number, version, restart)
        assert self.pending is not None
        for index in range(len(self.pool.rows)):
            self._begin(index, self.pending)

    def abandon(self) -> None:
        super().abandon()
        self._finished.clear()

    def exchange(self, weights: WeightsFor, number: int, version: int) -> tuple[Fragment, Arrays]:
        """Receive a copy, with its `mark`, and request the next: of each actor as soon as it is done.

        So a quick actor uses the time that it would spend waiting for a slow one.
        """
        order, following = self.pending, Order(weights, number * self._length, version, False)
        assert order is not None
        copies = {name: np.empty_like(array) for name, array in self.arrays.items()}
        marks = {}

        def send_on(index: int) -> None:
            arrays, history = (
                {name: array[self.pool.rows[index]] for name, array in whole.items()}
                for whole in (self.arrays, self.pool.history)
            )
            for name, array in arrays.items():
                copies[name][self.pool.rows[index]] = array
            marks[index] = mark(arrays, history)
            self._begin(index, following)

        final_infos, self.pending = self._complete(order, send_on), following
        by_member = {name: array.reshape(self._by_member[name].shape) for name, array in copies.items()}
        marked = {name: np.concatenate([marks[index][name] for index in sorted(marks)]) for name in marks[0]}
        return as_fragment(by_member, final_infos, order.version), marked

    def _play_to(self, position: Position) -> bool:
        parts = [{name: array[rows] for name, array in position.items()} for rows in self.pool.rows]
        outcomes = self.pool.ask({index: Request("resume", (part,)) for index, part in enumerate(parts)})
        for index, outcome in outcomes.items():
            if isinstance(outcome, WorkerFailed):
                self.pool.replace(index, outcome)
        return all(outcome is True for outcome in outcomes.values())

    def _begin(self, index: int, order: Order) -> None:
        rows, self._orders[index] = self.pool.rows[index], order
        for name, array in self.arrays.items():
            if name.startswith("obs."):  # For an actor that died between fragments.
                array[rows, 0] = array[rows, -1]
        self._submit(index, 0)

    def _submit(self, index: int, start: int) -> None:
        order, rows = self._orders[index], self.pool.rows[index]
        self.arrays["steps_done"][rows] = start
        arguments = (order.weights(rows), order.first_step, start, order.restart)
        self.pool.submit(index, Request("collect", arguments, shares_first=True))

    def _complete(self, order: Order, on_done: Callable[[int], None] = lambda _: None) -> FinalInfos:
        final_infos: FinalInfos = {}
        awaited = set(self._orders)
        while True:
            for index in sorted(awaited & self._finished.keys()):
                first, infos = self.pool.rows[index].start, self._finished.pop(index)
                final_infos.update({(first + row, step): info for (row, step), info in infos.items()})
                awaited.remove(index)
                on_done(index)
            if not awaited & self.pool.busy:
                return final_infos
            for index, outcome in self.pool.wait().items():
                if isinstance(outcome, WorkerFailed):
                    rows = self.pool.rows[index]
                    self.pool.replace(index, outcome)
                    steps_done = int(self.arrays["steps_done"][rows].min())
                    self._submit(index, mark_crash(self.arrays, rows, steps_done) + 1)
                else:
                    self._finished[index] = outcome


class HostSource(Source):
    """The policy acts here, for all rows at once, and the workers are woken for every step."""

    device: str | None = None
    """Set before `start`, for a batched simulator in this process: observations are then tensors there."""

    def _attach(self, make_policy: PolicyFactory, layout: Layout, seed_keys: np.ndarray) -> None:
        require_memory(
            layout_bytes(layout, self.pool.size), "A fragment", "Use fewer envs or shorter fragments."
        )
        simulators = Supervised(self.pool, seed_keys)
        self._hosts = simulators.hosts
        self.arrays = map_arrays(-1, layout, self.pool.size)
        self.arrays.update({name: simulators.arrays[name] for name in ("seed_key", "episode")})
        if self.device:
            self._observe_on(self.device, simulators.arrays)
        self._everyone = slice(0, self.pool.size)
        self._collector = Collector(simulators, self.arrays, make_policy(self._everyone), Progress())

    def abandon(self) -> None:
        self._hosts.interrupted = True  # So its next reset expects no replies.
        super().abandon()

    def _observe_on(self, device: str, step_arrays: Arrays) -> None:
        for arrays in (self.arrays, step_arrays):
            names = [name for name in arrays if name.startswith(("obs.", "final_obs."))]
            arrays.update({name: to_tensor(arrays[name], device) for name in names})
        for index, rows in enumerate(self.pool.rows):
            request = Request("observe_into", ({name: step_arrays[name][rows] for name in names},))
            self.pool.require({index: request})
            self.pool.repeat_on_replacements(index, request.method, request)

    def _play_to(self, position: Position) -> bool:
        return self._collector.resume(position)

    def _complete(self, order: Order) -> FinalInfos:
        self._collector.policy.load(order.weights(self._everyone))
        if order.restart:
            self._collector.restart()
        return self._collector.collect(order.first_step)
