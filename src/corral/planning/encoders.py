"""Chooses the encoder, and gives each group of a game's agents the one that suits it."""

from collections.abc import Mapping

from corral.algorithms.config import Config
from corral.config.networks import CNN_CHANNELS
from corral.data.games import Group
from corral.data.masks import without_mask
from corral.errors import ConfigError
from corral.policy.readings import Reading, choose_readings, encoder_for
from corral.pool.task import Task

_SEEDS_APART = 1 << 32
"""Each group has a seed of its own, so that groups with equal spaces do not start as twins."""


def automatic_encoder(config: Config, task: Task) -> str:
    """What `auto` stands for. It stays `auto` where a game's groups need different kinds of CNN."""
    kinds = {*_suited(config, task)} - {"flat"}
    return "auto" if len(kinds) > 1 else next(iter(kinds), "flat")


def leading_group(config: Config, task: Task) -> int:
    """The number of the group that the algorithm's defaults follow: the first with pictures, or else the first."""
    if len(task.groups) == 1:
        return 0
    return next((number for number, kind in enumerate(_suited(config, task)) if kind != "flat"), 0)


def for_group(config: Config, task: Task, number: int) -> Config:
    """The settings of the learner of a group, by its number."""
    if not task.game:
        return config
    own = {
        "seed": config.seed + number * _SEEDS_APART,
        "read_as": _read_as(config, task, task.groups[number]),
    }
    if config.encoder in ("auto", *CNN_CHANNELS):
        suited = _suited(config, task)
        if suited[number] == "flat" and {*suited} != {"flat"}:
            own |= {"encoder": "flat", "channels": None}
        elif config.encoder == "auto":
            own["encoder"] = suited[number]
    return config.with_values(own)


def ambiguities(config: Config, task: Task) -> list[str]:
    """What `auto` flattens, though its shape allows another reading. A CNN's readings tell of their own."""
    flat = [readings for readings in _readings(config, task) if encoder_for(readings) == "flat"]
    return [reading.ambiguity for readings in flat for reading in readings if reading.ambiguity]


def _suited(config: Config, task: Task) -> list[str]:
    """The encoder that suits each group."""
    return [encoder_for(readings) for readings in _readings(config, task)]


def _readings(config: Config, task: Task) -> list[tuple[Reading, ...]]:
    return [_read(group, _read_as(config, task, group)) for group in task.groups]


def _read_as(config: Config, task: Task, group: Group) -> dict[str, str]:
    """The entries that fit this group. One that fits no group stays, to be refused."""
    return {
        name: reading
        for name, reading in config.read_as.items()
        if _fits(group, name, reading) or not any(_fits(other, name, reading) for other in task.groups)
    }


def _fits(group: Group, name: str, reading: str) -> bool:
    try:
        _read(group, {name: reading})
    except ConfigError:
        return False
    return True


def _read(group: Group, read_as: Mapping[str, str]) -> tuple[Reading, ...]:
    return choose_readings(without_mask(group.observation_space), "auto", read_as)
