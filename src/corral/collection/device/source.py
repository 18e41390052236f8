"""The source whose workers also learn. The run's own learner is then a copy, which follows theirs."""

import itertools
import time

import numpy as np

from corral.collection.allocation import EnvAllocation
from corral.collection.collector import OUTCOMES, at_fault
from corral.collection.device import exchange
from corral.collection.device.exchange import ProcessGroupBroken, RolloutReport, WorkerAssignment
from corral.collection.device.process_groups import ProcessGroups
from corral.collection.notice_board import warn_once
from corral.collection.positions import mark
from corral.collection.source import Collected, Learned, RolloutJob, RolloutSource
from corral.config.search import SHAPING
from corral.data.shared import Arrays
from corral.learning.fragment import Fragment
from corral.learning.learner import SETTING, Learner, Metrics
from corral.learning.shards import Shard
from corral.policy.noise import Stream
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed

_WORKER = "corral.collection.device.worker:LearningWorker"


class DeviceSource(RolloutSource):
    """Lets the workers collect and learn, and takes each whole update into the run's learner.

    A worker that fails is replaced, starts from the last whole update, and collects its fragment again. So do the
    others of its process group.
    """

    device: str
    """Where the first worker learns, once it has started."""

    def __init__(self, pool: Pool, engine: str) -> None:
        super().__init__(pool)
        self._engine = engine

    def start(self, learner: Learner, allocation: EnvAllocation) -> None:
        pool, config = self.pool, learner.config
        learner.overlaps = False
        self._learner = learner
        self._allocation = allocation
        blocks = [allocation.blocks(rows)[0] for rows in pool.rows]
        self._shards = [Shard(block.members, block.envs) for block in blocks]
        self._groups = ProcessGroups(pool, self._shards)

        sent = exchange.for_workers(config)
        shaping = [name.removeprefix(SETTING) for name in learner.state if name.startswith(SETTING + SHAPING)]
        nodes = [placement.get("node") for placement in pool.placements]
        shapes = [
            {name: array.shape for name, array in shard.within(learner.state).items()}
            for shard in self._shards
        ]

        def arguments(rows: slice) -> tuple[WorkerAssignment]:
            index = pool.rows.index(rows)
            assignment = WorkerAssignment(
                config=sent,
                policy=learner.policy,
                members=self._shards[index].members,
                envs=self._shards[index].envs,
                state_shapes=shapes[index],
                shaping=shaping,
                engine=self._engine,
                neighbours=nodes.count(nodes[index]),
            )
            return (assignment,)

        pool.becomes = _WORKER
        self.arrays = pool.attach(
            exchange.shared_layout(learner, pool.description, self._shards[0]), arguments
        )
        self.arrays["seed_key"][:] = allocation.keys(Stream.EPISODES)
        self._shared_states = [
            exchange.state_in(self.arrays, rows, own) for rows, own in zip(pool.rows, shapes, strict=True)
        ]
        self._shared_revision = learner.revision
        while isinstance(device := pool.ask({0: Request("device")})[0], WorkerFailed):
            pool.replace(0, device)
        self.device = device

    def receive(self, copy: bool) -> Collected:
        job = self.pending
        assert job is not None
        self._share_changes()
        reports: dict[int, RolloutReport] = {}
        metrics: dict[int, Metrics] = {}
        crashes: list[np.ndarray] = []
        while len(metrics) < len(self._shards):
            self._collect(job, reports, crashes)
            started = time.perf_counter()
            self._learn(job, reports, metrics)
        self.pending = None

        restarted = np.zeros(self.pool.size, bool)
        for index, report in reports.items():
            restarted[self.pool.rows[index]] = report.restarted
        learned = Learned(
            update=lambda *_: self._take_update(metrics),
            restarted=self._allocation.by_member(restarted),
            seconds=time.perf_counter() - started,
            crashes=crashes,
        )
        return Collected(self._fragment(job, reports), mark(self.arrays, self.pool.history), job, learned)

    def _share_changes(self) -> None:
        """Hand the workers what PBT, a schedule or the user has changed in the learner since the last update."""
        learner = self._learner
        is_revised = learner.revision != self._shared_revision
        changed = {
            name: array for name, array in learner.state.items() if is_revised or name not in learner.trained
        }
        for index in range(len(self._shards)):
            self._share(index, changed)
        self._shared_revision = learner.revision

    def _share(self, index: int, state: Arrays) -> None:
        for name, array in self._shards[index].within(state).items():
            self._shared_states[index][name][:] = array

    def _collect(self, job: RolloutJob, reports: dict[int, RolloutReport], crashes: list[np.ndarray]) -> None:
        """Fill in the missing reports, and add to `crashes` the envs that each failure of a simulator cuts."""
        learner = self._learner
        request = Request(
            "collect", (job.number, learner.progress(job.number), job.restart, learner.revision)
        )
        while missing := [index for index in range(len(self._shards)) if index not in reports]:
            outcomes = self.pool.ask(dict.fromkeys(missing, request))
            for index, outcome in outcomes.items():
                if isinstance(outcome, WorkerFailed):
                    self._replace(index, outcome, reports)
                    rows = self.pool.rows[index]
                    cut = np.zeros(self.pool.size, bool)
                    cut[rows] = bool(at_fault(outcome.incident, rows))
                    crashes.append(self._allocation.by_member(cut))
                elif outcome is not None:
                    reports[index] = outcome
                    warn_once(outcome.notices, self.pool.warned_topics)
            new_workers = [index for index, outcome in outcomes.items() if outcome is None]
            self._groups.joined.difference_update(new_workers)
            for new in new_workers:
                # They are still in the process group of the worker that was replaced, and cannot leave it.
                for survivor in sorted(self._groups.joined.intersection(self._groups.workers_with(new))):
                    assert self.pool.latest_failure
                    self._replace(survivor, self.pool.latest_failure, reports)
                if failure := self._supply(new) or self._groups.prepare(new):
                    self._replace(new, failure, reports)

    def _learn(self, job: RolloutJob, reports: dict[int, RolloutReport], metrics: dict[int, Metrics]) -> None:
        """Try to fill in the missing metrics. A worker that fails loses its report, and its group their update."""
        pool, groups = self.pool, self._groups
        learning = [index for index in range(len(self._shards)) if index not in metrics]
        for index in learning:
            pool.submit(index, Request("learn", (job.number, groups.send_to_meeting(index))))
        failed: set[int] = set()
        broken: dict[int, str] = {}
        while pool.busy:
            for index, outcome in pool.wait().items():
                if isinstance(outcome, WorkerFailed):
                    # Its process group may wait for minutes. One failure counts as one restart.
                    for lost in (index, *pool.busy.intersection(groups.workers_with(index))):
                        self._replace(lost, outcome, reports)
                    failed.add(groups.first_of[index])
                elif isinstance(outcome, ProcessGroupBroken):
                    broken.setdefault(groups.first_of[index], outcome.cause)
                else:
                    metrics[index] = outcome
        for first in broken.keys() - failed:
            self._replace(first, groups.lost_touch(first, broken[first]), reports)
        for index in learning:
            if groups.first_of[index] in failed or groups.first_of[index] in broken:
                metrics.pop(index, None)
            else:
                groups.proven.add(groups.first_of[index])

    def _replace(self, index: int, failure: WorkerFailed, reports: dict[int, RolloutReport]) -> None:
        self.pool.replace(index, failure)
        self._groups.joined.discard(index)
        reports.pop(index, None)

    def _supply(self, index: int) -> WorkerFailed | None:
        """Bring a new worker to the last whole update."""
        learner, shard = self._learner, self._shards[index]
        self._share(index, learner.state)
        replay = learner.replay.within(shard) if learner.replay else None
        has_slots = replay and replay.written.any()
        chunks = replay.pieces(replay.span(np.zeros_like(replay.written))) if replay and has_slots else ()
        loads = (Request("load_replay", (chunk,)) for chunk in chunks)
        last = Request("take_state", (learner.revision, replay.written.copy() if replay else None))
        for request in itertools.chain(loads, [last]):
            if isinstance(outcome := self.pool.ask({index: request})[index], WorkerFailed):
                return outcome
        return None

    def _take_update(self, metrics: dict[int, Metrics]) -> Metrics:
        learner = self._learner
        joined: Metrics = {}
        for index, shard in enumerate(self._shards):
            for name, array in exchange.reported(shard.within(learner.state), shard).items():
                array[:] = self._shared_states[index][name]
            if learner.replay:
                replay = learner.replay.within(shard)
                replay.load(exchange.slots_in(self.arrays, self.pool.rows[index], replay.written.shape))
            for name, values in metrics[index].items():
                joined.setdefault(name, np.zeros(learner.members, values.dtype))[shard.members] = values
        return joined

    def _fragment(self, job: RolloutJob, reports: dict[int, RolloutReport]) -> Fragment:
        """A fragment with only what scores and checks need. Of the observations, that is the latest."""
        by_member = self._allocation.by_member
        return Fragment(
            observations=[by_member(leaf) for leaf in exchange.seen_in(self.arrays)],
            final_observations=[],
            actions=[],
            extras={},
            **{name: by_member(self.arrays[name]) for name in OUTCOMES},
            non_finite=by_member(self.arrays["non_finite"].sum(axis=1, dtype=np.int64)),
            final_infos={},
            final_columns=self._final_columns(reports),
            infos={},
            version=job.version,
        )

    def _final_columns(self, reports: dict[int, RolloutReport]) -> Arrays:
        ended = self.arrays["terminated"] | self.arrays["truncated"]
        bounds = np.cumsum([0, *(np.count_nonzero(ended[rows]) for rows in self.pool.rows)])
        columns: Arrays = {}
        for index, report in reports.items():
            for key, values in report.final_columns.items():
                column = columns.setdefault(key, np.full(bounds[-1], np.nan))
                column[bounds[index] : bounds[index + 1]] = values
        return dict(sorted(columns.items()))
