"""Decides, before a run starts, what is searched and where each member starts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from corral.algorithms.config import Config
from corral.config.search import SHAPING, contains
from corral.pbt import space
from corral.policy.noise import Stream, generator_at

_ROUNDS = 20


def resolved(config: Config, recipe: Mapping[str, Any]) -> Config:
    """With the interval, the space and every member's first settings spelt out, as a run folder keeps them.

    The first of several members starts at the `recipe`'s values, as far as they are within the space.
    """
    config = dataclasses.replace(
        config,
        search=config.search_space,
        pbt_steps=round_steps(config) if config.pbt else None,
    )
    starts: dict[str, Any] = {
        name: one for name, one in _spread(config).items() if not name.startswith(SHAPING)
    }
    for name in starts.keys() & recipe.keys() - config.algorithm.chosen().keys():
        # Groups of one would all start alike.
        if config.population > 1 and contains(config.search[name], recipe[name]):
            starts[name][0] = recipe[name]
    for name, value in config.algorithm.chosen().items():
        if name in starts:
            starts[name] = value if isinstance(value, tuple) else [value, *starts[name][1:]]
    return config.with_algorithm(config.algorithm.with_values(starts))


def round_steps(config: Config) -> int:
    return config.pbt_steps or max(config.steps // _ROUNDS, 1)


def first_shaping(config: Config) -> dict[str, Any]:
    """The reward weights that members start with: one value for all, or one each."""
    starts = config.schedule[0] if config.schedule else _spread(config)
    return {name: value for name, value in starts.items() if name.startswith(SHAPING)}


def _spread(config: Config) -> dict[str, list[float]]:
    return space.latin_hypercube(
        config.search, config.population, generator_at(config.seed, Stream.SELECTION, 0)
    )
