"""The supervisor: it starts, replaces and ends one set of workers, and owns their shared arrays."""

import collections
import contextlib
import dataclasses
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Self

from corral.config import values
from corral.config.settings import checked
from corral.config.simulators import MAX_ENVS, SimulatorConfig, Source, Variant
from corral.data.history import history_layout, read_episode
from corral.data.refusal import FIRST_STEP
from corral.data.shared import Arrays, Layout, anonymous_file, layout_bytes, map_arrays
from corral.devices.machine import require_memory, usable_cores
from corral.errors import ConfigError, PlacementError, SimulatorError, also, warn
from corral.host.simulators import says_batched
from corral.pool import episodes
from corral.pool.agreement import SpaceRange
from corral.pool.budget import RestartBudget
from corral.pool.change_log import MOST_BYTES, ChangeLog
from corral.pool.incident import Incident
from corral.pool.launches import make_log_folder, refuse_endless_starts
from corral.pool.planning import PoolSpec, plan_workers
from corral.pool.reaper import STOP_SIGNALS
from corral.pool.recipes import plain_source, written_down
from corral.pool.shield import Shield
from corral.pool.survey import SPACES, Survey, require_one_simulator
from corral.pool.switchboard import Switchboard
from corral.pool.task import Task
from corral.pool.transport import LocalTransport, Transport
from corral.pool.worker import EXIT_TIMEOUT_S, Request, Worker, WorkerFailed, known_types, sendable
from corral.terminal import printable

IncidentHandler = Callable[[Incident, bool], None]
"""Told of every incident, and whether the worker is being replaced."""


def warn_of_incident(incident: Incident, replacing: bool) -> None:
    if replacing or incident.phase == "close":
        outcome = "\nThe worker is replaced, and its envs start new episodes." if replacing else ""
        warn(f"{incident}{outcome}")


