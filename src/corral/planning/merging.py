"""Puts the layers of defaults under what the user chose, and then settles what one setting asks of another."""

from collections.abc import Mapping, Sequence
from typing import Any

from corral.algorithms.config import Config
from corral.config.networks import CNN_CHANNELS
from corral.config.search import SHAPING, contains
from corral.pbt import search
from corral.planning.encoders import automatic_encoder
from corral.planning.layers import Layer, for_preset
from corral.pool.task import Task

GIVEN = "given"
USUAL = "the usual default"
STORED = "stored with the run"
SEARCHED = "spread over the search"
Causes = dict[str, str]
"""Why each setting has its value, by its full key."""


def given_causes(config: Config) -> Causes:
    """Before any layer: each setting was given, or has its usual value."""
    algorithm = config.algorithm
    usual = [key for key in Config.fields_by_key() if "." not in key] + [*algorithm.fields_by_key()]
    causes = dict.fromkeys(usual, USUAL)
    causes |= {algorithm.prefix + name: f"the default of {config.record.title}" for name in algorithm.authors}
    if config.preset:
        causes["num_envs"] = for_preset(config)
    return causes | dict.fromkeys(_choices(config), GIVEN)


def with_policy_layers(config: Config, layers: Sequence[Layer]) -> tuple[Config, Causes]:
    chosen = _choices(config)
    deciding = {key: layer for layer in layers for key in layer.values if key not in chosen}
    values = {key: layer.values[key] for key, layer in deciding.items()}
    readings = {key.partition(".")[2]: values.pop(key) for key in deciding if key.startswith("read_as.")}
    config = config.with_values(values | {"read_as": readings | dict(config.read_as)})
    return config, {key: layer.cause for key, layer in deciding.items()}


def with_encoder(config: Config, task: Task) -> tuple[Config, Causes]:
    """With the encoder that `auto` stands for, and its channels."""
    encoder = automatic_encoder(config, task) if config.encoder == "auto" else config.encoder
    values: dict[str, Any] = {"encoder": encoder} if encoder != config.encoder else {}
    if config.channels is None and isinstance(encoder, str) and encoder in CNN_CHANNELS:
        values["channels"] = CNN_CHANNELS[encoder]
    return config.with_values(values), dict.fromkeys(values, "by the observation")


def with_algorithm_layers(config: Config, layers: Sequence[Layer]) -> tuple[Config, Causes]:
    """With the algorithm's defaults, the search, and each member's first settings."""
    algorithm = config.algorithm
    deciding = {name: layer for layer in layers for name in layer.values}
    defaults = _fitting(config, {name: layer.values[name] for name, layer in deciding.items()})
    if config.hindsight and algorithm.normalise_observations is None:  # Even if it was given as None.
        defaults["normalise_observations"] = True
    if config.has_symmetry:  # Likewise.
        unset = [name for name in algorithm.symmetry_defaults if getattr(algorithm, name) is None]
        defaults = {name: deciding[name].values[name] for name in unset} | defaults
    settings = algorithm.with_values(defaults)
    # What a default does by itself, PBT does not search, unless the user asks for that.
    overridden = settings.overridden().keys() - config.search.keys()
    space = {name: bounds for name, bounds in config.search_space.items() if name not in overridden}
    first = {name: defaults[name] for name in defaults if name in deciding and deciding[name].starts_search}
    if config.preset and config.population > 1:  # Groups of one would all start alike.
        first = settings.tunables()
    starts = _starts(config, space, first | algorithm.chosen())

    causes = {name: deciding[name].cause if name in deciding else "to fit the fragment" for name in defaults}
    causes |= {name: SEARCHED for name in starts if name not in algorithm.chosen()}
    rounds = search.round_steps(config) if config.pbt else None
    steps = config.steps if config.minutes else config.step_limit
    config = config.with_values({"search": space, "steps": steps, "pbt_steps": rounds})
    config = config.with_algorithm(settings.with_values(starts).spelt_out())
    return config, {algorithm.prefix + name: cause for name, cause in causes.items()}


def _choices(config: Config) -> set[str]:
    """The full keys of the settings that the user chose. Outside an algorithm's, None or {} leaves it to Corral."""
    algorithm = config.algorithm
    keys = {name for name, value in config.chosen().items() if value not in (None, {})} - {"read_as"}
    if "start_timeout_s" not in config.given:  # Its default follows from the env's name, so is never usual.
        keys.discard("start_timeout_s")
    keys |= {f"read_as.{name}" for name in config.read_as}
    return keys | {algorithm.prefix + name for name in algorithm.chosen()}


def _fitting(config: Config, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the defaults that go with the user's values, search and schedule."""
    algorithm, envs, has_memory = config.algorithm, config.envs_per_member, config.memory != "none"
    overridden = algorithm.with_values(algorithm.fitting(defaults, envs, has_memory)).overridden()
    in_the_way = [overrider for name, overrider in overridden.items() if name in config.varied]
    kept = {name: value for name, value in defaults.items() if name not in in_the_way}
    return algorithm.fitting(kept, envs, has_memory)


def _starts(config: Config, space: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """Each member's first value of what is searched. The first member takes those of `first` that are in range."""
    starts: dict[str, Any] = {}
    for name, spread in search.spread_over(space, config).items():
        if name.startswith(SHAPING):
            continue
        if isinstance(first.get(name), tuple):
            starts[name] = first[name]
        elif name in first and contains(space[name], first[name]):
            starts[name] = [first[name], *spread[1:]]
        else:
            starts[name] = spread
    return starts
