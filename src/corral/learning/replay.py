"""One replay store for all members."""

import math
from collections.abc import Sequence

import numpy as np

from corral.devices.machine import require_memory
from corral.host.data.shared import Arrays
from corral.host.data.spaces import Leaf
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment


class Replay:
    """A ring of slots per env, on the engine's device. A transition's successor is the next slot's observation.

    So no observation is stored twice. The final observation of a time limit takes a slot of its own, which,
    like the slot of a crash, is marked invalid: it is only ever a successor, and has no weight if sampled.
    """

    def __init__(
        self,
        engine: Engine,
        members: int,
        envs: int,
        slots: int,
        features: int,
        actions: int,
        raw: Sequence[Leaf] = (),
        feature_dtype: str = "f4",
    ) -> None:
        """The `raw` leaves keep their own dtype, so a frame of uint8 takes a byte per value."""
        widths = {"features": features, "actions": actions, "outcomes": 3}
        layout: dict[str, tuple[tuple[int, ...], str]] = {
            name: ((width,), "f4") for name, width in widths.items()
        }
        layout["features"] = ((features,), feature_dtype)
        layout |= {f"raw.{index}": (leaf.shape, leaf.dtype) for index, leaf in enumerate(raw)}
        self._observed = ["features", *(name for name in layout if name not in widths)]
        slot_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values())
        require_memory(
            members * envs * slots * slot_bytes,
            f"Replay for {members:,} x {envs * slots:,} transitions",
            "Lower sac.replay_steps or population.",
            engine.free_bytes(),
        )
        self._engine, self.slots = engine, slots
        self._first_slots = np.arange(members * envs).reshape(members, envs) * slots
        self.tables = {
            name: engine.zeros((members * envs * slots, *shape), dtype)
            for name, (shape, dtype) in layout.items()
        }
        self.written = np.zeros((members, envs), np.int64)
        """How many slots each env has ever filled. The next one holds only its latest observation."""
        self.start = np.zeros_like(self.written)
        """Slots filled before this count are not sampled."""

    def add(
        self, fragment: Fragment, observed: Sequence[np.ndarray], finally_observed: Sequence[np.ndarray]
    ) -> None:
        """Both are the features and then the raw leaves: [P, N, T + 1, ...], and one row per timed-out step."""
        timed_out = fragment.timed_out
        positions = np.concatenate([self.written[..., None], 1 + timed_out], axis=-1).cumsum(axis=-1)
        slots = self._first_slots[..., None] + positions % self.slots
        finals = (self._first_slots[..., None] + (positions[..., :-1] + 1) % self.slots)[timed_out]
        outcomes = np.zeros((*positions.shape, 3), np.float32)
        outcomes[..., :-1, :] = np.stack([fragment.reward, ~fragment.terminated, fragment.valid], axis=-1)
        self.put(slots, dict(zip(self._observed, observed, strict=True), outcomes=outcomes))
        self.put(slots[..., :-1], {"actions": fragment.extras["sample"]})
        if len(finals):
            invalid = np.zeros((len(finals), 3), np.float32)
            self.put(finals, dict(zip(self._observed, finally_observed, strict=True), outcomes=invalid))
        self.written[:] = positions[..., -1]

    def put(self, slots: np.ndarray, rows: Arrays) -> None:
        index = self._engine.upload(slots)
        for name, values in rows.items():
            self._engine.put(self.tables[name], index, self._engine.upload(values))

    def slots_since(self, written: np.ndarray) -> Arrays:
        """All that has changed since `self.written` was `written`, for `load`."""
        span = {"first": np.maximum(written, self.written - self.slots + 1), "last": self.written}
        engine, index = self._engine, self._engine.upload(self._slots_of(span))
        return span | {
            f"table.{name}": engine.download(engine.take(table, index)) for name, table in self.tables.items()
        }

    def load(self, chunk: Arrays) -> None:
        self.put(self._slots_of(chunk), {name: chunk[f"table.{name}"] for name in self.tables})
        self.written[:] = chunk["last"]

    def cut(self) -> None:
        """The envs start new episodes, so each latest observation stays behind, as a successor only."""
        self.written += 1
        slots = (self._first_slots + self.written % self.slots).ravel()
        self.put(slots, {"outcomes": np.zeros((len(slots), 3), np.float32)})

    def forget(self, members: list[int]) -> None:
        self.start[members] = self.written[members]

    def _slots_of(self, span: Arrays) -> np.ndarray:
        """Each env's slots from its `first` position to its `last`, env after env."""
        counts = (span["last"] - span["first"] + 1).ravel()
        positions = np.arange(counts.sum()) + np.repeat(
            span["first"].ravel() - (counts.cumsum() - counts), counts
        )
        return np.repeat(self._first_slots.ravel(), counts) + positions % self.slots

    def sample(self, fractions: np.ndarray) -> dict:
        """The transitions chosen by `fractions` [P, ...] of uint64: one gather per table, for all members."""
        envs = self.written.shape[1]
        high, low = (
            (fractions >> np.uint64(32)).view(np.int64),
            (fractions & np.uint64(0xFFFFFFFF)).view(np.int64),
        )
        rows = np.arange(len(fractions)).reshape(-1, *[1] * (fractions.ndim - 1)) * envs
        rows = rows + (high * envs >> 32) if envs > 1 else rows
        slots = low * np.minimum(self.written - self.start, self.slots).ravel()[rows] >> 32
        if self.start.any():
            slots = (slots + self.start.ravel()[rows]) % self.slots
        following = np.where(slots + 1 == self.slots, 0, slots + 1)
        index, successor = (self._engine.upload(own + rows * self.slots) for own in (slots, following))
        take = self._engine.take
        return {
            **{name: take(self.tables[name], index) for name in self._observed},
            **{f"next_{name}": take(self.tables[name], successor) for name in self._observed},
            "actions": take(self.tables["actions"], index),
            "outcomes": take(self.tables["outcomes"], index),
        }
