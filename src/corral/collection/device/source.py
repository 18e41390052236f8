"""The source whose workers also learn. The run's own learner is then a copy, which follows theirs."""

import itertools
import shutil
import tempfile
import time
import uuid
import weakref
from pathlib import Path

import numpy as np

from corral.collection.allocation import EnvAllocation
from corral.collection.collector import OUTCOMES, at_fault
from corral.collection.device import exchange
from corral.collection.device.exchange import ProcessGroupBroken, RolloutReport, WorkerAssignment
from corral.collection.notice_board import warn_once
from corral.collection.positions import mark
from corral.collection.source import Collected, Learned, RolloutJob, RolloutSource
from corral.config.search import SHAPING
from corral.data.shared import Arrays
from corral.devices.machine import usable_cores
from corral.devices.variables import MASK
from corral.errors import SimulatorError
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
        self._meetings: dict[int, str] = {}
        """By member: the file through which the workers that train it together find each other."""
        self._grouped: dict[int, int | None] = {}
        """By worker: the id of the last process in its place that joined a process group."""

    def start(self, learner: Learner, allocation: EnvAllocation) -> None:
        pool, config = self.pool, learner.config
        learner.overlaps = False
        self._learner = learner
        self._allocation = allocation
        blocks = [allocation.blocks(rows)[0] for rows in pool.rows]
        self._shards = [Shard(block.members, block.envs) for block in blocks]
        self._has_process_groups = len(pool.rows) > allocation.members
        if self._has_process_groups:
            self._meeting_folder = Path(tempfile.mkdtemp(prefix="corral-"))
            weakref.finalize(self, shutil.rmtree, self._meeting_folder, ignore_errors=True)

        sent = exchange.for_workers(config)
        shaping = [name.removeprefix(SETTING) for name in learner.state if name.startswith(SETTING + SHAPING)]
        threads = config.threads or max(usable_cores() // len(pool.rows), 1)

        cards = {placement.get(MASK) for placement in pool.placements}

        def arguments(rows: slice) -> tuple[WorkerAssignment]:
            shard = self._shards[pool.rows.index(rows)]
            assignment = WorkerAssignment(
                config=sent,
                policy=learner.policy,
                members=shard.members,
                envs=shard.envs,
                shaping=shaping,
                engine=self._engine,
                threads=threads,
                has_own_gpu=len(cards) == len(pool.rows),
            )
            return (assignment,)

        pool.becomes = _WORKER
        self.arrays = pool.attach(exchange.shared_layout(learner, pool.description), arguments)
        self.arrays["seed_key"][:] = allocation.keys(Stream.EPISODES)
        self._shared_state = exchange.state_in(self.arrays)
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
        for name, array in learner.state.items():
            if name not in learner.trained or learner.revision != self._shared_revision:
                self._shared_state[name][:] = array
        self._shared_revision = learner.revision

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
                    self.pool.replace(index, outcome)
                    rows = self.pool.rows[index]
                    cut = np.zeros(self.pool.size, bool)
                    cut[rows] = bool(at_fault(outcome.incident, rows))
                    crashes.append(self._allocation.by_member(cut))
                elif outcome is not None:
                    reports[index] = outcome
                    warn_once(outcome.notices, self.pool.warned_topics)
            for new in [index for index, outcome in outcomes.items() if outcome is None]:
                for survivor in self._survivors(new):
                    assert self.pool.latest_failure
                    self.pool.replace(survivor, self.pool.latest_failure)
                    reports.pop(survivor, None)
                self._supply(new)

    def _survivors(self, new: int) -> list[int]:
        """The workers that are still in the process group of the one that `new` replaced, which they cannot leave."""
        pids = self.pool.pids
        own_group = (index for index in self._grouped if self._member(index) == self._member(new))
        return [index for index in own_group if pids[index] == self._grouped[index]]

    def _learn(self, job: RolloutJob, reports: dict[int, RolloutReport], metrics: dict[int, Metrics]) -> None:
        """Try to fill in the missing metrics. A worker that fails loses its report, and its group their update."""
        pool = self.pool
        learning = [index for index in range(len(self._shards)) if index not in metrics]
        for index in learning:
            pool.submit(index, Request("learn", (job.number, self._meetings.get(self._member(index)))))
        if self._has_process_groups:
            self._grouped |= {index: pool.pids[index] for index in learning}
        failed: set[int] = set()
        broken: dict[int, ProcessGroupBroken] = {}
        while pool.busy:
            for index, outcome in pool.wait().items():
                if isinstance(outcome, WorkerFailed):
                    # Under NCCL its process group would wait for minutes. One failure counts as one restart.
                    waiting = [other for other in pool.busy if self._member(other) == self._member(index)]
                    for lost in (index, *waiting):
                        pool.replace(lost, outcome)
                        del reports[lost]
                    failed.add(self._member(index))
                elif isinstance(outcome, ProcessGroupBroken):
                    broken[self._member(index)] = outcome
                else:
                    metrics[index] = outcome
        for member in broken.keys() - failed:
            raise SimulatorError(
                f"The workers that train one agent together lost touch: {broken[member].cause}"
            )
        for index in learning:
            if self._member(index) in failed:
                metrics.pop(index, None)

    def _supply(self, index: int) -> None:
        """Bring a new worker to the last whole update. If it fails, its replacement will ask again."""
        learner, shard = self._learner, self._shards[index]
        shared = shard.within(self._shared_state)
        for name, array in shard.within(learner.state).items():
            shared[name][:] = array
        if self._has_process_groups:
            self._meetings[self._member(index)] = str(self._meeting_folder / uuid.uuid4().hex)
        replay = learner.replay.within(shard) if learner.replay else None
        has_slots = replay and replay.written.any()
        chunks = replay.pieces(replay.span(np.zeros_like(replay.written))) if replay and has_slots else ()
        loads = (Request("load_replay", (chunk,)) for chunk in chunks)
        last = Request("take_state", (learner.revision, replay.written.copy() if replay else None))
        for request in itertools.chain(loads, [last]):
            if isinstance(outcome := self.pool.ask({index: request})[index], WorkerFailed):
                self.pool.replace(index, outcome)
                return

    def _take_update(self, metrics: dict[int, Metrics]) -> Metrics:
        learner = self._learner
        for name, array in learner.state.items():
            array[:] = self._shared_state[name]
        joined: Metrics = {}
        for index, shard in enumerate(self._shards):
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

    def _member(self, index: int) -> int:
        """A worker's first member. Workers with the same one are a process group."""
        return int(self._shards[index].members.start)
