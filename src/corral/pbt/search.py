"""Decides, before a run starts, how long a round is and where each member starts."""

from typing import Any

from corral.algorithms.config import Config
from corral.config.population import ROUNDS
from corral.config.search import SHAPING, Space
from corral.pbt import space
from corral.policy.noise import Stream, generator_at


def round_steps(config: Config) -> int | None:
    """None where the rounds go by the clock."""
    if config.pbt_steps or config.minutes:
        return config.pbt_steps
    return max(config.step_limit // ROUNDS, 1)


def first_shaping(config: Config) -> dict[str, Any]:
    """The reward weights that members start with: one value for all, or one each."""
    starts = config.schedule[0] if config.schedule else spread_over(config.search, config)
    return {name: value for name, value in starts.items() if name.startswith(SHAPING)}


def shaped_terms(config: Config) -> list[str]:
    """The names of the reward weights that the run sets."""
    return [name.removeprefix(SHAPING) for name in first_shaping(config)]


def spread_over(ranges: Space, config: Config) -> dict[str, list[float]]:
    """A first value for each member, from each range."""
    generator = generator_at(config.seed, Stream.SELECTION, 0)
    return space.latin_hypercube(dict(sorted(ranges.items())), config.population, generator)
