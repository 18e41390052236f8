"""A3C's source. Its actors learn by themselves and each at its own pace, so a fragment only reports on them."""

import dataclasses

import numpy as np

from corral.algorithms.a3c.learner import A3C
from corral.collection import notice_board
from corral.collection.collector import FinalInfos, as_fragment, fragment_layout
from corral.collection.positions import Position
from corral.collection.sources import Order, WeightsFor, mark_crash
from corral.config.population import PopulationConfig
from corral.config.run import Config
from corral.host.data.shared import COMMON, Arrays
from corral.learning.fragment import Fragment
from corral.pool.supervisor import Pool
from corral.pool.worker import Request, WorkerFailed

LEARNING_ACTOR = "corral.algorithms.a3c.actor:LearningActor"


class ReportSource:
    """An actor that reports is sent on at once. A fragment is the reports that bring every member to its step.

    So a fragment has no observations, its length varies, and slower actors' rows end in invalid steps.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.pending: Order | None = None
        self._owed_restarts: set[int] = set()
        self._topics: set[str] = set()

    def start(self, learner: A3C, device: str, seed_keys: np.ndarray) -> None:
        """Move the learner's state into memory that the actors share. They compute on `device`."""
        config, self._length = learner.config, learner.fragment_steps
        layout = fragment_layout(self.pool.description, self._length, {}, learner.policy.memory_width)
        layout = {name: one for name, one in layout.items() if not name.startswith(("obs.", "final_obs."))}
        lasting = ("memory", notice_board.BOARD)
        self._recorded = [name for name, (shape, _) in layout.items() if shape and name not in lasting]
        layout["segment_start"] = ((), "i8")
        layout |= {COMMON + name: (array.shape, array.dtype.str) for name, array in learner.state.items()}
        plain = _for_actors(config)
        self.arrays = self.pool.attach(layout, lambda rows: (plain, device, rows))
        self.arrays["seed_key"][:] = seed_keys.ravel()
        for name, array in learner.state.items():
            self.arrays[COMMON + name][:] = array
        learner.share({name: self.arrays[COMMON + name] for name in learner.state})
        self._envs, self.pause_step = config.envs_per_member, config.steps
        self._shares = [
            np.bincount(np.arange(rows.start, rows.stop) // self._envs, minlength=config.population)
            * self._length
            for rows in self.pool.rows
        ]
        """Per actor, the steps [P] that one report adds to each member."""
        self._reported: np.ndarray | None = None
        self._reports: list[list[tuple[Arrays, FinalInfos]]] = [[] for _ in self.pool.rows]

    def request(self, weights: WeightsFor, number: int, version: int, restart: bool = False) -> None:
        """The actors read the shared parameters, and need no `weights`."""
        self.pending = Order(weights, number * self._length, version, restart)
        if self._reported is None:
            self._reported = np.full_like(self._shares[0], number * self._length * self._envs)
        if restart:
            self._owed_restarts.update(range(len(self.pool.rows)))

    def receive(self, copy: bool = False) -> Fragment:
        """Once `pause_step` is reached, this returns only when every actor is idle."""
        order, reported = self.pending, self._reported
        assert order is not None and reported is not None
        per_fragment = self._length * self._envs
        goal, end = (
            order.first_step * self._envs + per_fragment,
            -(-self.pause_step // per_fragment) * per_fragment,
        )
        while True:
            # Members stay within two fragments of each other, so that their scores can be compared.
            self._send_on(reported, goal + per_fragment, max(goal, end))
            if reported.min() >= goal and (goal < end or not self.pool.busy):
                self.pending = None
                return self._join(order.version)
            for index, outcome in self.pool.wait().items():
                reported += self._shares[index]
                self._take(index, outcome)

    def play_to(self, position: Position) -> bool:
        """The actors never stand still together, so there is no one place to bring the envs back to."""
        return False

    def _send_on(self, reported: np.ndarray, horizon: int, end: int) -> None:
        ordered = reported + sum(self._shares[index] for index in self.pool.busy)
        for index, share in enumerate(self._shares):
            wanted = (share > 0) & (reported < horizon)
            # At the very end, what is in flight counts too, so that the run takes no more steps than it must.
            if index not in self.pool.busy and (wanted & (ordered < end)).any():
                for name in ("steps_done", "segment_start"):
                    self.arrays[name][self.pool.rows[index]] = 0
                restart = index in self._owed_restarts
                self.pool.submit(index, Request("collect", (int(reported.min()), restart)))
                self._owed_restarts.discard(index)
                ordered += share

    def _take(self, index: int, outcome: FinalInfos | WorkerFailed) -> None:
        rows, length = self.pool.rows[index], self._length
        _, notices = notice_board.read(self.arrays[notice_board.BOARD][rows])
        notice_board.warn_once(notices, self._topics)
        if isinstance(outcome, WorkerFailed):
            self.pool.replace(index, outcome)
            done = self.arrays["segment_start"][rows] + self.arrays["steps_done"][rows]
            length, outcome = mark_crash(self.arrays, rows, int(done.min())) + 1, {}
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
        final_infos: FinalInfos = {}
        for rows, own in zip(self.pool.rows, self._reports, strict=True):
            start = 0
            for report, infos in own:
                for name, array in report.items():
                    joined[name][rows, start : start + array.shape[1]] = array
                final_infos.update(
                    {(rows.start + row, start + step): info for (row, step), info in infos.items()}
                )
                start += report["reward"].shape[1]
            own.clear()
        by_member = {name: array.reshape(-1, self._envs, *array.shape[1:]) for name, array in joined.items()}
        return as_fragment(by_member, final_infos, version)


def _for_actors(config: Config) -> Config:
    """They have their recipes already, and a factory is not to be unpickled twice. Selection is not theirs."""
    unselected = vars(PopulationConfig(population=config.population))
    return dataclasses.replace(config, env="unused", env_kwargs={}, wrappers=(), **unselected)
