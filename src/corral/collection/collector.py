"""The one collection loop. It runs in an actor, or beside the learner over supervised hosts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from corral.collection import notice_board
from corral.collection.positions import Position, play_to
from corral.host import progress
from corral.host.data import steps
from corral.host.data.shared import Arrays, Layout
from corral.learning.fragment import Fragment

FinalInfos = dict[tuple[int, int], Mapping[str, float]]
"""The numbers in an episode's last info, by (row, step)."""

OUTCOMES = ("reward", "terminated", "truncated", "valid")
COUNTERS = ("seed_key", "episode", "flood_level")
"""The step arrays that a fragment has too, so that an actor's replacement goes on from them."""


class Policy(Protocol):
    """Acts for a fixed set of rows."""

    def load(self, weights: Any) -> None: ...

    def begin(self, first_step: int, steps: int) -> None:
        """A fragment starts. `first_step` is how many steps each env has taken before it."""

    def act(
        self, observations: Sequence[np.ndarray], starts: np.ndarray, step: int
    ) -> tuple[Sequence, Arrays]:
        """The actions' leaves, and extras to record. `starts` [rows] is true at an episode's first observation."""


PolicyFactory = Callable[[slice], Policy]
"""Builds the policy for some of the pool's rows. It travels to the actors."""


class Simulators(Protocol):
    arrays: Arrays

    def reset(self) -> None: ...

    def step(self, commands: np.ndarray | None = None) -> Mapping[int, Mapping[str, float]]:
        """Step every env, unless told otherwise, and reset those that end. Returns final infos by row."""


def fragment_layout(description: Mapping[str, Any], length: int, extras: Layout, memory: int = 0) -> Layout:
    """The shared arrays of a fragment. They outlive an actor, so its crash loses only the step in hand.

    With `memory`, the policy's recurrent state is among them, where it stays between fragments.
    """
    observation_space, action_space = description["observation_space"], description["action_space"]
    per_step = steps.step_layout(observation_space, action_space)
    return {
        **steps.tree_layout("obs", observation_space, (length + 1,)),
        **steps.tree_layout("final_obs", observation_space, (length,)),
        **steps.tree_layout("action", action_space, (length,)),
        **{f"extra.{name}": ((length, *shape), dtype) for name, (shape, dtype) in extras.items()},
        **{name: ((length,), per_step[name][1]) for name in OUTCOMES},
        "non_finite": ((length,), per_step["non_finite"][1]),
        "steps_done": ((), "i8"),
        **{name: per_step[name] for name in COUNTERS},
        **notice_board.LAYOUT,
        **({"memory": ((memory,), "f4")} if memory else {}),
    }


def as_fragment(arrays: Arrays, final_infos: FinalInfos, version: int) -> Fragment:
    """`arrays` have the fragment's layout, with their rows as [P, N]. The actors' new notices become warnings."""
    if notice_board.BOARD in arrays:
        notice_board.warn_of_new(arrays[notice_board.BOARD])

    def leaves(prefix: str) -> list[np.ndarray]:
        return [array for name, array in arrays.items() if name.startswith(prefix)]

    return Fragment(
        observations=leaves("obs."),
        final_observations=leaves("final_obs."),
        actions=leaves("action."),
        extras={name[6:]: array for name, array in arrays.items() if name.startswith("extra.")},
        **{name: arrays[name] for name in OUTCOMES},
        non_finite=arrays["non_finite"].sum(axis=-1, dtype=np.int64),
        final_infos=final_infos,
        version=version,
    )


class Collector:
    def __init__(
        self, simulators: Simulators, fragment: Arrays, policy: Policy, tracker: progress.Progress
    ) -> None:
        self.policy = policy
        if "memory" in fragment:
            policy.memory = fragment["memory"]  # type: ignore[attr-defined]
        self._simulators, self._fragment, self._tracker = simulators, fragment, tracker
        self._starts: np.ndarray | None = None

    def restart(self) -> None:
        """Begin new episodes with the next fragment."""
        self._starts = None

    def resume(self, position: Position) -> bool:
        """Bring the envs to where others stood. Returns whether that worked."""
        is_exact = play_to(position, self._simulators, self._fragment["episode"])
        self._starts = position["length"] == 0 if is_exact else None
        return is_exact

    def collect(self, first_step: int, start: int = 0) -> FinalInfos:
        """Fill the fragment from step `start` on."""
        now, fragment, policy = self._simulators.arrays, self._fragment, self.policy
        length = fragment["reward"].shape[1]
        non_finite = fragment["non_finite"]
        non_finite[:, start:] = 0
        if self._starts is None:
            self._simulators.reset()
            non_finite[:, start : start + 1] = now["non_finite"][:, None]
            self._starts = np.ones(len(now["reward"]), bool)

        def pairs(*prefixes: str) -> list[tuple[np.ndarray, np.ndarray]]:
            # With time first, recording a step is one plain index.
            return [(fragment[name].swapaxes(0, 1), now[name]) for name in now if name.startswith(prefixes)]

        observations, finals, actions = pairs("obs."), pairs("final_obs."), pairs("action.")
        outcomes = pairs("action.", *OUTCOMES)
        seen, starts = [current for _, current in observations], self._starts
        extras = {
            name[6:]: array.swapaxes(0, 1) for name, array in fragment.items() if name.startswith("extra.")
        }
        steps_done = fragment["steps_done"]
        final_infos: FinalInfos = {}
        for recorded, current in observations:
            recorded[start] = current
        self._tracker.enter(progress.POLICY)
        policy.begin(first_step, length)
        for step in range(start, length):
            self._tracker.enter(progress.POLICY)
            chosen, extra = policy.act(seen, starts, step)
            for (_, current), values in zip(actions, chosen, strict=True):
                current[:] = values
            for name, values in extra.items():
                extras[name][step] = values
            for row, numbers in self._simulators.step().items():
                final_infos[row, step] = numbers
            for recorded, current in outcomes:
                recorded[step] = current
            for recorded, current in observations:
                recorded[step + 1] = current
            np.logical_or(now["terminated"], now["truncated"], out=starts)
            if b"\1" in starts.tobytes():  # A quick any().
                for recorded, current in finals:
                    recorded[step][starts] = current[starts]
                if now["non_finite"].tobytes().strip(b"\0"):
                    non_finite[:, step] += now["non_finite"]
            steps_done.fill(step + 1)
        return final_infos
