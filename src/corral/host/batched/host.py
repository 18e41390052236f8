"""The host of one batched simulator: it turns any auto-reset convention into the step format.

Such a simulator steps all its rows or none. A row that is told to reset or skip moves too, and is marked invalid.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, Sequence

import numpy as np

from ...data import spaces, steps
from ...data.shared import Arrays
from ...data.tensors import to_numpy
from .. import progress
from ..envs import build
from ..envs.blow_ups import BlowUps
from ..envs.generators import episode_seed
from ..envs.notices import reply_key
from ..envs.values import NonFiniteRows, is_learnable, non_finite_rows, not_one_per_row
from ..infos import packing, step_numbers
from ..progress import Progress
from . import batch_infos
from .batch_infos import Table
from .holder import BatchHolder
from .trees import BatchReader
from .vector import DISABLED, SAME_STEP, final_observations_in, is_one_per_row

NO_FINALS = (
    "This simulator resets inside its step and does not give an episode's final observation, so the one "
    "before it stands in. Values at time limits are estimated from a state one step early."
)
_LATE_RESET = (
    "This simulator cannot reset single envs on request. An env that has ended keeps its final observation "
    "for one more step, which ignores the action and gives reward 0. The NextStep mode has no such step."
)
_NO_RESET = (
    "This simulator cannot reset single envs, and others are in use. These envs go on from where they are, "
    "so their first episodes are shorter."
)
SITTING_OUT = (
    "This simulator cannot reset single envs. So an env that gave a value that is not finite is left out until "
    "the simulator ends its episode. When that is most of them, all are reset."
)


class BatchedHost(BatchHolder):
    """Serves the requests of `Host`, whose place it takes when an env turns out to be batched."""

    def __init__(self, tracker: Progress, recipe: build.Recipe, make: Callable[[int], Any]) -> None:
        super().__init__(tracker, recipe, make)
        self._warnings: dict[str, np.ndarray] = {}
        """What the last step or reset has to say, and about which rows."""
        self._has_replied = False

    def record_into(self, _: Arrays) -> None:
        """A row's episode depends on the other rows, so it cannot be played again alone."""

    def attach(self, arrays: Arrays, same_step: bool, info_format: str) -> None:
        self.arrays = arrays
        self._info_format = info_format
        self._training = info_format in packing.FOR_TRAINING
        rows, space = len(arrays["command"]), self.description["observation_space"]
        self.prepare(rows, info_format)
        self.same_step = np.full(rows, same_step)
        """Rows whose reader wants an ended episode reset in the same step, whatever the simulator's own mode."""
        self._leaves = spaces.leaves(space)
        self._reader = BatchReader(self._leaves, self.notices, self._training, self.has_own_policy)
        self._blow_ups = BlowUps(arrays, self.notices, self.progress, strict=False)
        self._actions = [array for name, array in arrays.items() if name.startswith("action.")]
        self._wanted_numbers = steps.infos_in(arrays)
        self.observe_into(arrays)
        self._rows = np.arange(rows)
        self._nobody = np.zeros(rows, bool)
        """The empty mask. It is never written to, so `is` tells at no cost that another mask is still this one."""
        self._ages = np.zeros(rows, int)
        self._waiting = self._nobody.copy()
        """Rows whose episode has ended in the simulator, and which it has not reset yet."""
        self._fresh = self._nobody.copy()
        """Rows that are at an episode's start in the simulator."""
        self._hidden = self._nobody
        """Fresh rows that still show their final observation. Their first one is kept in `final_obs`."""
        self._sitting_out = self._nobody
        """Rows that were not finite and cannot be reset. Their steps are invalid until their next episode."""

    def observe_into(self, arrays: Arrays) -> None:
        """In the learner's own process these may be tensors, and then observations stay on their device."""
        self._observations, self._finals = (
            [arrays[f"{prefix}.{position}"] for position in range(len(self._leaves))]
            for prefix in ("obs", "final_obs")
        )

    def step(self, carried: None = None, resets: Sequence[dict[str, Any]] | None = None) -> dict | None:
        if resets:
            mask = self.arrays["command"] == steps.RESET
            self.reset(mask, resets[int(mask.argmax())])
        else:
            self.advance()
        return self.reply(slice(None), self._info_format)

    def reset(self, mask: np.ndarray, arguments: dict[str, Any]) -> None:
        """Touches no other row. So a seed, which is the whole simulator's, counts only if all are reset."""
        self._run(progress.RESET, self._reset, mask, arguments)

    def advance(self) -> None:
        self._run(progress.STEP, self._advance)
        self.probation.has_stepped = True

    def _run(self, phase: int, request: Callable[..., None], *arguments: Any) -> None:
        self.progress.enter(phase)
        self._info: Table = {}
        self._final_info: Table = {}
        self._ended = self._nobody
        self._warnings = {}
        self._blow_ups.begin_step()
        # Notices are kept until a reply has had them. A shared simulator is reset before it has anyone to tell.
        if self.notices.pending and self._has_replied:
            self.notices.take()
        self._has_replied = False
        with self.simulating():
            request(*arguments)

    def _reset(self, mask: np.ndarray, arguments: dict[str, Any]) -> None:
        arrays = self.arrays
        if mask.all():
            key, seed = int(arrays["seed_key"][0]), arguments.get("seed")
            seed = episode_seed(key, int(arrays["episode"][0])) if key and seed is None else seed
            self._take_reset(mask, *self.reset_all(seed, arguments.get("options")))
        elif self.simulator.partial_reset:
            self._take_reset(mask, *self.simulator.reset_rows(mask, arguments.get("options")))
        else:
            self._swap(np.flatnonzero(mask & self._hidden))
            self._warnings = {
                _LATE_RESET: mask & self._waiting,
                _NO_RESET: mask & ~self._waiting & ~self._fresh,
            }
        self._hidden = self._hidden & ~mask
        arrays["episode"] += mask
        for name in ("reward", "terminated", "truncated", "valid"):
            arrays[name][mask] = 0

    def _advance(self) -> None:
        simulator, arrays = self.simulator, self.arrays
        commands, autoreset = arrays["command"].copy(), simulator.autoreset
        if autoreset == DISABLED and _any(self._waiting):  # It would refuse to step them.
            simulator.reset_rows(self._waiting, None)
            self._waiting = self._nobody
        actions = spaces.assemble(self.description["action_space"], map(np.ndarray.copy, self._actions))
        observation, reward, terminated, truncated, info = simulator.step(actions)
        terminated, truncated = self._per_row("terminated", terminated), self._per_row("truncated", truncated)
        shows_final = None if autoreset == SAME_STEP else terminated
        batch, spoiled = self._reader.read(observation, self._observations, None, shows_final)
        restarted = self._waiting
        absent = restarted if self._sitting_out is self._nobody else restarted | self._sitting_out
        valid = _but_not(np.logical_not(commands), absent)  # The command to step is 0.
        reward = np.where(valid, self._per_row("reward", reward), 0)
        done = np.logical_or(terminated, truncated)
        if self._wanted_numbers:
            step_numbers.write_batch(self._wanted_numbers, info, done, simulator)
        if autoreset == SAME_STEP:
            self._fresh, self._waiting = done, self._nobody
        else:
            self._fresh, self._waiting = _but_not(restarted, done), done
        if self.imposed_limit:
            self._ages += 1
            truncated = np.logical_or(truncated, self._ages >= self.imposed_limit)
            self._ages[self._fresh] = 0
        terminated, truncated = np.logical_and(terminated, valid), np.logical_and(truncated, valid)
        ended = terminated | truncated
        any_ended = _any(ended)
        if info and (any_ended or self._info_format != "training"):
            self._info = self._final_info = batch_infos.table(info, len(ended))
        blown: NonFiniteRows = {}
        if autoreset == SAME_STEP and any_ended:
            blown = self._take_finals(ended & self._fresh, terminated, info)
        if self._training and not is_learnable(reward):
            blown = {**non_finite_rows("reward", reward, range(len(reward))), **blown}
        bad_starts: NonFiniteRows = {}
        for row, found in spoiled.items():
            if self._fresh[row]:
                bad_starts[row] = found
            elif valid[row]:
                blown[row] = found
        arrays["reward"][:] = reward
        arrays["terminated"][:] = terminated
        # As after a crash, an invalid step is truncated for the learner, so that no memory runs across it.
        arrays["truncated"][:] = truncated | absent if self._training else truncated
        arrays["valid"][:] = valid
        if blown:
            ended = ended | self._end_blown_episodes(blown, done)
        self._conclude(ended, commands, batch)
        if bad_starts or self._sitting_out is not self._nobody:
            self._sitting_out = self._sitting_out & ~self._fresh
            self._start_again(bad_starts)
            self._reset_if_most_sit_out(commands != steps.SKIP)
        arrays["episode"] += self._fresh

    def reply(self, part: slice, info_format: str) -> dict | None:
        """What `Host.step` returns, for some consecutive rows after the last step or reset."""
        self._has_replied = True
        has_warnings = self._warnings or self.notices.pending
        if not (self._info or self._final_info or has_warnings) and self._ended is self._nobody:
            return None
        reply: dict[str, Any] = {}
        warnings = self.notices.pending + [text for text, mask in self._warnings.items() if mask[part].any()]
        if warnings:
            reply[reply_key(info_format in packing.FOR_TRAINING)] = warnings
        rows, ended = self._rows[part], self._ended[part].nonzero()[0]
        if info_format == "numbers":
            reply["numbers"] = batch_infos.numbers(
                batch_infos.overlaid(self._info, self._final_info, self._ended), rows
            )
        if info_format in packing.FOR_TRAINING:
            if self._final_info and len(ended):
                reply["final_columns"] = (ended, batch_infos.last_numbers(self._final_info, rows[ended]))
        elif self._info or len(ended):
            pack = batch_infos.dicts if info_format == "dicts" else batch_infos.columns
            reply["info"] = pack(self._info, rows)
            if len(ended):
                reply.update(ended=ended.tolist(), final_info=pack(self._final_info, rows[ended]))
        return reply or None

    def _end_blown_episodes(self, blown: NonFiniteRows, done: np.ndarray) -> np.ndarray:
        """Cut the episodes that were not finite, unless they terminated. Returns the mask of the cut ones."""
        arrays = self.arrays
        cut = self._nobody.copy()
        for row, found in blown.items():
            self._blow_ups.in_step(row, found, arrays["terminated"][row])
            cut[row] = not arrays["terminated"][row]
            if not is_learnable(arrays["reward"][row : row + 1]):
                arrays["reward"][row] = 0
        self._cut(cut)
        if not self.simulator.partial_reset:
            self._sit_out(cut & ~done)
        return cut

    def _cut(self, mask: np.ndarray) -> None:
        self.arrays["reward"][mask] = 0
        self.arrays["truncated"][mask] = True
        self.arrays["valid"][mask] = False

    def _sit_out(self, mask: np.ndarray) -> None:
        self._sitting_out = self._sitting_out | mask
        self._warnings[SITTING_OUT] = mask

    def _start_again(self, bad_starts: NonFiniteRows) -> None:
        """Give up the episodes whose first observation was not finite."""
        if not bad_starts:
            return
        for row, found in bad_starts.items():
            self._blow_ups.in_reset(row, found)
        mask = np.isin(self._rows, list(bad_starts))
        if self.simulator.partial_reset:
            self._take_reset(mask, *self.simulator.reset_rows(mask, None))
        else:
            self._sit_out(mask)

    def _reset_if_most_sit_out(self, in_use: np.ndarray) -> None:
        if not _any(self._sitting_out):
            self._sitting_out = self._nobody
        elif 2 * np.count_nonzero(self._sitting_out & in_use) > np.count_nonzero(in_use):
            self._cut(~(self.arrays["terminated"] | self.arrays["truncated"]))
            self.progress.enter(progress.RESET)
            self._take_reset(~self._nobody, *self.reset_all(None))

    def _conclude(self, ended: np.ndarray, commands: np.ndarray, batch: list[Any]) -> None:
        """Write a step's observations, and start the episodes that are due."""
        simulator = self.simulator
        any_ended = _any(ended)
        self._hidden = self._nobody
        for target, values in zip(self._observations, batch):
            target[:] = values
        if any_ended:
            self.probation.has_ended_episode = True
        if any_ended and simulator.autoreset == SAME_STEP:
            self._hidden = ended & self._fresh & ~self.same_step
            self._swap(self._hidden.nonzero()[0])
        if any_ended and _any(self.same_step):
            self._ended = ended & self.same_step
            _copy_rows(self._finals, self._observations, (self._ended & ~self._fresh).nonzero()[0])
        if simulator.partial_reset:
            if _any(due := _but_not(self._ended | (commands == steps.RESET), self._fresh)):
                self.progress.enter(progress.RESET)
                self._take_reset(due, *simulator.reset_rows(due, None))
        elif any_ended and not self._training and _any(late := _but_not(self._ended, self._fresh)):
            self._warnings[_LATE_RESET] = late

    def _take_finals(self, mask: np.ndarray, terminated: np.ndarray, info: dict) -> NonFiniteRows:
        """Keep these rows' final observations and infos. Returns the rows that were not finite.

        Call it before the new observations are written, because the old ones are the fallback.
        """
        rows = mask.nonzero()[0]
        given = final_observations_in(info)
        spoiled: NonFiniteRows = {}
        if given is None or not len(rows):
            if self.simulator.needs_finals:
                self._warnings[NO_FINALS] = mask
            finals = self._observations
        elif is_one_per_row(given):
            finals, spoiled = self._reader.read_each(given, self._observations, rows, terminated)
        else:
            finals, spoiled = self._reader.read(given, self._observations, rows, terminated)
        _copy_rows(self._finals, finals, rows)
        final_info = info.get("final_info")
        if isinstance(final_info, Mapping):
            table = batch_infos.table(final_info, len(mask))
        elif is_one_per_row(final_info):  # As before Gymnasium 1.0.
            table = batch_infos.from_dicts(final_info)
        else:
            return spoiled
        # A row that the host's own time limit ends is in no final info.
        self._final_info = batch_infos.overlaid(self._info, table, mask) if self.imposed_limit else table
        return spoiled

    def _take_reset(self, mask: np.ndarray, observation: Any, info: dict) -> None:
        rows = mask.nonzero()[0]
        batch, spoiled = self._reader.read(observation, self._observations, rows)
        _copy_rows(self._observations, batch, rows)
        if self._sitting_out is not self._nobody:
            self._sitting_out = self._sitting_out & ~mask
        self._waiting = self._waiting & ~mask
        self._fresh = self._fresh | mask
        self._ages[rows] = 0
        if not self._training and (info or self._info):
            self._info = batch_infos.overlaid(self._info, batch_infos.table(info, len(mask)), mask)
        self._start_again(spoiled)

    def _swap(self, rows: np.ndarray) -> None:
        """Exchange these rows' observations with their final ones."""
        if not len(rows):
            return
        for shown, kept in zip(self._observations, self._finals):
            shown[rows], kept[rows] = kept[rows], shown[rows]

    def _per_row(self, name: str, values: Any) -> np.ndarray:
        array = to_numpy(values)
        if array.size != len(self._rows):
            raise not_one_per_row(name, array.shape, len(self._rows))
        return array.reshape(-1)


def _any(mask: np.ndarray) -> bool:
    """Whether a mask has a true value. At these sizes this is several times quicker than NumPy's `any`."""
    return b"\1" in mask.tobytes()


_but_not = np.greater
"""`a & ~b` of two masks, in one call."""


def _copy_rows(targets: Sequence[Any], sources: Sequence[Any], rows: np.ndarray) -> None:
    if not len(rows):
        return
    for target, source in zip(targets, sources):
        target[rows] = source[rows]
