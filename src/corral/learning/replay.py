"""One replay store for all members."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from corral.data.shared import Arrays, Layout
from corral.data.tensors import library_of, like
from corral.errors import ConfigError
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment
from corral.learning.shards import Shard
from corral.policy import noise


class Outcomes(NamedTuple):
    """The columns of the `outcomes` table, in the order that the kernels read them."""

    reward: Any
    continuing: Any
    """0 if the step terminated its episode, else 1."""
    valid: Any
    """0 for a slot that holds no transition."""

    @classmethod
    def of(cls, table: Any) -> "Outcomes":
        """Views of the columns of a table [..., columns]."""
        return cls(*(table[..., column] for column in range(len(cls._fields))))


_OUTCOME_WIDTH = len(Outcomes._fields)
PIECE_BYTES = 8 << 20
"""Slots travel to files and to workers in pieces of this size, so that no copy of them all is ever made."""
TABLE = "table."
"""Starts the name of a table's rows in a chunk."""
OFFSET = "offset"
"""Names [1] how many of its span's slots come before a chunk's. A chunk without it begins its span."""


class Tables(NamedTuple):
    """What a slot holds."""

    observed: Layout
    """The tables of one observation."""
    action_width: int
    notes: Layout
    """Further tables with a row for each step, which batches leave out. Other slots have zeros there."""

    @property
    def layout(self) -> Layout:
        step: Layout = {"actions": ((self.action_width,), "f4"), "outcomes": ((_OUTCOME_WIDTH,), "f4")}
        return self.observed | step | self.notes

    @property
    def slot_bytes(self) -> int:
        return slot_bytes(self.layout)


def slot_bytes(layout: Layout) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values())


class Span(NamedTuple):
    """Each env's slots from its `first` position to its `last`, both included, env after env. Both are [P, N]."""

    first: np.ndarray
    last: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.ravel(self.last - self.first + 1)

    @property
    def size(self) -> int:
        return int(self.counts.sum())


class Extent(NamedTuple):
    """The slots that can be sampled, for each env of each member, as [P * N]."""

    start: Any
    """None while all start at the ring's beginning."""
    count: Any
    first_rows: Any
    """[P] each member's first env."""
    newest: Any = None
    """Each env's newest step, if recent ones are to be drawn more often."""


class Places(NamedTuple):
    """Some slots of the store, as arrays or tensors that broadcast together."""

    rings: Any
    """Where the ring of each one's env begins in the tables."""
    slots: Any
    """Within that ring."""

    @property
    def table_rows(self) -> Any:
        return self.rings + self.slots

    def pick(self, index: Any) -> "Places":
        return Places(self.rings[index], self.slots[index])


