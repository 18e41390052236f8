"""The one collection loop. It runs in an actor, or beside the learner over supervised hosts."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from corral.collection import notice_board
from corral.collection.info_log import InfoLog
from corral.collection.positions import Playback, Position
from corral.collection.simulators import FinalColumns, Simulators
from corral.data import steps
from corral.data.games import Game
from corral.data.shared import Arrays, Layout
from corral.host import progress
from corral.host.infos.packing import FAILED, SUSPECT
from corral.learning.fragment import Fragment
from corral.pool.incident import Incident

OUTCOMES = ("reward", "terminated", "truncated", "valid")
LASTING = ("seed_key", "episode", "flood_level", "env_state", "env_state_is_given")
"""The step arrays that a fragment has too, so that an actor's replacement goes on from them."""


@dataclasses.dataclass(frozen=True)
class Infos:
    """The numbers in a fragment's infos."""

    final: dict[tuple[int, int], Mapping[str, float]]
    """Those in an episode's last info, by (row, step)."""
    by_step: Arrays
    """[rows, T] by key, if they were asked for."""
    final_columns: list[tuple[int, FinalColumns]] = dataclasses.field(default_factory=list)
    """A batched simulator's last infos, each with its step."""


def joined_infos(parts: Iterable[tuple[slice, Infos]], rows: int) -> Infos:
    """The infos of all `rows`, from those of each worker's."""
    joined = Infos({}, {})
    for own_rows, infos in parts:
        joined.final.update({(own_rows.start + row, step): info for (row, step), info in infos.final.items()})
        for step, (ended, columns) in infos.final_columns:
            joined.final_columns.append((step, FinalColumns(own_rows.start + ended, columns)))
        for key, values in infos.by_step.items():
            if key not in joined.by_step:
                joined.by_step[key] = np.full((rows, values.shape[1]), np.nan)
            own = joined.by_step[key][own_rows]
            np.fmax(own, values, out=own)  # After a crash, two parts have different steps of the same rows.
    return joined


def infos_until_crash(log: InfoLog, incident: Incident, rows: slice, step: int, length: int) -> Infos:
    """What a worker would have handed over of a fragment of this `length`, had it not failed in this `step`."""
    infos = Infos({(row, step): mark for row, mark in at_fault(incident, rows).items()}, {})
    for earlier, finals, batches, numbers in log.records():
        if earlier < step:
            infos.final.update({(row, earlier): info for row, info in finals.items()})
            infos.final_columns.extend((earlier, batch) for batch in batches)
            for key, values in numbers.items():
                if key not in infos.by_step:
                    infos.by_step[key] = np.full((len(values), length), np.nan)
                infos.by_step[key][:, earlier] = values
    return infos


def at_fault(incident: Incident, rows: slice) -> dict[int, Mapping[str, float]]:
    """By their place among a failed worker's `rows`, the last infos of the episodes that may have been the cause."""
    if incident.phase not in ("step", "reset") or incident.cause == "lost":
        return {}
    if incident.env is None:
        return {row: {SUSPECT: 1.0} for row in range(rows.stop - rows.start)}
    return {incident.env - rows.start: {FAILED: 1.0}}


def blown_up(arrays: Arrays) -> np.ndarray:
    """The steps that end an episode with a value that is not finite.

    A termination stands even so, unless its reward may be the 0 that the host puts in the place of such a value.
    """
    is_paid = arrays["valid"] & (arrays["reward"] != 0)
    return (arrays["non_finite"] > 0) & (arrays["terminated"] | arrays["truncated"]) & ~is_paid


class RowPolicy(Protocol):
    """Acts for a fixed set of rows."""

    def load(self, weights: Any) -> None: ...

    def begin(self, first_step: int, steps: int) -> None:
        """A fragment starts. `first_step` is how many steps each env has taken before it."""

    def act(
        self, observations: Sequence[np.ndarray], starts: np.ndarray, step: int
    ) -> tuple[Sequence, Arrays]:
        """The actions' leaves, and extras to record. `starts` [rows] is true at an episode's first observation."""


