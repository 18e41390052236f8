"""Collects fragments from a batched simulator as tensors on one device.

A step waits for the device only if the simulator has to be told which rows to reset.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.collection.collector import blown_up
from corral.collection.device import judging
from corral.collection.device.numbers import InfoNumbers
from corral.collection.device.whole_numbers import DeferredChecks
from corral.data import spaces
from corral.data.shared import Arrays, Layout
from corral.data.tensors import map_leaves, signed, to_numpy, to_tensor, torch_dtype
from corral.host import progress
from corral.host.batched.holder import BatchHolder
from corral.host.batched.host import NO_FINALS, SITTING_OUT
from corral.host.batched.layers import Interleaved
from corral.host.batched.trees import BatchReader
from corral.host.batched.vector import DISABLED, SAME_STEP, final_observations_in, is_one_per_row
from corral.host.envs.blow_ups import BlowUps
from corral.host.envs.generators import episode_seed
from corral.host.envs.values import NonFinite, not_one_per_row
from corral.host.infos import step_numbers
from corral.host.infos.packing import FAILED
from corral.policy.torch.device_acting import DeviceActing
from corral.policy.torch.graphs import graphed


class Rollout:
    def __init__(
        self, host: BatchHolder, arrays: Arrays, extras: Layout, device: str, info_keys: Iterable[str]
    ) -> None:
        """Rewards and flags go to the shared `arrays` [rows, T]. All else stays in the tensors here."""
        self._host = host
        self._arrays = arrays
        self._device = device
        self._size, self._length = arrays["reward"].shape
        self._leaves = spaces.leaves(host.description["observation_space"])
        self._reader = BatchReader(self._leaves, host.notices, finite=False)
        self._checks = DeferredChecks(self._leaves, host.notices)
        self._counts = np.zeros(self._size, np.uint8)
        counters = {"non_finite": self._counts, "flood_level": arrays["flood_level"]}
        self._blow_ups = BlowUps(counters, host.notices, host.progress, strict=False)
        self._take_step_quickly = graphed(self._take_step, device)
        self._take_reset_quickly = graphed(self._take_reset, device)
        self._own_rows: Any = host.simulator.own_rows() if self._sorts_rows else None
        """For each row, the simulator's, if those differ."""
        self._order: Any = None if self._own_rows is None else to_tensor(self._own_rows, device)
        if host.masked:
            host.masked.checks_at_once = device == "cpu"

        steps, leaves = self._length, self._leaves
        self.observations = [self._zeros((steps + 1, *leaf.shape), leaf.dtype) for leaf in leaves]
        self.finals = [self._zeros((steps, *leaf.shape), leaf.dtype) for leaf in leaves]
        self.extras = {name: self._zeros((steps, *shape), dtype) for name, (shape, dtype) in extras.items()}
        self.infos = {key: self._zeros((steps,), "f4") for key in info_keys}
        self._outcomes = self._zeros((steps, len(judging.StepColumns._fields)), "f8")
        self._step_sums = self._zeros((steps, 1 + len(leaves)), "f4")
        self._start_sums = self._zeros((steps + 1, len(leaves)), "f4")

        first = [self._zeros(leaf.shape, leaf.dtype) for leaf in leaves]
        self._rows = judging.RowStates(first, *(self._zeros((), dtype) for dtype in ("?", "?", "i8")))
        self._starts = self._zeros((), "?")
        self._now: Any = 0 if device == "cpu" else torch.zeros(1, dtype=torch.long, device=device)
        """The step of the fragment. On a GPU the graphs count it themselves, and write straight into the tables."""
        self._phase = progress.NEW_POLICY
        self._due = np.ones(self._size, bool)
        """The rows to reset before the next fragment."""

    def restart(self) -> None:
        self._due[:] = True

    def collect(self, acting: DeviceActing) -> Arrays:
        """Fill the fragment. Returns the numbers in the episodes' last infos, as `Fragment.final_columns`."""
        try:
            return self._collect(acting)
        except Exception as error:
            self._host.probation.judge(error)
            raise

    def _collect(self, acting: DeviceActing) -> Arrays:
        numbers = InfoNumbers(self._size)
        self._lacks_finals = np.zeros(self._length, bool)
        self._start_sums.zero_()
        self._now *= 0
        self._record_observations()
        if self._due.any():
            self._reset(self._due, to_tensor(self._due.copy(), self._device), 0)
        for step in range(self._length):
            self._host.progress.enter(self._phase)
            choice = acting.act(self._rows.observations, self._starts, step)
            self._phase = progress.POLICY
            for name, values in choice.extras.items():
                self.extras[name][:, step] = values.flatten(0, 1)
            self._step(map_leaves(torch.clone, choice.action), step, numbers)  # The simulator may keep it.
            self._host.probation.has_stepped = True
        self._conclude()
        arrays = self._arrays
        ends = np.nonzero(arrays["terminated"] | arrays["truncated"])
        failed = {FAILED: blown_up(arrays)[ends].astype(float)} if arrays["non_finite"].any() else {}
        rows, steps = ends
        return numbers.at(self._own_rows[rows] if self._sorts_rows else rows, steps) | failed

    @property
    def _sorts_rows(self) -> bool:
        """Whether steps come in the simulator's order, to be sorted in the graph and not by a kernel for each array."""
        return isinstance(self._host.simulator, Interleaved)

    def _step(self, action: Any, step: int, numbers: InfoNumbers) -> None:
        host, simulator = self._host, self._host.simulator
        order = self._order if self._sorts_rows else None
        host.progress.enter(progress.STEP)
        with host.simulating():
            result = simulator.step(action) if order is None else simulator.step_in_own_order(action)
        observation, reward, terminated, truncated, info = result
        given = judging.Given(
            observations=self._reader.leaves_of(observation, self._rows.observations),
            finals=self._finals_in(info, step) if simulator.autoreset == SAME_STEP else None,
            reward=self._per_row("reward", reward),
            terminated=self._per_row("terminated", terminated),
            truncated=self._per_row("truncated", truncated),
        )
        ended = given.terminated.logical_or(given.truncated) if host.imposed_limit else None
        numbers.add(step, info, ended)
        if self.infos:
            columns = {key: table[:, step] for key, table in self.infos.items()}
            step_numbers.write_batch(columns, info, given.terminated.logical_or(given.truncated), simulator)
            if order is not None:
                for column in columns.values():
                    column[:] = column[order]
        if self._checks:
            self._checks.note_step(given, simulator.autoreset, order)
        due = self._take_step_quickly(given, simulator.autoreset, order is not None)
        if (simulator.autoreset == DISABLED or host.imposed_limit) and (mask := to_numpy(due)).any():
            self._reset(mask, due, step + 1)

    def _take_step(self, given: judging.Given, autoreset: str, sorts: bool) -> Tensor:
        """Judge a step and record it. Returns the rows that are due for a reset."""
        if sorts:
            given = judging.in_order(given, self._order)
        judged = judging.judge(self._rows, given, autoreset, self._host.imposed_limit)
        self._record(self._outcomes, judged.outcomes)
        self._record(self._step_sums, judged.step_sums)
        for table, leaf in zip(self.finals, judged.finals, strict=True):
            self._record(table, leaf)
        self._now += 1
        self._record(self._start_sums, judged.start_sums)
        self._move_on(judged.rows, judged.ended)
        return judged.due

    def _reset(self, mask: np.ndarray, on_device: Tensor, next_step: int) -> None:
        host, arrays = self._host, self._arrays
        host.progress.enter(progress.RESET)
        with host.simulating():
            if next_step == 0 and mask.all():
                seed = episode_seed(int(arrays["seed_key"][0]), int(arrays["episode"][0]))
                arrays["episode"] += 1
                observation, _ = host.reset_all(seed)
            else:
                observation, _ = host.simulator.reset_rows(mask, None)
        leaves = self._reader.leaves_of(observation, self._rows.observations)
        self._checks.note(leaves, on_device, None)
        self._start_sums[:, next_step] += self._take_reset_quickly(leaves, on_device)

    def _take_reset(self, observations: list[Tensor], mask: Tensor) -> Tensor:
        rows, sums = judging.after_reset(self._rows, observations, mask)
        self._move_on(rows, self._starts | mask)
        return sums

    def _move_on(self, rows: judging.RowStates, starts: Tensor) -> None:
        if self._device == "cpu":
            self._rows, self._starts = rows, starts
        else:  # In place, because the graphs read these tensors.
            kept = (*self._rows.observations, *self._rows[1:], self._starts)
            for target, values in zip(kept, (*rows.observations, *rows[1:], starts), strict=True):
                target.copy_(values)
        self._record_observations()

    def _finals_in(self, info: Mapping[str, Any], step: int) -> list[Tensor] | None:
        given = final_observations_in(info)
        shown = self._rows.observations
        if given is None:
            self._lacks_finals[step] = True
            return None
        if not is_one_per_row(given):
            return self._reader.leaves_of(given, shown)
        rows = np.flatnonzero([final is not None for final in given])
        return self._reader.read_each(given, shown, rows)[0] if len(rows) else None

    def _record_observations(self) -> None:
        for table, leaf in zip(self.observations, self._rows.observations, strict=True):
            self._record(table, leaf)

    def _record(self, table: Tensor, values: Tensor) -> None:
        if self._device == "cpu":
            table[:, self._now] = values
        else:
            signed(table).index_copy_(1, self._now, signed(values)[:, None])

    def _conclude(self) -> None:
        """Fetch the rewards and flags, and deal with all that no single step could wait to see."""
        arrays, simulator = self._arrays, self._host.simulator
        if self._host.masked:
            self._host.masked.require_legal()
        outcomes = to_numpy(self._outcomes)
        for column, name in enumerate(judging.StepColumns._fields):
            arrays[name][:] = outcomes[..., column]
        ended = arrays["terminated"] | arrays["truncated"]
        if (ended & arrays["valid"])[:, self._lacks_finals].any() and simulator.needs_finals:
            simulator.say(NO_FINALS)
        self._checks.conclude()
        self._host.probation.has_ended_episode |= bool(ended.any())
        self._count_blow_ups()

        self._due = to_numpy(self._rows.sitting_out).copy()
        if simulator.partial_reset or not self._due.any():
            return
        simulator.say(SITTING_OUT)
        # It can only reset all rows at once, which is worth it once most of them sit out.
        self._due[:] = 2 * np.count_nonzero(self._due) > self._size
        cut = self._due & ~ended[:, -1]
        for name in judging.StepColumns._fields:
            arrays[name][cut, -1] = name == "truncated"

    def _count_blow_ups(self) -> None:
        arrays = self._arrays
        arrays["non_finite"][:] = 0
        if self._step_sums.isfinite().all() & self._start_sums.isfinite().all():
            self._blow_ups.pass_steps(self._length)
            return
        labels = [leaf.label("observation") for leaf in self._leaves]
        step_sums, start_sums = to_numpy(self._step_sums), to_numpy(self._start_sums)
        for step in range(-1, self._length):  # -1 is the reset before the first.
            self._blow_ups.begin_step()
            if step >= 0:
                for row, found in _non_finite(step_sums[:, step], ["reward", *labels]):
                    self._blow_ups.in_step(row, found, arrays["terminated"][row, step])
            for row, found in _non_finite(start_sums[:, step + 1], labels):
                self._blow_ups.in_reset(row, found)
            arrays["non_finite"][:, max(step, 0)] += self._counts

    def _per_row(self, name: str, values: Any) -> Tensor:
        tensor = to_tensor(values, self._device).detach()
        if tensor.numel() != self._size:
            raise not_one_per_row(name, tensor.shape, self._size)
        return tensor.reshape(-1)

    def _zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.zeros((self._size, *shape), dtype=torch_dtype(dtype), device=self._device)


def _non_finite(sums: np.ndarray, labels: list[str]) -> list[tuple[int, NonFinite]]:
    """For each row of sums [rows, labels] that has one, the first that is not finite."""
    is_bad = ~np.isfinite(sums)
    columns = is_bad.argmax(axis=1)
    rows = np.flatnonzero(is_bad.any(axis=1)).tolist()
    return [(row, NonFinite(labels[columns[row]], float(sums[row, columns[row]]))) for row in rows]
