"""The entry object of an A3C actor: it collects a few steps, applies their gradient, and goes on."""

import dataclasses
from typing import Any

import numpy as np

from corral.algorithms.a3c.learner import A3CLearner
from corral.collection.actor import Actor, relaying
from corral.collection.allocation import EnvAllocation
from corral.collection.collector import LASTING, Collector, Infos, as_fragment, fragment_layout
from corral.collection.notice_board import BOARD
from corral.config.run import RunSettings
from corral.data.shared import COMMON, Arrays, map_arrays
from corral.errors import PlacementError
from corral.host import progress
from corral.host.envs.build import Refusal
from corral.learning.engines import make_engine
from corral.learning.shards import Shard
from corral.policy.acting import extras_layout
from corral.policy.spec import PolicySpec

_PRIVATE = ("parameters", "optimiser_steps")


class LearningActor(Actor):
    """An actor with a learner for each block of its envs. They all write to the shared parameters."""

    @relaying
    def attach(
        self,
        report: Arrays,
        config: RunSettings,
        device: str,
        allocation: EnvAllocation,
        rows: slice,
        spec: PolicySpec,
    ) -> None:
        """`report` has the population's state, and this actor's rows of what the supervisor is told.

        The learners read and act as the run's `spec` says.
        """
        try:
            engine: Any = make_engine("torch", device, config, threads=1)
        except PlacementError as error:
            raise Refusal(str(error)) from None
        spaces = self.description["observation_space"], self.description["action_space"]
        state = {
            name.removeprefix(COMMON): array for name, array in report.items() if name.startswith(COMMON)
        }
        self._groups: list[tuple[A3CLearner, Arrays, slice]] = []
        for members, envs, own_rows in allocation.blocks(rows):
            shared = Shard(members, envs).within(state)
            resized = _resized(config, *shared["env.steps"].shape)
            learner = A3CLearner(resized, *spaces, engine, None, None, spec)
            learner.keep_state_in({name: array for name, array in shared.items() if name not in _PRIVATE})
            self._groups.append((learner, shared, own_rows))
        self._report = report
        self._has_learned = False
        self._length = learner.update_steps
        self._engine = engine
        self._steps = state["env.steps"].reshape(-1)[rows]
        layout = fragment_layout(
            self.description, self._length, extras_layout(learner.policy), info_keys=learner.info_keys
        )
        del layout[BOARD]  # Notices go straight into the report.
        self._recorded = [
            name
            for name in layout
            if name in report and report[name].ndim > 1 and name not in (*LASTING, "memory")
        ]
        self._segment = map_arrays(-1, layout, len(self._steps))
        self._segment |= {name: report[name] for name in ("steps_done", "memory") if name in report}
        policy = allocation.policy(learner.policy, engine.acting, engine.device, rows)
        self._collector = Collector(self._simulators(report), self._segment, policy, self.progress)

    @relaying
    def collect(self, share_done: float, restart: bool) -> Infos:
        """Fill the report. `share_done` is where the run stands, for the schedules."""
        if restart:
            self._collector.restart()
        joined = Infos({}, {})
        with self._engine.active(), np.errstate(all="ignore"):
            for start in range(0, self._report["reward"].shape[1], self._length):
                infos = self._collect_segment(start)
                joined.final.update({(row, start + step): info for (row, step), info in infos.final.items()})
                self.progress.enter(progress.POLICY if self._has_learned else progress.NEW_POLICY)
                for learner, shared, rows in self._groups:
                    shape = shared["env.steps"].shape
                    arrays = {
                        name: array[rows].reshape(*shape, *array.shape[1:])
                        for name, array in self._segment.items()
                    }
                    learner.contribute(shared, as_fragment(arrays, Infos({}, {}), version=0), share_done)
                self._has_learned = True
        for name, latest in self._report.items():
            if name.startswith("seen."):
                latest[:] = self._segment[name.removeprefix("seen.")][:, -1:]
        return joined

    def _collect_segment(self, start: int) -> Infos:
        """Collect the steps of one update. Outcomes go straight into the report, where they outlive a crash."""
        self.progress.enter(progress.NEW_POLICY)
        self._report["steps_done"][:] = 0
        self._report["segment_start"][:] = start
        self._segment.update(
            {name: self._report[name][:, start : start + self._length] for name in self._recorded}
        )
        for learner, shared, _ in self._groups:
            learner.fetch(shared)
        weights = [learner.weights(0) for learner, _, _ in self._groups]
        self._collector.policy.load(
            {name: np.concatenate([own[name] for own in weights]) for name in weights[0]}
        )
        first_step = int(self._steps.max())
        self._steps[:] = first_step + self._length
        return self._collector.collect(first_step)


def _resized(config: RunSettings, members: int, envs: int) -> RunSettings:
    """The config for a learner of so many members and envs.

    The members' own settings are read from the shared state, so any value serves here.
    """
    alike = {name: np.ravel(value)[0] for name, value in config.algorithm.tunables().items()}
    return dataclasses.replace(
        config.with_algorithm(config.algorithm.with_values(alike)), population=members, num_envs=envs
    )
