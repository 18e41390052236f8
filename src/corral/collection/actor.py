"""The entry object of an actor: a worker that holds a policy beside its envs, and collects whole fragments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from corral.collection import info_log, notice_board
from corral.collection.collector import LASTING, Collector, Infos, PolicyFactory
from corral.collection.positions import Position
from corral.collection.simulators import FinalColumns, Simulators
from corral.data import history, steps
from corral.data.shared import Arrays, map_arrays
from corral.host import progress
from corral.host.envs.build import Recipe
from corral.host.progress import Progress
from corral.host.single.host import Host
from corral.pool.hosts import HOST
from corral.pool.process import Launch
from corral.pool.relay import RelayedHost
from corral.pool.worker import Request, WorkerFailed

_ORIGINS = (f"{history.PREFIX}start", f"{history.PREFIX}origin")


def relaying(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method return a `WorkerFailed` in place of raising it.

    A failure of the actor's host in another Python is returned whole, and so becomes the actor's own.
    """

    @functools.wraps(method)
    def run(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except WorkerFailed as failure:
            return failure

    return run


class Actor:
    """Acts in envs. It holds their host, or with a `launch` drives a host in another Python that does."""

    def __init__(
        self, tracker: Progress, recipes: Sequence[Recipe], launch: Launch | None = None, host: Any = None
    ) -> None:
        self.progress = tracker
        self.host = host or Host(tracker, recipes)
        self._recipes = recipes
        self._launch = launch
        self._relayed: RelayedHost | None = None
        self._copied_in: list[tuple[np.ndarray, np.ndarray]] = []
        self._copied_out: list[tuple[np.ndarray, np.ndarray]] = []
        """Pairs of the supervisor's array and the relayed host's."""

    @property
    def envs(self) -> list[Any]:
        return self.host.envs

    @relaying
    def build(self, count: int) -> dict[str, Any]:
        if self._launch is None:
            self.description = self.host.build(count)
            return self.description
        if self._relayed is None:
            self._relayed = RelayedHost(self.progress, self._launch)
            self._relayed.open(HOST, self._recipes)
        self.description = self._relayed.ask(Request("build", (count,)))
        return self.description

    def record_into(self, arrays: Arrays) -> None:
        self._history = arrays
        self.host.record_into(arrays)

    @relaying
    def attach(self, fragment: Arrays, make_policy: PolicyFactory, rows: slice, info_format: str) -> None:
        self._fragment = fragment
        self._collector = Collector(
            self._simulators(fragment, info_format), fragment, make_policy(rows), self.progress
        )

    @relaying
    def collect(self, weights: Any, first_step: int, start: int, restart: bool) -> Infos:
        notice_board.begin_fragment(self._fragment, first_step, start)
        self.progress.enter(progress.NEW_POLICY)
        self._collector.policy.load(weights)
        if restart:
            self._collector.restart()
        return self._collector.collect(first_step, start)

    @relaying
    def resume(self, position: Position, steps_left: int) -> bool:
        return self._collector.resume(position, steps_left)

    @relaying
    def call(self, operation: str, name: str, arguments: dict[int, Any]) -> tuple[dict[int, Any], Any]:
        if self._relayed:
            return self._ask_host(Request("call", (operation, name, arguments)))
        return self.host.call(operation, name, arguments)

    @relaying
    def close(self) -> None:
        if self._relayed:
            self._relayed.close()
        self.host.close()

    def _simulators(self, fragment: Arrays, info_format: str = "training") -> Simulators:
        description = self.description
        layout = steps.step_layout(description["observation_space"], description["action_space"])
        lasting = {name: fragment[name] for name in LASTING if name in fragment}
        layout |= {name: (array.shape[1:], array.dtype.str) for name, array in lasting.items()}
        for key, array in steps.infos_in(fragment).items():
            layout |= steps.info_layout([key], array.shape[2:])
        rows = len(fragment["reward"])
        if self._relayed is None:
            self.host.attach(map_arrays(-1, layout, rows) | lasting, same_step=True, info_format=info_format)
            return _ActorEnvs(self.host.arrays, self.host.step, fragment)

        arrays = self._relayed.attach(
            layout | history.history_layout(description, rows, 1), rows, True, info_format
        )
        recorder = history.Recorder(self._history, arrays)
        self._copied_in = [(shared, arrays[name]) for name, shared in lasting.items()]
        self._copied_out = self._copied_in + [(self._history[name], arrays[name]) for name in _ORIGINS]
        plain_step = Request("step")

        def step(*resets: Any) -> Any:
            if resets:
                return self._ask_host(Request("step", resets))
            recorder.note_actions()
            return self._ask_host(plain_step)

        return _ActorEnvs(arrays, step, fragment)

    def _ask_host(self, request: Request) -> Any:
        """Send a request to the host in another Python.

        The host's memory is not the supervisor's, so what must outlive a crash is copied across.
        """
        assert self._relayed is not None
        for shared, hosts in self._copied_in:
            hosts[:] = shared
        try:
            return self._relayed.ask(request)
        finally:
            for shared, hosts in self._copied_out:
                shared[:] = hosts


def as_host(actor: Actor) -> Host:
    """The host of the actor's envs, for when the policy turns out to act beside the learner."""
    return actor.host


def around(host: Any) -> Actor:
    """An actor for a batched simulator, which was started as a host."""
    actor = Actor(host.progress, recipes=(), host=host)
    actor.description = host.description
    return actor


class _ActorEnvs:
    """The actor's own envs, as the collector's `Simulators`."""

    def __init__(self, arrays: Arrays, step: Callable[..., Any], fragment: Arrays) -> None:
        self.arrays = arrays
        self.numbers: Arrays = {}
        self.final_columns: list[FinalColumns] = []
        self._step = step
        self._board = fragment[notice_board.BOARD]
        self._log = info_log.InfoLog(fragment[info_log.NAME])
        self._counters = [fragment[name] for name in ("steps_done", "segment_start") if name in fragment]
        self._posted: set[str] = set()

    def reset(self) -> None:
        self.arrays["command"][:] = steps.RESET
        self._post(self._step(None, [{}] * len(self.arrays["command"])) or {})
        self.arrays["command"][:] = steps.STEP

    def step(self, commands: np.ndarray | None = None) -> Mapping[int, Mapping[str, float]]:
        if commands is not None:
            self.arrays["command"][:] = commands
        reply = self._step()
        if commands is not None:
            self.arrays["command"][:] = steps.STEP
        if not reply:
            self.numbers, self.final_columns = {}, []
            return {}
        self._post(reply)
        self.numbers = reply.get("numbers", {})
        finals = reply.get("final_info", {})
        self.final_columns = [FinalColumns(*reply["final_columns"])] if "final_columns" in reply else []
        step = sum([counter.item(0) for counter in self._counters])
        self._log.add(step, finals, self.final_columns, self.numbers)
        return finals

    def _post(self, reply: Mapping[str, Any]) -> None:
        for notice in reply.get("notices", ()):
            if notice not in self._posted:
                self._posted.add(notice)
                notice_board.post(self._board, notice)
