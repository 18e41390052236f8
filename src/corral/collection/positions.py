"""Where the envs stand between two fragments, and how new envs are brought there by playing it again."""

import numpy as np

from corral.collection.simulators import Simulators
from corral.data import steps
from corral.data.history import PREFIX
from corral.data.shared import Arrays
from corral.data.tensors import to_numpy

Position = Arrays
"""By env: `episode` (how many have started), the latest `obs.*`, and any `memory` and `env_state`.

Of the running episode it has the `return` (NaN if it will differ), the `length`, and `action.*` [rows, longest, ...],
aligned at their ends. Without `length` it cannot be played again.
"""


def mark(fragment: Arrays, history: Arrays, is_batched: bool = False) -> Arrays:
    """A quick copy of what the next fragment will overwrite. The actions stay in the history for a while."""
    # A batched simulator's episodes cannot be played again, so its observations can stay on their device.
    seen = [] if is_batched else [name for name in fragment if name.startswith("obs.")]
    marked = {name: to_numpy(fragment[name][:, -1]).copy() for name in seen}
    marked |= {name: fragment[name].copy() for name in ("episode", "memory", "env_state") if name in fragment}
    return marked | {name: history[PREFIX + name].copy() for name in ("start", "written")}


def position_at(marked: Arrays, history: Arrays) -> Position:
    """The position at a `mark`, with the running episodes' actions if the history still has them all."""
    position = dict(marked)
    start, written = position.pop("start"), position.pop("written")
    rings = {
        name.removeprefix(PREFIX): ring
        for name, ring in history.items()
        if name.startswith(f"{PREFIX}action.")
    }
    capacity = min(ring.shape[1] for ring in rings.values())
    longest = min((written - start).max(), capacity)
    times = (written[:, None] + np.arange(-longest, 0)) % capacity
    actions = {name: ring[np.arange(len(times))[:, None], times] for name, ring in rings.items()}
    # Checked after the copy, because the workers may be writing all the while.
    is_whole = (
        history[f"{PREFIX}origin"][:, 0].all() and (history[f"{PREFIX}written"] - start <= capacity).all()
    )
    return {**position, **actions, "length": written - start} if is_whole else position


class Playback:
    """Plays the running episodes again, from their seeds.

    Each env is reset so late that all reach their last action together, which also restores the history.
    """

    def __init__(self, position: Position, simulators: Simulators, fragment: Arrays) -> None:
        self._position = position
        self._simulators = simulators
        self._episodes = fragment["episode"]
        self._steps_left = int(position["length"].max()) + 1
        self._earned = np.zeros(len(self._episodes))
        simulators.reset()
        self._episodes[:] = position["episode"] - 1
        if "env_state" in position and "env_state" in fragment:
            fragment["env_state"][:, steps.LATEST] = position["env_state"][:, steps.AT_RESET]
            fragment["env_state_is_given"][:] = True

    def play_until(self, steps_left: int) -> None:
        """Stop where that many actions are still to come."""
        now, lengths = self._simulators.arrays, self._position["length"]
        for left in range(self._steps_left - 1, steps_left - 1, -1):
            for name, actions in self._position.items():
                if name.startswith("action.") and left < actions.shape[1]:
                    now[name][:] = actions[:, -1 - left]
            self._simulators.step(
                np.select([lengths > left, lengths == left], [steps.STEP, steps.RESET], steps.SKIP)
            )
            self._earned += now["reward"]
            self._steps_left = left

    def is_exact(self) -> bool:
        """Whether the envs show the position's observations, and have earned its returns."""
        now, position = self._simulators.arrays, self._position
        known = ~np.isnan(position["return"])
        return (
            all(
                np.array_equal(to_numpy(now[name]), position[name])
                for name in position
                if name.startswith("obs.")
            )
            and np.allclose(self._earned[known], position["return"][known], rtol=1e-9, atol=1e-6)
            and np.array_equal(self._episodes, position["episode"])
        )
