"""One replay store for all members."""

import numpy as np

from corral.acting.fragment import Fragment
from corral.agents.engines import Engine
from corral.devices.machine import require_memory
from corral.host.shared import Arrays


class Replay:
    """A ring of slots per env, on the engine's device. A transition's successor is the next slot's observation.

    So no observation is stored twice. The final observation of a time limit takes a slot of its own, which,
    like the slot of a crash, is marked invalid: it is only ever a successor, and has no weight if sampled.
    """

    def __init__(
        self, engine: Engine, members: int, envs: int, slots: int, features: int, actions: int
    ) -> None:
        widths = {"features": features, "actions": actions, "outcomes": 3}
        require_memory(
            4 * members * envs * slots * sum(widths.values()),
            f"Replay for {members:,} x {envs * slots:,} transitions",
            "Lower sac.replay_steps or population.",
            engine.free_bytes(),
        )
        self._engine, self.slots = engine, slots
        self._first_slots = np.arange(members * envs).reshape(members, envs) * slots
        self.tables = {
            name: engine.zeros((members * envs * slots, width), "f4") for name, width in widths.items()
        }
        self.written = np.zeros((members, envs), np.int64)
        """How many slots each env has ever filled. The next one holds only its latest observation."""

    def add(self, fragment: Fragment, features: np.ndarray, final_features: np.ndarray) -> None:
        """`features` is [P, N, T + 1, F]; `final_features` has one row per timed-out step."""
        timed_out = fragment.timed_out
        positions = np.concatenate([self.written[..., None], 1 + timed_out], axis=-1).cumsum(axis=-1)
        slots = self._first_slots[..., None] + positions % self.slots
        finals = (self._first_slots[..., None] + (positions[..., :-1] + 1) % self.slots)[timed_out]
        outcomes = np.zeros((*positions.shape, 3), np.float32)
        outcomes[..., :-1, :] = np.stack([fragment.reward, ~fragment.terminated, fragment.valid], axis=-1)
        self.put(slots, {"features": features, "outcomes": outcomes})
        self.put(slots[..., :-1], {"actions": fragment.extras["sample"]})
        if len(finals):
            self.put(finals, {"features": final_features, "outcomes": np.zeros((len(finals), 3), np.float32)})
        self.written[:] = positions[..., -1]

    def put(self, slots: np.ndarray, rows: Arrays) -> None:
        index = self._engine.upload(slots)
        for name, values in rows.items():
            self.tables[name][index] = self._engine.upload(values)

    def sample(self, fractions: np.ndarray) -> dict:
        """The transitions chosen by `fractions` [P, ...] of uint64: one gather per table, for all members."""
        envs = self.written.shape[1]
        high, low = (
            (fractions >> np.uint64(32)).view(np.int64),
            (fractions & np.uint64(0xFFFFFFFF)).view(np.int64),
        )
        rows = np.arange(len(fractions)).reshape(-1, *[1] * (fractions.ndim - 1)) * envs
        rows = rows + (high * envs >> 32) if envs > 1 else rows
        slots = low * np.minimum(self.written, self.slots).ravel()[rows] >> 32
        following = np.where(slots + 1 == self.slots, 0, slots + 1)
        index, successor = (self._engine.upload(own + rows * self.slots) for own in (slots, following))
        take = self._engine.take
        return {
            "features": take(self.tables["features"], index),
            "next_features": take(self.tables["features"], successor),
            "actions": take(self.tables["actions"], index),
            "outcomes": take(self.tables["outcomes"], index),
        }
