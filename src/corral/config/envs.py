"""What a run's workers build, from the settings that name its envs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from corral.config import values
from corral.config.population import PopulationConfig
from corral.config.simulators import SimulatorConfig
from corral.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class EnvsConfig(PopulationConfig, SimulatorConfig):
    def __post_init__(self) -> None:
        if _is_one_table_per_member(self.env_kwargs):
            object.__setattr__(self, "member_env_kwargs", self.env_kwargs)
            object.__setattr__(self, "env_kwargs", {})
        super().__post_init__()

    @property
    def env_id(self) -> str:
        """The first env's name without its module. Empty for a factory."""
        return self.first_env.rpartition(":")[2] if isinstance(self.first_env, str) else ""

    @property
    def is_atari(self) -> bool:
        return self.env_id.startswith("ALE/")

    @property
    def simulators(self) -> Self:
        """What the workers build. Atari and MiniGrid get their preprocessing, unless wrappers are given."""
        adapters = f"{'corral_host' if self.python else 'corral'}.host.simulators"
        if self.env_id.startswith("MiniGrid-") and not self.wrappers:
            return replace(self, wrappers=(f"{adapters}.minigrid:preprocess",))
        if not self.is_atari or self.wrappers or self.env_kwargs.get("obs_type") == "ram":
            return self
        if self.env_kwargs.get("frameskip", 1) != 1:
            raise ConfigError(
                "Atari's standard preprocessing skips frames by itself. Leave frameskip out, or give wrappers."
            )
        wrapper = f"{adapters}.atari:preprocess"
        return replace(self, env_kwargs={**self.env_kwargs, "frameskip": 1}, wrappers=(wrapper,))

    @property
    def for_evaluation(self) -> Self:
        """These settings with the workers on this machine.

        Evaluation takes one step at a time, and should not queue for a cluster.
        """
        if self.backend != "ray":
            return self
        return replace(self, backend="process", workers=None, gpus=(), gpu_share=None)


def with_member_kwargs_apart(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """`env_kwargs` with one table for each member is another way to write `member_env_kwargs`."""
    if not _is_one_table_per_member(settings.get("env_kwargs")):
        return settings
    return {("member_env_kwargs" if key == "env_kwargs" else key): value for key, value in settings.items()}


def _is_one_table_per_member(env_kwargs: Any) -> bool:
    return values.is_sequence(env_kwargs) and len(env_kwargs) > 0 and all(map(values.is_table, env_kwargs))
