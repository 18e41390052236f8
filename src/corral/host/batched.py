"""The host of one batched simulator: it turns any auto-reset convention into the step format.

Such a simulator steps all its rows or none. A row that is told to reset or skip moves too, and is marked invalid.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from . import adapters, batch_infos, build, infos, progress, spaces, steps
from .adapters import vector
from .adapters.vector import DISABLED, SAME_STEP
from .batch_infos import Table
from .envs import episode_seed
from .progress import Progress
from .shared import Arrays
from .tensors import is_tensor, like, to_numpy
from .trees import BadValue, is_learnable

_NO_FINALS = (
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


class BatchedHost:
    """Serves the requests of `Host`, whose place it takes when an env turns out to be batched."""

    def __init__(self, tracker: Progress, recipe: build.Recipe, make: Callable[[int], Any]) -> None:
        self.progress, self._recipe, self._make = tracker, recipe, make
        self.simulator: Any = None
        self._warnings: dict[str, np.ndarray] = {}
        """What the last step or reset has to say, and about which rows."""

    def build(self, _: int) -> dict[str, Any]:
        rows = self._recipe["placement"]["batch_rows"]
        if rows is None:  # The workers were planned for single envs, so the supervisor will start again.
            return {"batched": True}
        if self.simulator is None:
            self.progress.enter(progress.CONSTRUCTION)
            self.simulator = self._make(rows)
            self.description = self._describe(rows)
        return self.description

    def record_into(self, _: Arrays) -> None:
        """A row's episode depends on the other rows, so it cannot be played again alone."""

    def attach(self, arrays: Arrays, same_step: bool, info_format: str) -> None:
        self.arrays, self._info_format, self._training = arrays, info_format, info_format == "training"
        rows, space = len(arrays["command"]), self.description["observation_space"]
        if rows < self.simulator.rows:
            self.simulator = vector.FirstRows(self.simulator, rows)
        self.same_step = np.full(rows, same_step)
        self._leaves = spaces.leaves(space)
        self._actions = [array for name, array in arrays.items() if name.startswith("action.")]
        self.observe_into(arrays)
        self._rows, self._nobody = np.arange(rows), np.zeros(rows, bool)
        self._ages = np.zeros(rows, int)
        self._waiting = self._nobody.copy()
        """Rows whose episode has ended in the simulator, and which it has not reset yet."""
        self._fresh = self._nobody.copy()
        """Rows that are at an episode's start in the simulator."""
        self._hidden = self._nobody
        """Fresh rows that still show their final observation. Their first one is kept in `final_obs`."""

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
        arrays = self.arrays
        self._begin(progress.RESET)
        if mask.all():
            key, seed = int(arrays["seed_key"][0]), arguments.get("seed")
            seed = episode_seed(key, int(arrays["episode"][0])) if key and seed is None else seed
            self._take_reset(mask, *self.simulator.reset(seed, arguments.get("options")))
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

    def advance(self) -> None:
        simulator, arrays, commands = self.simulator, self.arrays, self.arrays["command"].copy()
        self._begin(progress.STEP)
        if simulator.autoreset == DISABLED and _any(self._waiting):  # It would refuse to step them.
            simulator.reset_rows(self._waiting, None)
            self._waiting = self._nobody
        actions = spaces.assemble(self.description["action_space"], map(np.copy, self._actions))
        observation, reward, terminated, truncated, info = simulator.step(actions)
        batch, restarted = self._checked(observation), self._waiting
        valid = (commands == steps.STEP) & ~restarted
        reward = np.where(valid, self._per_row("reward", reward), 0)
        if self._training and not is_learnable(reward):
            raise BadValue("reward is not finite")
        terminated, truncated = self._per_row("terminated", terminated), self._per_row("truncated", truncated)
        done = np.logical_or(terminated, truncated)
        if simulator.autoreset == SAME_STEP:
            self._fresh, self._waiting = done, self._nobody
        else:
            self._fresh, self._waiting = restarted & ~done, done
        if self._limit:
            self._ages += 1
            truncated = np.logical_or(truncated, self._ages >= self._limit)
            self._ages[self._fresh] = 0
        terminated, truncated = np.logical_and(terminated, valid), np.logical_and(truncated, valid)
        self._conclude(terminated | truncated, commands == steps.RESET, batch, info)
        # As after a crash, an invalid step is truncated for the learner, so that no memory runs across it.
        arrays["truncated"][:] = truncated | restarted if self._training else truncated
        arrays["reward"][:], arrays["terminated"][:], arrays["valid"][:] = reward, terminated, valid
        arrays["episode"] += self._fresh

    def reply(self, part: slice, info_format: str) -> dict | None:
        """What `Host.step` returns, for some consecutive rows after the last step or reset."""
        if not (self._info or self._final_info or self._warnings) and self._ended is self._nobody:
            return None
        reply: dict[str, Any] = {}
        if warnings := [text for text, mask in self._warnings.items() if mask[part].any()]:
            reply["warnings"] = warnings
        rows, ended = self._rows[part], self._ended[part].nonzero()[0]
        if info_format == "training":
            if self._final_info and len(ended):
                numbers = map(infos.scalars, batch_infos.dicts(self._final_info, rows[ended]))
                reply["final_info"] = dict(zip(ended.tolist(), numbers))
        elif self._info or len(ended):
            pack = batch_infos.dicts if info_format == "dicts" else batch_infos.columns
            reply["info"] = pack(self._info, rows)
            if len(ended):
                reply.update(ended=ended.tolist(), final_info=pack(self._final_info, rows[ended]))
        return reply or None

    def call(self, operation: str, name: str, arguments: dict[int, Any]) -> tuple[dict[int, Any], Any]:
        self.progress.enter(progress.CALL)
        try:
            return self.simulator.call(operation, name, arguments), None
        except Exception as error:
            return {}, (min(arguments), type(error).__name__, str(error))

    def close(self) -> None:
        self.progress.enter(progress.CLOSE)
        if self.simulator is not None:
            self.simulator.close()

    def _describe(self, rows: int) -> dict[str, Any]:
        simulator, asked = self.simulator, self._recipe["max_episode_steps"]
        if simulator.rows < rows:
            raise build.Refusal(
                f"This batched simulator has {simulator.rows:,} envs, but {rows:,} are needed. Give its factory "
                "a num_envs parameter, or name it as family/task, and Corral builds it at the right size."
            )
        source = self._recipe["source"]
        was_given = asked and isinstance(source, str) and adapters.says_batched(source)
        own = asked if was_given else simulator.time_limit()
        self._limit = None if asked == own else asked
        if self._limit and (not simulator.partial_reset or (own and own < asked)):
            raise build.Refusal(
                f"max_episode_steps is {asked}, which Corral cannot impose on this batched simulator: it can "
                "only shorten episodes, and only if single envs can be reset. Set the limit in the factory."
            )
        observation_space, action_space = simulator.spaces()
        for leaf in spaces.leaves(observation_space) + spaces.leaves(action_space):
            if leaf.dtype == "O":
                raise build.Refusal(
                    f"A batched simulator needs spaces of fixed size, not {leaf.space['kind']}."
                )
        return {
            "batched": True,
            "rows": simulator.rows,
            "observation_space": spaces.with_critic_last(observation_space),
            "action_space": action_space,
            "time_limit": asked or own,
            "metadata": simulator.metadata,
            "render_mode": simulator.find("render_mode", None),
            "device": simulator.device and str(simulator.device),
            "warnings": simulator.warnings,
        }

    def _begin(self, phase: int) -> None:
        self.progress.enter(phase)
        self._info: Table = {}
        self._final_info: Table = {}
        self._ended = self._nobody
        self._warnings = {}

    def _conclude(self, ended: np.ndarray, told: np.ndarray, batch: list[Any], info: dict) -> None:
        """Write a step's observations, and start the episodes that are due."""
        simulator, any_ended, self._hidden = self.simulator, _any(ended), self._nobody
        if info and (any_ended or not self._training):
            self._info = self._final_info = batch_infos.table(info, len(ended))
        if any_ended and simulator.autoreset == SAME_STEP:
            self._take_finals(ended & self._fresh, info)
        for target, values in zip(self._observations, batch):
            target[:] = values
        if any_ended and simulator.autoreset == SAME_STEP:
            self._hidden = ended & self._fresh & ~self.same_step
            self._swap(self._hidden.nonzero()[0])
        if any_ended and _any(self.same_step):
            self._ended = ended & self.same_step
            _copy_rows(self._finals, self._observations, (self._ended & ~self._fresh).nonzero()[0])
        if simulator.partial_reset:
            if _any(due := (self._ended | told) & ~self._fresh):
                self.progress.enter(progress.RESET)
                self._take_reset(due, *simulator.reset_rows(due, None))
        elif not self._training and _any(late := self._ended & ~self._fresh):
            self._warnings[_LATE_RESET] = late

    def _take_finals(self, mask: np.ndarray, info: dict) -> None:
        """Before the new observations are written, because the old ones are the fallback."""
        rows, given = mask.nonzero()[0], info.get("final_obs", info.get("final_observation"))
        if given is None:
            self._warnings[_NO_FINALS] = mask
            _copy_rows(self._finals, self._observations, rows)
        elif isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object):
            for leaf, target in zip(self._leaves, self._finals):
                for row in rows.tolist():
                    target[row] = _like(target, spaces.pick(given[row], leaf.path))
        else:
            _copy_rows(self._finals, self._checked(given, rows), rows)
        if isinstance(info.get("final_info"), dict):
            self._final_info = batch_infos.table(info["final_info"], len(mask))

    def _take_reset(self, mask: np.ndarray, observation: Any, info: dict) -> None:
        rows = mask.nonzero()[0]
        _copy_rows(self._observations, self._checked(observation, rows), rows)
        self._waiting, self._fresh, self._ages[rows] = self._waiting & ~mask, self._fresh | mask, 0
        if not self._training and (info or self._info):
            self._info = batch_infos.overlaid(self._info, batch_infos.table(info, len(mask)), mask)

    def _swap(self, rows: np.ndarray) -> None:
        for shown, kept in zip(self._observations, self._finals) if len(rows) else ():
            shown[rows], kept[rows] = kept[rows], shown[rows]

    def _checked(self, observation: Any, rows: Any = slice(None)) -> list[Any]:
        """The leaves, each [rows, ...] and of the arrays' kind. Only `rows` must be finite."""
        batch = []
        for leaf, target in zip(self._leaves, self._observations):
            try:
                values = _like(target, spaces.pick(observation, leaf.path))
            except (LookupError, TypeError, ValueError) as error:
                raise BadValue(f"{leaf.label('observation')} does not fit its space ({error!r})") from None
            if values.shape != target.shape:
                found, expected = tuple(values.shape), tuple(target.shape)
                raise BadValue(f"{leaf.label('observation')} has shape {found}, but should have {expected}")
            if self._training and not _is_finite(values[rows]):
                raise BadValue(f"{leaf.label('observation')} is not finite")
            batch.append(values)
        return batch

    def _per_row(self, name: str, values: Any) -> np.ndarray:
        array = to_numpy(values)
        if array.size != len(self._rows):
            raise BadValue(f"{name} has shape {array.shape}, but there are {len(self._rows)} envs")
        return array.reshape(-1)


def _any(mask: np.ndarray) -> bool:
    """Several times quicker than `any`, at these sizes."""
    return b"\1" in mask.tobytes()


def _like(target: Any, values: Any) -> Any:
    """Unlike NumPy, torch does not cast when it writes some rows."""
    return like(target, values).to(target.dtype) if is_tensor(target) else to_numpy(values)


def _is_finite(values: Any) -> bool:
    if is_tensor(values):
        return not values.is_floating_point() or bool(values.float().isfinite().all())
    return is_learnable(values)


def _copy_rows(targets: Sequence[Any], sources: Sequence[Any], rows: np.ndarray) -> None:
    for target, source in zip(targets, sources) if len(rows) else ():
        target[rows] = source[rows]