class Pool(Switchboard):
    """Workers that each hold consecutive envs, behind one entry object: a host or an actor.

    Construction builds the first envs and learns their spaces; `attach` builds the rest and shares arrays.
    From then on a request's outcome is its result or a `WorkerFailed`, to which the owner answers with
    `replace`, because only the owner knows what the failure means for its data.

    An interrupt may leave any method at any point. After one, only `settle` and `close` may be called.
    """

    def __init__(
        self,
        entry: str,
        config: SimulatorConfig,
        sources: Sequence[Source | Variant],
        log_folder: Path | None = None,
        on_incident: IncidentHandler = warn_of_incident,
        relay: bool = False,
        own_size: bool = False,
        first_index: int = 0,
        seed: int | None = None,
        keeps_error_types: bool = False,
        learning: Mapping[str, Any] | None = None,
    ) -> None:
        """Start the workers, and build an env from each of `sources`.

        Args:
            relay: an entry that cannot hold its simulator, as one in another Python, drives a host.
            own_size: there is one source, and a batched simulator decides how many envs that makes.
            first_index: the number of the first env among all the copies of a run, evaluation's included.
            keeps_error_types: a `SimulatorError` is also an instance of the exception that the env raised.
            learning: how a run uses its envs. `masks` says what to do about an action mask, `games` how to seat a
                game, and `info_rules` how to sum up infos. `kwargs_set_by` names the setting behind each argument that
                is not from `env_kwargs`, and `own_policy` refuses what a policy of Corral's would misread.
                For a batched simulator it has the `member_rows` of each member, the info key that they are
                `ranked_by`, whether it `follows_task` in clipping actions, whether episodes get `random_ages`,
                whether the learner `needs_finals`, which leaves a trained policy reads as `open_floats`, and
                whether the host `finds_device` by a first reset.
        """
        if sys.platform not in ("linux", "darwin"):
            raise ConfigError(f"Corral runs on Linux and macOS, not {sys.platform}. On Windows, use WSL2.")
        if config.backend != "inline":
            refuse_endless_starts()
        super().__init__(Shield(uses_threads=config.backend != "inline"))
        self.config = config
        self.incidents: collections.deque[Incident] = collections.deque(maxlen=100)
        self.history: Arrays = {}
        self.spare_steps = 1
        """How far workers may run past the moment whose history is wanted. Set it before `attach`."""
        self.becomes: str | None = None
        """Set before `attach`: names a function that makes another entry of each one, once its envs are built."""
        self.checks_values = True
        """Whether a value that is not finite counts as a failure, which a replay must know."""
        self.observation_mode: str | None = None
        """Set before `attach`: "same" refuses envs whose observations' bounds differ, and None warns of them."""
        self.observation_spaces: list[SpaceRange] = []
        self.warned_topics: set[str] = set()
        """Of the envs' notices that the user has been given. The pools of one run share this set."""
        self.restarts = 0
        self.latest_failure: WorkerFailed | None = None
        """The last one that was counted as a restart."""
        self.changes = ChangeLog()
        self._keeps_error_types = keeps_error_types
        self._replacing: dict[int, WorkerFailed] = {}
        """The failures whose replacements are not ready yet."""
        self._last_failures: dict[int, WorkerFailed] = {}
        self._first_requests: dict[int, Request] = {}
        self._on_incident = on_incident
        self._pool_spec = PoolSpec(
            entry=entry,
            config=config,
            variants=sources,
            may_relay=relay,
            own_size=own_size,
            first_index=first_index,
            seed=seed,
            learning=learning or {},
        )
        if log_folder is not None:
            log_folder = make_log_folder(log_folder)
        self._budget = RestartBudget(config.max_restarts)
        self._memory = anonymous_file()
        self._transport = _open_transport(config, log_folder, self._memory.fileno())
        self._release = weakref.finalize(
            self, _release, os.getpid(), self._shield, self._workers, self._transport, self._memory
        )
        with self._first_start():
            try:
                self._survey = self._start_all(says_batched(plain_source(sources[0])))
                if self._survey.finds_batch and not self._plan.suits_batch:
                    for index in list(self._workers):
                        self._kill(index)
                    self._survey = self._start_all(batched=True)
            finally:  # Only the plan that stands is warned of.
                _warn_once(self._transport.warnings.values())
            self.description = self._survey.common_description()
            self.task = Task.of(self.description)
            if self.task.batch:
                self._accept_batch()

    def attach(self, layout: Layout, arguments: Callable[[slice], tuple]) -> Arrays:
        """Share arrays with the workers. Each entry gets its own rows, then `arguments(rows)`."""
        asked_for, layout = layout, layout | history_layout(self.description, self.size, self.spare_steps)
        with self._first_start():
            needed_bytes = layout_bytes(layout, self.size) + self.env_bytes
            require_memory(needed_bytes, f"{self.size:,} envs", "Use fewer envs or members.")
            self.observation_spaces = self._survey.build_all(self.observation_mode)
            self._memory.truncate(layout_bytes(layout, self.size))
            self._attachments = [
                Request("attach", (layout, self.size, rows.start, rows.stop, self.becomes, *arguments(rows)))
                for rows in self.rows
            ]
            self.require(dict(enumerate(self._attachments)))
        self.history = map_arrays(self._memory.fileno(), layout, self.size)
        return {name: self.history.pop(name) for name in asked_for}

    @functools.cached_property
    def env_bytes(self) -> float:
        """The memory that all envs will take on this machine, judged by a few. Ask before `attach`."""
        if self.config.backend == "ray":
            return 0.0
        with self._first_start():
            return self._survey.measure_env_bytes(self._workers[0].pid) * self.size

    @property
    def closed(self) -> bool:
        return not self._release.alive

    @property
    def pids(self) -> list[int | None]:
        return [worker.pid for _, worker in sorted(self._workers.items())]

    @property
    def placements(self) -> list[Mapping[str, str]]:
        return [placement for _, placement in sorted(self._transport.placements.items())]

    def repeat_on_replacements(self, index: int, key: Hashable, request: Request) -> None:
        """A later request with the same key takes this one's place."""
        self._repeated[index].pop(key, None)
        self._repeated[index][key] = request

    def keep_awake(self) -> None:
        """Have the workers poll between quick steps, if each can have a core of its own."""
        if self.config.backend == "process" and 1 < len(self.rows) <= _cores_for_polling():
            requests = dict.fromkeys(range(len(self.rows)), Request("stay_awake"))
            with self._first_start():
                self.require(requests)
            for index, request in requests.items():
                self.repeat_on_replacements(index, request.method, request)

    def space_generators(self) -> list[list[Any]]:
        """Before `attach`: the random states of the first env's observation space and of its action space."""
        with self._first_start():
            states: list[list[Any]] = self.require({0: Request("space_generators", SPACES)})[0]
        return states

    def prepare(self, request: Request, subject: str) -> Request:
        """Encode a request that holds the user's objects, so that a refusal comes before anything is sent."""
        if self.config.backend == "inline":
            return request
        return sendable(request, bool(self.config.python) and not self._plan.worker_specs[0].relay, subject)

    def replace(self, index: int, failure: WorkerFailed) -> None:
        """Put a new worker, with its envs built but not reset, in a failed one's place. Or close and raise.

        It may also be one that depends on the failed one. Given the same `failure`, it is not counted again.
        """
        if index in self.busy:
            self._settle(index)
        if failure is not self._replacing.get(index):
            self._stop_if_incurable(index, failure)
        while True:
            self._replacing[index] = failure
            self._kill(index)
            self._count_restart(index, failure)
            try:
                self._open([index])
                self.require({index: Request("build", (self._count(index),))})
                self.require({index: self._attachments[index]})
                self._repeat_changes(index)
                break
            except WorkerFailed as again:
                failure = again
            except (ConfigError, PlacementError) as error:
                self.close()
                kind = PlacementError if isinstance(error, PlacementError) else SimulatorError
                stop = kind(f"{failure.incident}\nStopping, because its replacement cannot start. {error}")
                stop.incident = failure.incident  # type: ignore[union-attr]
                raise stop from None
        dead = [other for other, worker in list(self._workers.items()) if worker.has_ended()]
        self._budget.note_replaced(time.monotonic(), dead)
        del self._replacing[index]

    def settle(self) -> None:
        """After an interrupt: wait until every worker is idle, drop its reply, and replace those that failed."""
        self._rejoin(leaving_out=self._replacing)
        outcomes = self._wait_for_all()
        for index, outcome in [*self._replacing.items(), *outcomes.items()]:
            if isinstance(outcome, WorkerFailed):
                self.replace(index, outcome)

    def close(self) -> None:
        """Let the workers that can do so close their envs, then end every process. Always returns."""
        if self.closed:
            return
        try:
            for index in self._replacing:
                self._kill(index)
            for failure in self._finish_requests():
                self._report(failure.incident, False)
            for index in self._workers:
                self.submit(index, Request("close"))
            while self.busy:
                for index, outcome in self.wait().items():
                    if isinstance(outcome, WorkerFailed):
                        self._kill(index)
                        # Whoever closes is stopping, and a signal that says so reaches workers too.
                        if outcome.incident.signal not in [number.name for number in STOP_SIGNALS]:
                            self._report(outcome.incident, False)
            deadline = time.monotonic() + EXIT_TIMEOUT_S
            for worker in self._workers.values():
                worker.let_exit(max(deadline - time.monotonic(), 0))
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _first_start(self) -> Iterator[None]:
        """What fails before any env has run would only fail again, so it is not retried."""
        try:
            yield
        except WorkerFailed as failure:
            self._release()
            if failure.refusal:
                raise ConfigError(failure.incident.summary) from None
            incident = self._report(failure.incident, False)
            raise self._error(str(incident), incident, failure) from failure.__cause__
        except BaseException:
            self._release()
            raise

    def _stop_if_incurable(self, index: int, failure: WorkerFailed) -> None:
        """Close and raise if it is useless to replace this worker."""
        earlier = self._last_failures.get(index)
        earlier = None if earlier is failure else earlier
        self._last_failures[index] = failure
        refusal = failure.refusal_if_repeated if earlier and earlier.refusal_if_repeated else None
        if failure.refusal or refusal:
            self._kill(index)
            self.close()
            raise ConfigError(refusal or failure.incident.summary) from None
        if failure.onset == FIRST_STEP:
            self._stop(index, failure, "the env returns this from its first step on, which no restart cures")
        if failure.onset and earlier and earlier.onset:
            self._stop(index, failure, "a restart has not cured it")
        if name := self.changes.overflowed_by:
            self._stop(
                index,
                failure,
                f"new envs would lack the effects of {name!r} and other calls, which came to more than the "
                f"{MOST_BYTES // 1_000_000} MB that are kept. Call only when something changes, or set an "
                "attribute, of which the latest value is enough",
            )

    def _stop(self, index: int, failure: WorkerFailed, reason: str) -> NoReturn:
        self._kill(index)
        incident = self._report(failure.incident, False)
        self.close()
        message = f"{incident}\nStopping, because {reason}."
        raise self._error(message, incident, failure) from failure.__cause__

    def _repeat_changes(self, index: int) -> None:
        """Bring a new worker's envs to the state that calls had put the old ones in."""
        for change in self.changes:
            for request in change.requests(self.rows[index]):
                self._repeat(index, request, change.is_required)
        for request in self._repeated[index].values():
            self._repeat(index, request, True)

    def _repeat(self, index: int, request: Request, is_required: bool) -> None:
        outcome = self.require({index: request})[index]
        if request.method == "call" and is_required and (problem := outcome[1]):
            _, kind, text = problem
            message = (
                f"{request.arguments[1]!r} had changed the envs, and raised {kind} when it was repeated on new "
                f"ones: {text}. Let it work on an env that has just been reset."
            )
            raise ConfigError(printable(message))

    def _count_restart(self, index: int, failure: WorkerFailed) -> None:
        """Report a failure and charge it to the budget, once. If that is spent, close and raise."""
        is_new = failure is not self.latest_failure
        if (
            is_new
            and not failure.is_stop
            and not self._budget.spend_on(index, self._asked_at[index], time.monotonic(), failure)
        ):
            spent = f"{self.config.max_restarts} restarts within an hour are used up"
            reason = spent if self.config.max_restarts else "restarts are off"
            self._stop(index, failure, f"{reason} (max_restarts)")
        self.latest_failure = failure
        self.restarts += is_new
        if failure.is_stop:
            warn(
                f"{failure.incident.signal} to the whole job ended worker {index}. Its envs start new episodes."
            )
        elif not (self.incidents and self.incidents[-1].time == failure.incident.time):
            self._report(failure.incident, True)

    def _error(self, message: str, incident: Incident, failure: WorkerFailed) -> SimulatorError:
        kinds = known_types(failure.types) if self._keeps_error_types else ()
        return also(SimulatorError(message, incident), *kinds)

    def _start_all(self, batched: bool) -> Survey:
        """Plan the workers and start them, each with its first env."""
        self._plan = plan_workers(self._pool_spec, self._transport, batched)
        self._assign(self._plan.rows)
        self._repeated: list[dict[Hashable, Request]] = [{} for _ in self.rows]
        self._open(range(len(self.rows)))
        return Survey(self, self.rows)

    def _assign(self, rows: list[slice]) -> None:
        self.rows = rows
        self.size = rows[-1].stop
        self.worker_of = [index for index in range(len(rows)) for _ in range(self._count(index))]

    def _accept_batch(self) -> None:
        require_one_simulator(self._pool_spec)
        if self._pool_spec.own_size:
            self._assign([slice(0, checked("num_envs", self.description["rows"], values.whole(1, MAX_ENVS)))])
        _warn_once(one["warnings"] for one in self._survey.descriptions)

    def _open(self, indices: Sequence[int]) -> None:
        for index in indices:
            self._shield.run(functools.partial(self._start, index))
        self.require({index: self._first_requests[index] for index in indices})

    def _start(self, index: int) -> None:
        try:
            self._workers[index], self._first_requests[index] = self._transport.start(
                index, self._plan.worker_specs[index]
            )
        except OSError as error:
            raise ConfigError(f"Cannot start worker {index}: {error}.") from None

    def _count(self, index: int) -> int:
        return self.rows[index].stop - self.rows[index].start

    def _report(self, incident: Incident, replacing: bool) -> Incident:
        """Add what a replay needs, before a replacement overwrites the history."""
        config, env, episode = self.config, incident.env, None
        if self.history and env is not None and incident.phase in ("reset", "step", "call"):
            episode = read_episode(self.history, self.description["action_space"], env)
        is_game = episode and self.description.get("game")
        seating = {"games": self._pool_spec.learning["games"]} if is_game else {}
        variants = self._pool_spec.variants
        kept = ("max_episode_steps", "gpus", "python", "step_timeout_s", "start_timeout_s")
        recipe = {name: getattr(config, name) for name in kept if getattr(config, name)}
        incident = dataclasses.replace(
            incident,
            recipe=recipe | written_down(config, variants[min(env or 0, len(variants) - 1)]),
            episode=episode and {**episodes.to_record(episode), "finite": self.checks_values, **seating},
        )
        self.incidents.append(incident)
        self._on_incident(incident, replacing)
        return incident


def _cores_for_polling() -> int:
    """Under a CPU quota polling is charged as work, so one core's worth of it is left for this process."""
    cores = usable_cores()
    has_quota = hasattr(os, "sched_getaffinity") and cores < len(os.sched_getaffinity(0))
    return cores - 1 if has_quota else cores


def _warn_once(by_worker: Iterable[Sequence[str]]) -> None:
    for text in dict.fromkeys(text for texts in by_worker for text in texts):
        warn(text)


def _release(
    owner: int, shield: Shield, workers: dict[int, Worker], transport: Transport, memory: BinaryIO
) -> None:
    def release() -> None:
        for worker in workers.values():
            worker.kill()
        transport.close()
        memory.close()

    if os.getpid() == owner:  # A fork of the owner, such as a data loader, must leave the workers alone.
        shield.run(release)


def _open_transport(config: SimulatorConfig, log_folder: Path | None, memory_descriptor: int) -> Transport:
    if config.backend != "ray":
        return LocalTransport(config, log_folder, memory_descriptor)
    from corral.pool.cluster.transport import RayTransport

    return RayTransport(config, log_folder, memory_descriptor)
