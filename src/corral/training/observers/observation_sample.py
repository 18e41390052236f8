"""A small sample of the observations that a run has seen. Snapshots keep it, and exports are checked on it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.data.games import MOVES, AgentStatus
from corral.data.shared import Arrays
from corral.data.tensors import library_of, to_numpy
from corral.policy.noise import Stream, generator_at
from corral.policy.seats import own_arrays, prefix_of
from corral.runs.snapshots import Snapshot
from corral.training.trainer import Trainer, Update

GROUP = "observations"
"""The sample's name among a snapshot's groups."""
_MOST_ROWS = 256
_MOST_BYTES = 256 << 10
"""For each policy, unless one observation is larger."""
_DRAWS_PER_DOUBLING = 8


class ObservationSample:
    """A reservoir sample over the whole run. It draws ever more rarely, so that it costs nothing in a long run."""

    def __init__(self, trainer: Trainer) -> None:
        self.arrays: Arrays = {}
        """Each leaf [rows, *shape] and any mask by its position, after the `prefix_of` its group."""
        self._trainer = trainer
        self._game = trainer.plan.task.game

    def observe(self, update: Update) -> None:
        fragments = self._trainer.population.fragments
        period = max((1 << fragments.bit_length()) // (2 * _DRAWS_PER_DOUBLING), 1)
        observations = update.fragment.observations
        if not observations or (self.arrays and fragments % period):
            return
        generator = generator_at(self._trainer.config.seed, Stream.OBSERVATION_SAMPLE, fragments)
        for group, (leaves, has_acted) in enumerate(self._by_group(observations)):
            # A worker that learns on its own device sends its pictures as empty arrays.
            present = {
                f"{prefix_of(group)}{position}": leaf
                for position, leaf in enumerate(leaves)
                if leaf.shape[: has_acted.ndim] == has_acted.shape
            }
            if present and has_acted.any():
                self._take_in(present, has_acted, period / fragments, generator)

    def _by_group(self, observations: Sequence[Any]) -> list[tuple[Sequence[Any], np.ndarray]]:
        """Each policy's leaves, and along their leading axes where it acted."""
        if self._game is None:
            return [(observations, np.ones(max(tuple(leaf.shape[:3]) for leaf in observations), bool))]
        moves = (AgentStatus.within(observations).status & MOVES).astype(bool)
        return [(observations[group.observations], moves[..., group.seats]) for group in self._game.groups]

    def _take_in(
        self, leaves: dict[str, Any], has_acted: np.ndarray, share: float, generator: np.random.Generator
    ) -> None:
        """Replace this share of one policy's rows, or fill them all if it has none yet."""
        row_bytes = sum(leaf.nbytes for leaf in leaves.values()) // has_acted.size
        rows = int(np.clip(_MOST_BYTES // max(row_bytes, 1), 1, _MOST_ROWS))
        is_new = any(len(self.arrays.get(name, ())) != rows for name in leaves)
        replaced = generator.random(rows) < (1 if is_new else share)
        if not replaced.any():
            return
        drawn = generator.choice(np.flatnonzero(has_acted), replaced.sum())
        places = np.transpose(np.unravel_index(drawn, has_acted.shape)).tolist()
        for name, leaf in leaves.items():
            values = to_numpy(library_of(leaf).stack([leaf[tuple(place)] for place in places]))
            if not is_new:  # A snapshot that was taken earlier keeps the old array.
                values = np.concatenate([self.arrays[name][~replaced], values])
            self.arrays[name] = values


def seen_by(snapshot: Snapshot, agent: str | None) -> dict[int, np.ndarray]:
    """The stored sample of an agent's policy, by the leaves' positions. It may lack some leaves, or all."""
    own = own_arrays(snapshot.groups.get(GROUP, {}), snapshot.policy.group_of(agent))
    return {int(position): leaf for position, leaf in own.items()}
