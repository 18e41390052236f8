"""From the settings that the user gave to those that a run uses, with every default decided."""

import dataclasses
import warnings

from corral.algorithms.config import Config
from corral.errors import CorralWarning
from corral.pbt import search
from corral.pool.supervisor import Pool
from corral.training.assumptions import shows_pictures
from corral.training.batched_defaults import with_batched_defaults


def resolve(config: Config, pool: Pool) -> Config:
    """The config for the simulators in this pool. Resolving it again changes nothing."""
    if pool.description["batched"]:
        config = _for_batched(config, pool)
    config = search.resolved(config)

    has_pictures = shows_pictures(config, pool.description["observation_space"])
    encoder = config.encoder
    if encoder == "auto":
        encoder = "cnn" if has_pictures else "flat"
    settings = config.algorithm.suited_to(
        images=has_pictures and encoder != "flat", memory=config.memory != "none"
    )
    return dataclasses.replace(config.with_algorithm(settings.spelt_out()), encoder=encoder)


def _for_batched(config: Config, pool: Pool) -> Config:
    config.record.check_batched()
    built = pool.description.get("rows", 0)
    used = pool.rows[0].stop
    if built > used:
        warnings.warn(
            f"The simulator has {built:,} envs, of which only {used:,} are used. Raise population or num_envs, "
            "or give its factory a num_envs parameter.",
            CorralWarning,
            stacklevel=2,
        )
    return with_batched_defaults(config, pool.description)
