"""What a batched simulator changes in a run's settings."""

import dataclasses
import warnings

from corral.config.run import Config
from corral.errors import ConfigError, CorralWarning
from corral.pool.supervisor import Pool


def require_suitable(config: Config, batched: bool) -> None:
    if batched and config.algo == "a3c":
        raise ConfigError(
            "A3C's workers each learn on envs of their own, and a batched simulator steps all envs at once. "
            "Set algo to ppo."
        )


def tensor_device(pool: Pool) -> str | None:
    """Where a simulator in this process keeps its tensors. None if it has none, or is in a worker."""
    device = pool.description.get("device") if pool.config.backend == "inline" else None
    return "cuda:0" if device == "cuda" else device


def suited(config: Config, pool: Pool) -> Config:
    """Unless told otherwise, the learner joins a simulator that is on a GPU in this process."""
    require_suitable(config, pool.description["batched"])
    built, used = pool.description.get("rows", 0), pool.rows[0].stop
    if built > used:
        warnings.warn(
            f"The simulator has {built:,} envs, of which only {used:,} are used. Raise population or num_envs, "
            "or give its factory a num_envs parameter.",
            CorralWarning,
            stacklevel=2,
        )
    device = tensor_device(pool) or ""
    follows = device.startswith("cuda") and config.device == "auto" and config.engine != "fused"
    return dataclasses.replace(config, device=device) if follows else config
