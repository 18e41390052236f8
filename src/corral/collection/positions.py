"""Where the envs stand between two fragments, and how new envs are brought there by playing it again."""

from typing import TYPE_CHECKING

import numpy as np

from corral.host.data import steps
from corral.host.data.history import PREFIX
from corral.host.data.shared import Arrays
from corral.host.data.tensors import is_tensor

if TYPE_CHECKING:
    from corral.collection.collector import Simulators

Position = Arrays
"""By env: `episode` (how many have started), the latest `obs.*`, any `memory`, and the running episode's
`return` (NaN if it will differ), `length` and `action.*` [rows, longest, ...], aligned at their ends. Without
`length` it cannot be played again."""


def mark(fragment: Arrays, history: Arrays) -> Arrays:
    """A quick copy of what the next fragment will overwrite. The actions stay in the history for a while."""
    # Tensors are a batched simulator's, whose episodes cannot be played again.
    seen = {
        name: array for name, array in fragment.items() if name.startswith("obs.") and not is_tensor(array)
    }
    marked = {name: array[:, -1].copy() for name, array in seen.items()}
    marked |= {name: fragment[name].copy() for name in ("episode", "memory") if name in fragment}
    return marked | {name: history[PREFIX + name].copy() for name in ("start", "written")}


def position_at(marked: Arrays, history: Arrays) -> Position:
    position = dict(marked)
    start, written = position.pop("start"), position.pop("written")
    rings = {
        name[len(PREFIX) :]: ring for name, ring in history.items() if name.startswith(f"{PREFIX}action.")
    }
    capacity = min(ring.shape[1] for ring in rings.values())
    times = (written[:, None] + np.arange(-min((written - start).max(), capacity), 0)) % capacity
    actions = {name: ring[np.arange(len(times))[:, None], times] for name, ring in rings.items()}
    # Checked after the copy, because the workers may be writing all the while.
    is_whole = (
        history[f"{PREFIX}origin"][:, 0].all() and (history[f"{PREFIX}written"] - start <= capacity).all()
    )
    return {**position, **actions, "length": written - start} if is_whole else position


def play_to(position: Position, simulators: "Simulators", episodes: np.ndarray) -> bool:
    """Whether the envs now show the position's observations. `episodes` is their live counter.

    Each env is reset so late that all reach their last action together, which also restores the history.
    """
    now, lengths = simulators.arrays, position["length"]
    simulators.reset()
    episodes[:] = position["episode"] - 1
    earned = np.zeros(len(lengths))
    for left in range(int(lengths.max()), -1, -1):  # How many actions are still to come after this call.
        for name, actions in position.items():
            if name.startswith("action.") and left < actions.shape[1]:
                now[name][:] = actions[:, -1 - left]
        simulators.step(np.select([lengths > left, lengths == left], [steps.STEP, steps.RESET], steps.SKIP))
        earned += now["reward"]
    same = all(np.array_equal(now[name], position[name]) for name in position if name.startswith("obs."))
    known = ~np.isnan(position["return"])
    same = same and np.allclose(earned[known], position["return"][known], rtol=1e-9, atol=1e-6)
    return same and np.array_equal(episodes, position["episode"])