PolicyFactory = Callable[[slice], RowPolicy]
"""Builds the policy for some of the pool's rows. It travels to the actors."""


def fragment_layout(
    description: Mapping[str, Any],
    length: int,
    extras: Layout,
    memory: int = 0,
    info_keys: Sequence[str] = (),
) -> Layout:
    """The shared arrays of a fragment. They outlive an actor, so its crash loses only the step in hand.

    With `memory`, the policy's recurrent state is among them, where it stays between fragments.
    """
    observation_space, action_space = description["observation_space"], description["action_space"]
    per_step = steps.step_layout(observation_space, action_space) | steps.state_layout(description)
    seats = (len(Game(description["game"]).agents),) if description.get("game") else ()
    return {
        **steps.tree_layout("obs", observation_space, (length + 1,)),
        **steps.tree_layout("final_obs", observation_space, (length,)),
        **steps.tree_layout("action", action_space, (length,)),
        **{f"extra.{name}": ((length, *shape), dtype) for name, (shape, dtype) in extras.items()},
        **{name: ((length,), per_step[name][1]) for name in OUTCOMES},
        "non_finite": ((length,), per_step["non_finite"][1]),
        **steps.info_layout(info_keys, (length, *seats)),
        "steps_done": ((), "i8"),
        **{name: per_step[name] for name in LASTING if name in per_step},
        **notice_board.LAYOUT,
        **({"memory": ((memory,), "f4")} if memory else {}),
    }


def infos_of_a_step(layout: Layout) -> Layout:
    """The step arrays that go with the numbers of the infos in a fragment's layout."""
    return {
        name: (shape[1:], dtype) for name, (shape, dtype) in layout.items() if name.startswith(steps.INFO)
    }


def as_fragment(arrays: Arrays, infos: Infos, version: int) -> Fragment:
    """`arrays` have the fragment's layout, with their rows as [P, N]."""

    def leaves(prefix: str) -> list[np.ndarray]:
        return [array for name, array in arrays.items() if name.startswith(prefix)]

    finals = infos.final
    if arrays["non_finite"].any():
        by_row = blown_up(arrays).reshape(-1, arrays["reward"].shape[-1])
        for row, step in np.argwhere(by_row).tolist():
            finals[row, step] = {**finals.get((row, step), {}), FAILED: 1.0}
    return Fragment(
        observations=leaves("obs."),
        final_observations=leaves("final_obs."),
        actions=leaves("action."),
        extras={
            name.removeprefix("extra."): array for name, array in arrays.items() if name.startswith("extra.")
        },
        **{name: arrays[name] for name in OUTCOMES},
        non_finite=arrays["non_finite"].sum(axis=-1, dtype=np.int64),
        final_infos=finals,
        final_columns=_at_ends(infos.final_columns, arrays) if infos.final_columns else {},
        infos=steps.infos_in(arrays)
        | {key: one.reshape(arrays["reward"].shape) for key, one in infos.by_step.items()},
        version=version,
    )


def _at_ends(batches: Iterable[tuple[int, FinalColumns]], arrays: Arrays) -> Arrays:
    """By key, a number for each step of the fragment that ended an episode."""
    ends = np.flatnonzero(arrays["terminated"] | arrays["truncated"])
    found: Arrays = {}
    for step, (rows, columns) in batches:
        places = ends.searchsorted(rows * arrays["reward"].shape[-1] + step)
        for key, values in columns.items():
            if key not in found:
                found[key] = np.full(len(ends), np.nan)
            found[key][places] = values
    return dict(sorted(found.items()))


