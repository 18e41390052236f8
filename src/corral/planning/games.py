"""Sets a run up for a game of several agents."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from corral.algorithms.config import Config
from corral.data.games import Game
from corral.data.masks import without_mask
from corral.data.spaces import Description
from corral.devices.memory_account import MemoryAccount
from corral.errors import ConfigError
from corral.learning.engines import Engine
from corral.learning.games.learner import GameLearner
from corral.learning.shards import Shard
from corral.policy.readings import choose_readings, has_pictures
from corral.policy.spec import PolicySpec

_PICTURE_ENCODERS = ("cnn", "grid", "residual")
_SEEDS_APART = 1 << 32
"""Each group has a seed of its own, so that groups with equal spaces do not start as twins."""


def check_game_settings(config: Config, description: Mapping[str, Any]) -> None:
    if not description.get("game"):
        if config.game_settings:
            raise ConfigError(
                f"{config.game_settings[0]} is for an env with several agents, such as PettingZoo's, and this one "
                "has a single agent. Leave it out."
            )
        return
    game = Game(description["game"])
    if config.self_play and len(game.sides) < 2:
        raise ConfigError(
            f"self_play needs an opponent, but {game.agents[0]} is the only agent. Leave it out."
        )
    if config.init is not None and len(game.groups) > 1:
        raise ConfigError(
            f"init holds one policy, but this game has {len(game.groups)} groups of agents. Leave it out, or go on "
            "with that run by resuming it."
        )


def game_defaults(config: Config, description: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Settings of the algorithm, by their cause. Later ones win."""
    own = config.algorithm
    return {
        "for several agents": own.game_defaults if description.get("game") else {},
        "for self-play": own.self_play_defaults if config.self_play else {},
    }


def space_for_encoder(config: Config, description: Mapping[str, Any]) -> Description:
    """The observation space by which the encoder is chosen. In a game, that of the first group with pictures."""
    spaces = [without_mask(one["observation_space"]) for one in description.get("game") or [description]]
    if len(spaces) == 1:
        return spaces[0]
    return next((space for space in spaces if _has_pictures(config, space)), spaces[0])


def game_learner(
    config: Config,
    description: Mapping[str, Any],
    engine: Engine,
    account: MemoryAccount,
    stored: PolicySpec | None = None,
) -> GameLearner:
    game = Game(description["game"])
    with_pictures = [_has_pictures(config, without_mask(group.observation_space)) for group in game.groups]
    learners = []
    for number, group in enumerate(game.groups):
        own = dataclasses.replace(config, seed=config.seed + number * _SEEDS_APART)
        if config.encoder in _PICTURE_ENCODERS and any(with_pictures) and not with_pictures[number]:
            own = dataclasses.replace(own, encoder="flat", channels=Config.usual("channels"))
        rows = config.envs_per_member * len(group.agents)
        shard = Shard(slice(0, config.population), slice(0, rows))
        learners.append(
            config.record.make_learner(
                own,
                group.observation_space,
                group.action_space,
                engine,
                shard,
                account,
                stored and stored.groups[number],
            )
        )
    return GameLearner(config, game, learners)


def game_assumptions(config: Config, description: Mapping[str, Any]) -> dict[str, str]:
    """A sentence on who learns what. Empty for a single agent."""
    if not description.get("game"):
        return {}
    game = Game(description["game"])
    phrases = [f"the policy {group.name} plays {_listed(group.agents)}" for group in game.groups]
    if len(game.groups) > 1:
        phrases.append(f"what follows is said of {game.groups[0].name}")
    if config.self_play:
        phrases.append(
            f"the sides are {_listed(game.sides)}, and the one that earns more for each agent wins"
        )
    return {"agents": "; ".join(phrases)}


def _listed(names: Any) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{names[0]}, {names[1]} and {len(names) - 2} more"


def _has_pictures(config: Config, space: Description) -> bool:
    return has_pictures(choose_readings(space, "auto", config.read_as))
