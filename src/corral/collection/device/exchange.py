"""What a run and its learning workers share, and what they tell each other.

The run keeps a copy of the learner, which only ever holds whole updates. A worker writes its update into the shared
arrays, and the run takes it from there once the worker has answered. So a crash at any moment leaves the copy sound.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from corral.collection.collector import OUTCOMES, fragment_layout
from corral.config.run import RunSettings
from corral.data.shared import Arrays, Layout
from corral.learning.learner import Learner
from corral.learning.shards import PER_ENV, Shard
from corral.policy.spec import PolicySpec

_STATE = "state."
_SEEN = "seen."
_REPLAY = "replay."
_SPAN = ("first", "last")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerAssignment:
    """What one worker is to train."""

    config: Any
    policy: PolicySpec
    """The run's, which says how the networks read and act."""
    members: slice
    envs: slice
    state_shapes: Mapping[str, tuple[int, ...]]
    shaping: list[str]
    """The names of the reward weights among the settings."""
    engine: str
    neighbours: int
    """How many workers share its machine's cores, itself included."""


class RolloutReport(NamedTuple):
    """A worker's answer once it has collected a fragment."""

    final_columns: Arrays
    notices: list[str]
    restarted: bool
    """Whether its envs gave up their episodes before it."""


class ProcessGroupBroken(NamedTuple):
    """A worker's answer when it could not finish an update, because it lost touch with its process group."""

    cause: str


def for_workers(config: RunSettings) -> Any:
    """The config without what only the user's process needs. Learning asks only whether there is an `init`."""
    init = None if config.init is None else "given"
    return dataclasses.replace(config, callbacks=(), init=init, init_member=None, init_snapshot=None)


def workers_device(config: RunSettings, simulators: str | None) -> str:
    """The device on which a worker learns, from that of its `simulators`.

    A worker that was given a GPU sees only that one, whatever its number is for the user.
    """
    if config.device == "auto":
        return simulators or "cpu"
    if config.gpus and config.device != "cpu":
        return simulators or "cuda:0"
    return config.device


def shared_layout(learner: Learner, description: Mapping[str, Any], shard: Shard) -> Layout:
    """`shard` is any worker's. Its state is spread over its own rows, so only that crosses a network to it."""
    steps = learner.fragment_steps
    whole = fragment_layout(description, steps, {}, learner.policy.memory_width)
    kept = (*OUTCOMES, "non_finite", "flood_level", "seed_key", "episode", "memory")
    layout = {name: whole[name] for name in kept if name in whole}
    for name, array in shard.within(learner.state).items():
        layout[_STATE + name] = ((math.ceil(array.size / math.prod(shard.shape)),), array.dtype.str)
    pictures = {raw.position for raw in learner.features.raw if raw.picture}
    for position, leaf in enumerate(learner.features.leaves):
        layout[f"{_SEEN}{position}"] = ((0,) if position in pictures else (1, *leaf.shape), leaf.dtype)
    if learner.replay:
        slots = learner.replay.fragment_slots
        tables = learner.replay.layout.items()
        layout |= {f"{_REPLAY}table.{name}": ((slots, *shape), dtype) for name, (shape, dtype) in tables}
        layout |= {_REPLAY + name: ((), "i8") for name in _SPAN}
    return layout


def state_in(arrays: Arrays, rows: slice, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    """Views of the state in a worker's rows."""
    return {
        name: arrays[_STATE + name][rows].reshape(-1)[: math.prod(shape)].reshape(shape)
        for name, shape in shapes.items()
    }


def reported(state: Arrays, shard: Shard) -> Arrays:
    """What the run takes of a worker's state. In a process group, the first speaks for all but the others' envs."""
    return {name: array for name, array in state.items() if shard.envs.start == 0 or name.startswith(PER_ENV)}


def seen_in(arrays: Arrays) -> list[Any]:
    """Per leaf, each row's latest observation [rows, 1, ...], for the run's checks. A picture's is empty."""
    return list(_starting_with(_SEEN, arrays).values())


def put_slots(arrays: Arrays, chunk: Arrays) -> None:
    """Write what `Replay.copy_out` gave into a worker's rows of the shared arrays."""
    for name, values in chunk.items():
        target = arrays[_REPLAY + name]
        target.reshape(-1)[: values.size] = values.reshape(-1)


def slots_in(arrays: Arrays, rows: slice, shape: tuple[int, ...]) -> Arrays:
    """Read back what `put_slots` wrote, for `Replay.load`. `shape` is the worker's (members, envs)."""
    own = {name: array[rows] for name, array in _starting_with(_REPLAY, arrays).items()}
    span = {name: own.pop(name).reshape(shape) for name in _SPAN}
    count = int((span["last"] - span["first"] + 1).sum())
    tables = {
        name: table.reshape(math.prod(table.shape[:2]), *table.shape[2:]) for name, table in own.items()
    }
    return span | {name: table[:count] for name, table in tables.items()}


def _starting_with(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