class Replay:
    """A ring of slots per env, on the engine's device. A transition's successor is the next slot's observation.

    So no observation is stored twice. An episode's final observation takes a slot of its own, which,
    like the slot of a crash, is marked invalid: it is only ever a successor, and has no weight if sampled.
    """

    def __init__(
        self, engine: Engine, rings: tuple[int, int], slots: int, fragment_steps: int, tables: Tables
    ) -> None:
        """`rings` is (members, envs), and each of those has so many `slots`."""
        members, envs = rings
        self._engine = engine
        self._notes = tables.notes
        self._observed = list(tables.observed)
        self._batched = [name for name in tables.layout if name not in tables.notes]
        self._first_slots = np.arange(members * envs).reshape(rings) * slots
        self.fragment_slots = 2 * fragment_steps + 2
        """The most that a fragment changes of one ring: two for a step, a restart's, and the latest observation's."""
        self.slots = slots
        self.layout: Layout = {}
        self.tables: dict[str, Any] = {}
        self._allocate(tables.layout)
        self.written = np.zeros((members, envs), np.int64)
        """How many slots each env has ever filled. The next one holds only its latest observation."""
        self.start = np.zeros_like(self.written)
        """Slots filled before this count are not sampled."""

    def add_tables(self, layout: Layout) -> None:
        """Before the first fragment: keep more `notes` of each step, which batches have too."""
        self._allocate(layout)
        self._notes = self._notes | layout
        self._batched += layout

    def add(
        self,
        fragment: Fragment,
        *,
        rewards: np.ndarray,
        actions: np.ndarray,
        observed: Arrays,
        finally_observed: Arrays,
        notes: Arrays,
    ) -> None:
        """Store a fragment's steps.

        `observed` has tables [P, N, T + 1, ...], and `finally_observed` one row for each valid step that ended.
        """
        ends = fragment.ended & fragment.valid
        positions = np.concatenate([self.written[..., None], 1 + ends], axis=-1).cumsum(axis=-1)
        slots = self._first_slots[..., None] + positions % self.slots
        final_slots = (self._first_slots[..., None] + (positions[..., :-1] + 1) % self.slots)[ends]
        outcomes = np.zeros((*positions.shape, _OUTCOME_WIDTH), np.float32)
        outcomes[..., :-1, :] = np.stack(Outcomes(rewards, ~fragment.terminated, fragment.valid), axis=-1)
        self._put(slots, observed | {"outcomes": outcomes})
        self._put(slots[..., :-1], {"actions": actions, **notes})
        if notes:
            self._put(slots[..., -1].ravel(), self._invalid(self.written.size))
        if len(final_slots):
            self._put(final_slots, finally_observed | self._invalid(len(final_slots)))
        self.written[:] = positions[..., -1]

    def stored(self) -> np.ndarray:
        """[P, N] how many slots can be sampled."""
        return np.minimum(self.written - self.start, self.slots)

    def extent(self, template: Any, favours_recent: bool = False) -> Extent:
        """The slots that can be sampled now, in arrays or tensors like `template`."""
        members, envs = self.written.shape
        return Extent(
            start=like(template, self.start.ravel()) if self.start.any() else None,
            count=like(template, self.stored().ravel()),
            first_rows=like(template, np.arange(members) * envs),
            newest=like(template, self.written.ravel() - 1) if favours_recent else None,
        )

    def choose(self, words: Any, extent: Extent) -> Places:
        """The slots that random words [P, ...] choose.

        Each is as likely as the next of its env. Or, with the extent's `newest`, a slot's age as a share of the
        oldest's is the square of a uniform number.
        """
        envs = self.written.shape[1]
        for_env, for_slot = noise.halves(words)
        rows = extent.first_rows.reshape(-1, *[1] * (words.ndim - 1))
        if envs > 1:
            rows = rows + (for_env * envs >> 32)
        if extent.newest is not None:
            ages = ((for_slot >> 1) ** 2 >> 30) * extent.count[rows] >> 32
            return Places(rows * self.slots, (extent.newest[rows] - ages) % self.slots)
        slots = for_slot * extent.count[rows] >> 32
        if extent.start is not None:
            slots = (slots + extent.start[rows]) % self.slots
        return Places(rows * self.slots, slots)

    def gather(
        self, places: Places, return_steps: int = 1, gamma: Any = None, relabelled: Any = None
    ) -> dict[str, Any]:
        """The transitions that begin at these places: one gather per table, for all members.

        A transition spans the k <= `return_steps` steps that are stored of its episode. Its reward is their
        discounted sum, and `continuing` has the factor gamma^(k - 1). So `reward + gamma * continuing * next_value`
        is the k-step target. `gamma` is each member's, in a shape that broadcasts with the places.

        `relabelled` [return_steps, P, ..., columns] has other outcomes for the slots from each place on.
        """
        take = self._engine.take
        places = Places(*map(self._engine.upload, places))
        index = places.table_rows
        batches = {name: take(self.tables[name], index) for name in self._batched}
        successors = self._advanced(places, 1)
        outcomes = batches["outcomes"]
        if relabelled is not None:
            outcomes[:] = relabelled[0]
        reward, continuing, _ = Outcomes.of(outcomes)
        joins = True
        where = library_of(outcomes).where
        for step in range(1, return_steps):
            if relabelled is None:
                later = Outcomes.of(take(self.tables["outcomes"], successors.table_rows))
            else:
                later = Outcomes.of(relabelled[step])
            # After an episode's end, a crash, a cut or the newest step comes an invalid slot.
            joins = joins & (continuing * later.valid > 0)
            discount = gamma * continuing
            reward = where(joins, reward + discount * later.reward, reward)
            continuing = where(joins, discount * later.continuing, continuing)
            successors = self._advanced(successors, joins)
        if return_steps > 1:
            outcomes[..., Outcomes._fields.index("reward")] = reward
            outcomes[..., Outcomes._fields.index("continuing")] = continuing
        index = successors.table_rows
        return batches | {f"next_{name}": take(self.tables[name], index) for name in self._observed}

    def read(self, name: str, places: Places) -> np.ndarray:
        """A table's rows as an array, for places that are arrays."""
        engine = self._engine
        return engine.download(engine.take(self.tables[name], engine.upload(places.table_rows)))

    def later(self, places: Places, steps: Any) -> Places:
        return Places(places.rings, (places.slots + steps) % self.slots)

    def steps_to_newest(self, places: Places) -> np.ndarray:
        return (self.written.ravel()[places.rings // self.slots] - places.slots) % self.slots

    def places_since(self, written: np.ndarray) -> Places:
        """The slots that have changed since `self.written` was `written`, at most one lap ago."""
        rows, slots = np.divmod(self._slots_of(Span(written, self.written)), self.slots)
        return Places(rows * self.slots, slots)

    def span(self, since: np.ndarray, until: np.ndarray | None = None) -> Span:
        """The slots that changed while `written` went from `since` to `until`, less those overwritten by then."""
        last = self.written.copy() if until is None else until
        return Span(np.maximum(since, last - self.slots + 1), last)

    def is_intact(self, span: Span, after_fragments: int = 0) -> bool:
        """Whether the ring holds all of a span, and is sure to do so after some more fragments."""
        return bool((self.written + after_fragments * self.fragment_slots - span.first < self.slots).all())

    def copy_out(self, span: Span, offset: int = 0, count: int | None = None) -> Arrays:
        """A chunk for `load`: a span's slots, or `count` of them from `offset` on, as they were at its end."""
        slots, engine = self._slots_of(span, offset, count), self._engine
        index = engine.upload(slots)
        tables = {name: engine.download(engine.take(table, index)) for name, table in self.tables.items()}
        # The step from each env's last observation had not been taken yet.
        newest = span.counts.cumsum() - 1 - offset
        newest = newest[(newest >= 0) & (newest < len(slots))]
        for name, blank in self._invalid(len(newest)).items():
            tables[name][newest] = blank
        return span._asdict() | {TABLE + name: rows for name, rows in tables.items()}

    def pieces(self, span: Span) -> Iterator[Arrays]:
        """A span as chunks for `load`, each of a bounded size."""
        for offset in range(0, span.size, self.piece_slots):
            yield self.copy_out(span, offset, self.piece_slots) | {OFFSET: np.array([offset])}

    def load(self, chunk: Arrays) -> None:
        """Store a chunk that `copy_out` or `pieces` gave."""
        if lacking := [name for name in self.tables if TABLE + name not in chunk]:
            raise ConfigError(
                f"The stored replay has no {lacking[0]}, which your code now reads. Start a new run, with init."
            )
        tables = {name: chunk[TABLE + name] for name in self.tables}
        offset = int(chunk[OFFSET][0]) if OFFSET in chunk else 0
        span = Span(chunk["first"], chunk["last"])
        self._put(self._slots_of(span, offset, len(tables["outcomes"])), tables)
        self.written[:] = span.last

    def within(self, shard: Shard) -> "Replay":
        """Some members' and envs' part of the store, to copy slots from or to."""
        part = copy.copy(self)
        for name in ("written", "start", "_first_slots"):
            setattr(part, name, getattr(self, name)[shard.members, shard.envs])
        return part

    def cut(self) -> None:
        """End every env's running episode. Its latest observation stays behind, as a successor only."""
        self.written += 1
        slots = (self._first_slots + self.written % self.slots).ravel()
        self._put(slots, self._invalid(len(slots)))

    def forget(self, members: list[int]) -> None:
        """Never sample what these members have stored so far."""
        self.start[members] = self.written[members]

    def _allocate(self, layout: Layout) -> None:
        size = self._first_slots.size * self.slots
        self.tables |= {
            name: self._engine.zeros((size, *shape), dtype) for name, (shape, dtype) in layout.items()
        }
        self.layout |= layout
        self.slot_bytes = slot_bytes(self.layout)
        self.piece_slots = max(PIECE_BYTES // self.slot_bytes, 1)

    def _advanced(self, places: Places, steps: Any) -> Places:
        """The places 0 or 1 `steps` later. This is quicker than `later`."""
        slots = places.slots + steps
        return Places(places.rings, slots * (slots < self.slots))

    def _put(self, slots: np.ndarray, rows: Arrays) -> None:
        index = self._engine.upload(slots)
        for name, values in rows.items():
            self._engine.put(self.tables[name], index, self._engine.upload(values))

    def _slots_of(self, span: Span, offset: int = 0, count: int | None = None) -> np.ndarray:
        """Where a span's slots are in the tables, or `count` of them from `offset` on."""
        ends = span.counts.cumsum()
        stop = ends[-1] if count is None else min(offset + count, ends[-1])
        counts = np.diff(ends.clip(offset, stop), prepend=offset)
        positions = np.arange(offset, stop) + np.repeat(span.last.ravel() + 1 - ends, counts)
        return np.repeat(self._first_slots.ravel(), counts) + positions % self.slots

    def _invalid(self, slots: int) -> Arrays:
        layout = {"outcomes": self.layout["outcomes"], **self._notes}
        return {name: np.zeros((slots, *shape), dtype) for name, (shape, dtype) in layout.items()}
