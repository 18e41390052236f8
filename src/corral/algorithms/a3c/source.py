"""A3C's source. Its actors learn by themselves and each at its own pace, so a fragment only reports on them."""

import dataclasses
import math
from typing import Any

import numpy as np

from corral.algorithms.a3c.learner import A3CLearner
from corral.collection import info_log, notice_board
from corral.collection.allocation import EnvAllocation
from corral.collection.collector import LASTING, Infos, as_fragment, fragment_layout, infos_until_crash
from corral.collection.positions import mark
from corral.collection.source import Collected, RolloutJob, RolloutSource, Simulation, mark_crash
from corral.config.population import PopulationConfig
from corral.config.run import RunSettings
from corral.data.shared import COMMON, Arrays
from corral.learning.fragment import Fragment
from corral.policy.noise import Stream
from corral.pool.worker import Request, WorkerFailed

_LEARNING_ACTOR = "corral.algorithms.a3c.actor:LearningActor"


class ReportSource(RolloutSource):
    """Keeps A3C's actors going, and joins their reports of rewards and endings into fragments.

    An actor that reports is sent on at once. A fragment is the reports that bring every member to its step.

    So a fragment has only each env's latest observation, its length varies, and slower actors' rows end in
    invalid steps. The actors never stand still together, so there is no one place to bring the envs back to.
    """

    def __init__(self, simulation: Simulation) -> None:
        super().__init__(simulation.open_pool(_LEARNING_ACTOR, relay=True))
        self._owed_restarts: set[int] = set()

    def start(self, learner: A3CLearner, allocation: EnvAllocation) -> None:
        """Move the learner's state into memory that the actors share."""
        config = learner.config
        self._learner = learner
        self._allocation = allocation
        self._length = learner.fragment_steps
        layout = fragment_layout(
            self.pool.description, self._length, {}, learner.policy.memory_width, learner.info_keys
        )
        latest = {
            f"seen.{name}": ((1, *shape[1:]), dtype)
            for name, (shape, dtype) in layout.items()
            if name.startswith("obs.")
        }
        layout = {name: one for name, one in layout.items() if not name.startswith(("obs.", "final_obs."))}
        lasting = (*LASTING, "memory", notice_board.BOARD)
        self._recorded = [name for name, (shape, _) in layout.items() if shape and name not in lasting]
        layout["segment_start"] = ((), "i8")
        layout |= latest | info_log.layout(self._length, self.pool.rows, "training")
        layout |= {COMMON + name: (array.shape, array.dtype.str) for name, array in learner.state.items()}
        plain = _for_actors(config)
        device = config.device if config.gpus else "cpu"  # A worker that was given a GPU sees only that one.
        self.arrays = self.pool.attach(layout, lambda rows: (plain, device, allocation, rows, learner.policy))
        logs = self.arrays.pop(info_log.NAME)
        self._logs = [info_log.InfoLog(logs[rows]) for rows in self.pool.rows]
        self.arrays["seed_key"][:] = allocation.keys(Stream.EPISODES)
        for name, array in learner.state.items():
            self.arrays[COMMON + name][:] = array
        learner.keep_state_in({name: self.arrays[COMMON + name] for name in learner.state})
        self._shares = [
            np.bincount(allocation.owners[rows], minlength=allocation.members) * self._length
            for rows in self.pool.rows
        ]
        """Per actor, the steps [P] that one report adds to each member."""
        self._reported = np.zeros(allocation.members, int)
        """Each member's steps in the reports so far."""
        self._reports: list[list[tuple[Arrays, Infos]]] = [[] for _ in self.pool.rows]

    def request(self, job: RolloutJob) -> None:
        """The actors read the shared parameters, and need no weights."""
        super().request(job)
        if not self._reported.any():
            self._reported[:] = job.number * self._length * self._allocation.envs
        if job.restart:
            self._owed_restarts.update(range(len(self.pool.rows)))

    def receive(self, copy: bool) -> Collected:
        """Once the order's `pause_step` is reached, this returns only when every actor is idle."""
        job = self.pending
        assert job is not None
        per_fragment = self._length * self._allocation.envs
        goal = (job.number + 1) * per_fragment
        end = math.ceil(job.pause_step / per_fragment) * per_fragment
        while True:
            # Members stay within two fragments of each other, so that their scores can be compared.
            self._send_on(self._reported, goal + per_fragment, max(goal, end))
            if self._reported.min() >= goal and (goal < end or not self.pool.busy):
                self.pending = None
                return Collected(self._join(job.version), mark(self.arrays, self.pool.history), job)
            self._wait()

    def pause(self) -> None:
        while self.pool.busy:
            self._wait()

    def _wait(self) -> None:
        for index, outcome in self.pool.wait().items():
            self._reported += self._shares[index]
            self._take(index, outcome)

    def _send_on(self, reported: np.ndarray, horizon: int, end: int) -> None:
        """Start each idle actor again if one of its members is short of both the `horizon` and the `end`, in steps."""
        ordered = reported + sum(self._shares[index] for index in self.pool.busy)
        progress = self._learner.progress(int(reported.min()) // (self._length * self._allocation.envs))
        for index, share in enumerate(self._shares):
            wanted = (share > 0) & (reported < horizon)
            # At the very end, what is in flight counts too, so that the run takes no more steps than it must.
            if index not in self.pool.busy and (wanted & (ordered < end)).any():
                for name in ("steps_done", "segment_start"):
                    self.arrays[name][self.pool.rows[index]] = 0
                self._logs[index].clear()
                restart = index in self._owed_restarts
                self.pool.submit(index, Request("collect", (progress, restart)))
                self._owed_restarts.discard(index)
                ordered += share

    def _take(self, index: int, outcome: Infos | WorkerFailed) -> None:
        rows, length = self.pool.rows[index], self._length
        _, notices = notice_board.read(self.arrays[notice_board.BOARD][rows])
        notice_board.warn_once(notices, self.pool.warned_topics)
        if isinstance(outcome, WorkerFailed):
            self.pool.replace(index, outcome)
            done = self.arrays["segment_start"][rows] + self.arrays["steps_done"][rows]
            length = mark_crash(self.arrays, rows, int(done.min())) + 1
            outcome = infos_until_crash(self._logs[index], outcome.incident, rows, length - 1, length)
        report = {name: self.arrays[name][rows, :length].copy() for name in self._recorded}
        self._reports[index].append((report, outcome))

    def _join(self, version: int) -> Fragment:
        most = max(sum(report["reward"].shape[1] for report, _ in own) for own in self._reports)
        joined = {
            name: np.zeros_like(
                self.arrays[name], shape=(self.pool.size, max(most, 1), *self.arrays[name].shape[2:])
            )
            for name in self._recorded
        }
        all_infos = Infos({}, {})
        for rows, own in zip(self.pool.rows, self._reports, strict=True):
            start = 0
            for report, infos in own:
                for name, array in report.items():
                    joined[name][rows, start : start + array.shape[1]] = array
                all_infos.final.update(
                    {(rows.start + row, start + step): info for (row, step), info in infos.final.items()}
                )
                start += report["reward"].shape[1]
            own.clear()
        joined |= {
            name.removeprefix("seen."): array.copy()
            for name, array in self.arrays.items()
            if name.startswith("seen.")
        }
        by_member = {name: self._allocation.by_member(array) for name, array in joined.items()}
        return as_fragment(by_member, all_infos, version)


def _for_actors(config: RunSettings) -> RunSettings:
    """The config without what A3C's actors do not need.

    They have their recipes already, and a factory is not to be unpickled twice. Selection is not theirs.
    """
    unselected = vars(PopulationConfig(population=config.population))
    unused: dict[str, Any] = {"callbacks": (), "init": None, "init_member": None, "init_snapshot": None}
    return dataclasses.replace(config, env="unused", env_kwargs={}, wrappers=(), **unused, **unselected)
