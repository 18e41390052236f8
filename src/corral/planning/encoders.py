"""Chooses the encoder, and gives each group of a game's agents the one that suits it."""

from corral.algorithms.config import Config
from corral.config.networks import CNN_CHANNELS
from corral.data.games import Group
from corral.data.masks import without_mask
from corral.policy.readings import Reading, choose_readings, encoder_for
from corral.pool.task import Task

_SEEDS_APART = 1 << 32
"""Each group has a seed of its own, so that groups with equal spaces do not start as twins."""


def automatic_encoder(config: Config, task: Task) -> str:
    """What `auto` stands for. It stays `auto` where a game's groups need different kinds of CNN."""
    kinds = {_suited(config, group) for group in task.groups} - {"flat"}
    return "auto" if len(kinds) > 1 else next(iter(kinds), "flat")


def leading_group(config: Config, task: Task) -> int:
    """The number of the group that the algorithm's defaults follow: the first with pictures, or else the first."""
    if len(task.groups) == 1:
        return 0
    return next((number for number, one in enumerate(task.groups) if _suited(config, one) != "flat"), 0)


def for_group(config: Config, task: Task, number: int) -> Config:
    """The settings of the learner of a group, by its number."""
    if not task.game:
        return config
    group = task.groups[number]
    own = config.with_values({"seed": config.seed + number * _SEEDS_APART})
    if config.encoder not in ("auto", *CNN_CHANNELS):
        return own
    if _suited(config, group) != "flat":
        return own.with_values({"encoder": _suited(config, group)}) if config.encoder == "auto" else own
    if any(_suited(config, other) != "flat" for other in task.groups):
        return own.with_values({"encoder": "flat", "channels": None})
    return own


def ambiguities(config: Config, task: Task) -> list[str]:
    """What `auto` flattens, though its shape allows another reading. Other groups' readings tell of their own."""
    flat = [group for group in task.groups if _suited(config, group) == "flat"]
    return [one.ambiguity for group in flat for one in _readings(config, group) if one.ambiguity]


def _suited(config: Config, group: Group) -> str:
    return encoder_for(_readings(config, group))


def _readings(config: Config, group: Group) -> tuple[Reading, ...]:
    return choose_readings(without_mask(group.observation_space), "auto", config.read_as)
