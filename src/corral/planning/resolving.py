"""From the settings that the user gave to those that a run uses, with every default decided."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from corral.algorithms.config import Config
from corral.config.algorithms import AlgorithmConfig
from corral.data.spaces import Description
from corral.errors import ConfigError, warn
from corral.pbt import search
from corral.planning.batched_defaults import with_batched_defaults
from corral.planning.explain import shows_pictures
from corral.planning.games import check_game_settings, game_defaults, space_for_encoder
from corral.planning.sized_defaults import sized_defaults
from corral.policy.readings import choose_readings, encoder_for
from corral.pool.supervisor import Pool


def resolve(config: Config, pool: Pool) -> Config:
    """The config for the simulators in this pool. Resolving it again changes nothing."""
    check_game_settings(config, pool.description)
    if pool.description["batched"]:
        config = _for_batched(config, pool)
    config = _with_encoder(config, space_for_encoder(config, pool.description))
    recipe = _with_defaults(config, pool.description).tunables() if config.preset else {}
    config = search.resolved(config, recipe)
    return config.with_algorithm(_with_defaults(config, pool.description).spelt_out())


def _with_defaults(config: Config, description: Mapping[str, Any]) -> AlgorithmConfig:
    """The algorithm's settings, with the defaults that follow from the env and from a preset."""
    settings = config.algorithm
    for defaults in reversed(game_defaults(config, description).values()):
        settings = settings.with_defaults(defaults)
    has_pictures = shows_pictures(config, space_for_encoder(config, description))
    settings = settings.suited_to(images=has_pictures, memory=config.memory != "none", goals=config.hindsight)
    for defaults in sized_defaults(config, description).values():
        settings = settings.with_defaults(defaults)
    return settings


def _with_encoder(config: Config, space: Description) -> Config:
    """With the encoder that `auto` stands for, and its channels."""
    is_minatar = "MinAtar" in config.env_id and not config.wrappers and len(space.get("shape", ())) == 3
    if is_minatar and config.encoder in ("auto", "grid") and not config.read_as:
        # Its shapes do not tell: Seaquest has as many planes as rows.
        config = dataclasses.replace(config, read_as={"observation": "channels-last"})
    if config.encoder == "auto":
        readings = choose_readings(space, "auto", config.read_as)
        config = dataclasses.replace(config, encoder=encoder_for(readings))
        if (
            config.encoder == "flat"
        ):  # Its readings have no ambiguities, so no later check would tell of these.
            for ambiguity in filter(None, (reading.ambiguity for reading in readings)):
                warn(ambiguity)
    return dataclasses.replace(config, channels=config.cnn_channels or config.channels)


def _for_batched(config: Config, pool: Pool) -> Config:
    config.record.check_batched()
    if config.hindsight:
        raise ConfigError(
            "hindsight cannot ask a batched simulator for rewards. Use single envs, or leave it out."
        )
    built = pool.description.get("rows", 0)
    used = pool.rows[0].stop
    if built > used:
        warn(
            f"The simulator has {built:,} envs, of which only {used:,} are used. Raise population or num_envs, "
            "or give its factory a num_envs parameter."
        )
    return with_batched_defaults(config, pool.description)
