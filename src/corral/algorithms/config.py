"""`Config`: everything that defines a training run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from corral.algorithms.record import AlgorithmRecord
from corral.algorithms.registry import ALGORITHMS, Sections, record_of
from corral.config import values
from corral.config.algorithms import AlgorithmConfig
from corral.config.run import RunSettings
from corral.config.settings import setting
from corral.errors import ConfigError

OWN_SECTION = "algo_settings"


def _algorithm(value: Any) -> Any:
    if isinstance(value, type) or (isinstance(value, str) and (value in ALGORITHMS or ":" in value)):
        return value
    raise ValueError(f"one of {', '.join(ALGORITHMS)}, or a subclass of corral.Algorithm, as module:Name")


@dataclass(frozen=True, kw_only=True)
class Config(Sections, RunSettings):
    """The keywords are the flags of `corral train`. An algorithm's settings go in a dict: `ppo={"clip": 0.1}`."""

    algo: Any = setting(
        "ppo", _algorithm, f"The algorithm: {', '.join(ALGORITHMS)}, or your own as module:Name."
    )
    algo_settings: Mapping[str, Any] = setting(
        {}, values.table, "The settings of your own algorithm, as key=value.", many=True
    )

    @property
    def record(self) -> AlgorithmRecord:
        return record_of(self.algo)

    @property
    def section(self) -> str:
        """The key under which the algorithm's settings are."""
        return self.algo if self.algo in ALGORITHMS else OWN_SECTION

    @property
    def algorithm(self) -> AlgorithmConfig:
        if self.algo in ALGORITHMS:
            return getattr(self, self.algo)
        return self.record.settings.from_mapping(self.algo_settings)

    def with_algorithm(self, settings: AlgorithmConfig) -> Self:
        changed: dict[str, Any] = {self.section: settings if self.algo in ALGORITHMS else settings.chosen()}
        return replace(self, **changed)

    @property
    def needs_torch(self) -> bool:
        return super().needs_torch or not self.record.has_kernel or self.algorithm.needs_torch

    @property
    def needs_own_code(self) -> bool:
        own = (self.actor, self.critic, self.extra_loss)
        return self.algo not in ALGORITHMS or any(code is not None for code in own)

    def _check_algorithm(self) -> None:
        record = self.record
        record.check(self)
        for name in ALGORITHMS:
            if name != self.algo and getattr(self, name).chosen():
                fix = f"Set algo to {name}" if self.algo in ALGORITHMS else f"Give them as {OWN_SECTION}"
                raise ConfigError(
                    f"There are {name} settings, but algo is {self._algo_name}. {fix}, or leave them out."
                )
        if self.algo_settings and self.algo in ALGORITHMS:
            raise ConfigError(f"{OWN_SECTION} is for an algorithm of your own. Give these under {self.algo}.")
        if self.preset and self.preset not in record.settings.presets:
            offered = [
                f"{preset} for {name}" for name, one in ALGORITHMS.items() for preset in one.settings.presets
            ]
            raise ConfigError(
                f"{record.title} has no preset {self.preset!r}. The presets are: {', '.join(offered)}."
            )
        if self.memory != "none" and not record.takes_memory:
            others = _those_that("takes_memory")
            raise ConfigError(
                f"{record.title} has no memory. Set algo to {others}, or stack frames with a wrapper."
            )
        if self.teacher is not None and not record.takes_teacher:
            raise ConfigError(
                f"{record.title} takes no teacher. Set algo to imitate, or start from the agent's weights with init."
            )
        if self.game_settings and not record.takes_games:
            raise ConfigError(
                f"{self.game_settings[0]} is for an env with several agents, which {record.title} cannot train. "
                f"Set algo to {_those_that('takes_games')}."
            )
        given = [name for name in ("actor", "critic", "extra_loss") if getattr(self, name) is not None]
        if given and not record.takes_own_networks:
            raise ConfigError(
                f"{given[0]} applies to {_those_that('takes_own_networks')}. To change {record.title}'s networks or "
                "loss, write a subclass of it."
            )
        if self.engine == "fused" and (
            self.device.startswith("cuda") or self.compile or self.precision == "bf16"
        ):
            raise ConfigError(
                "The fused engine runs on the CPU, without compile or bf16. Set engine to torch."
            )
        if self.engine == "fused" and self.needs_torch:
            raise ConfigError(
                f"The fused engine trains MLPs and memories with {_those_that('has_kernel')}. Images, your own "
                "networks or loss, adam_betas, weight_decay, a limit on TD3's or DQN's gradient, and other "
                "algorithms need torch: leave engine out."
            )

    @property
    def _algo_name(self) -> str:
        return getattr(self.algo, "__name__", self.algo)


def _those_that(ability: str) -> str:
    *others, last = [name for name, record in ALGORITHMS.items() if getattr(record, ability)]
    return f"{', '.join(others)} or {last}"