class Collector:
    """Steps some envs with a policy, and records each step in a fragment's arrays."""

    def __init__(
        self, simulators: Simulators, fragment: Arrays, policy: RowPolicy, tracker: progress.Progress
    ) -> None:
        self.policy = policy
        if "memory" in fragment:
            policy.memory = fragment["memory"]  # type: ignore[attr-defined]
        self._simulators = simulators
        self._fragment = fragment
        self._tracker = tracker
        self._playback: Playback | None = None
        self._starts: np.ndarray | None = None
        self._phase = progress.NEW_POLICY

    def restart(self) -> None:
        """Begin new episodes with the next fragment."""
        self._starts = None

    def resume(self, position: Position, steps_left: int) -> bool:
        """Play the running episodes again, up to `steps_left` before a position. At 0, returns whether that worked."""
        self._playback = self._playback or Playback(position, self._simulators, self._fragment)
        self._playback.play_until(steps_left)
        if steps_left:
            return True
        is_exact = self._playback.is_exact()
        self._playback = None
        self._starts = position["length"] == 0 if is_exact else None
        return is_exact

    def collect(self, first_step: int, start: int = 0) -> Infos:
        """Fill the fragment from step `start` on."""
        infos = self.begin(start)
        for _ in self.acting(first_step, start, infos):
            pass
        return infos

    def begin(self, start: int) -> Infos:
        """Start any episodes that are due. Returns the infos that `acting` is to fill."""
        now, non_finite = self._simulators.arrays, self._fragment["non_finite"]
        non_finite[:, start:] = 0
        if self._starts is None:
            self._simulators.reset()
            non_finite[:, start : start + 1] = now["non_finite"][:, None]
            self._starts = np.ones(len(now["reward"]), bool)
        return Infos({}, {})

    def acting(self, first_step: int, start: int, infos: Infos) -> Iterator[None]:
        """Take the steps. It pauses whenever the actions are written, so that the caller can overlap other work."""
        simulators = self._simulators
        now, fragment, policy = simulators.arrays, self._fragment, self.policy
        length = fragment["reward"].shape[1]
        non_finite = fragment["non_finite"]
        assert self._starts is not None

        def pairs(*prefixes: str) -> list[tuple[np.ndarray, np.ndarray]]:
            # With time first, recording a step is one plain index.
            return [(fragment[name].swapaxes(0, 1), now[name]) for name in now if name.startswith(prefixes)]

        observations = pairs("obs.")
        finals = pairs("final_obs.")
        actions = pairs("action.")
        outcomes = pairs("action.", steps.INFO, *OUTCOMES)
        seen = [current for _, current in observations]
        starts = self._starts
        # Tensors are copied whole, because a mask would wait for the GPU.
        final_rows = [starts if isinstance(current, np.ndarray) else slice(None) for _, current in finals]
        extras = {
            name.removeprefix("extra."): array.swapaxes(0, 1)
            for name, array in fragment.items()
            if name.startswith("extra.")
        }
        steps_done = fragment["steps_done"]
        for recorded, current in observations:
            recorded[start] = current
        phase, self._phase = self._phase, progress.POLICY
        self._tracker.enter(phase)
        policy.begin(first_step, length)
        for step in range(start, length):
            self._tracker.enter(phase)
            chosen, extra = policy.act(seen, starts, step)
            phase = progress.POLICY
            for (_, current), values in zip(actions, chosen, strict=True):
                current[:] = values
            for name, values in extra.items():
                extras[name][step] = values
            yield
            for row, numbers in simulators.step().items():
                infos.final[row, step] = numbers
            for batch in simulators.final_columns:
                infos.final_columns.append((step, batch))
            for key, values in simulators.numbers.items():
                if key not in infos.by_step:
                    infos.by_step[key] = np.full(fragment["reward"].shape, np.nan)
                infos.by_step[key][:, step] = values
            for recorded, current in outcomes:
                recorded[step] = current
            for recorded, current in observations:
                recorded[step + 1] = current
            np.logical_or(now["terminated"], now["truncated"], out=starts)
            if np.count_nonzero(starts):
                for (recorded, current), rows in zip(finals, final_rows, strict=True):
                    recorded[step][rows] = current[rows]
                if np.count_nonzero(now["non_finite"]):
                    non_finite[:, step] += now["non_finite"]
            steps_done.fill(step + 1)
