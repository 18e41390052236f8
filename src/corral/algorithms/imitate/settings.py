"""The settings of imitation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from corral.algorithms.own.settings import FromFragmentsConfig
from corral.config import values
from corral.config.algorithms import (
    MOST_EPOCHS,
    PerMember,
    activation,
    between,
    critic_ignores,
    critic_widths,
    initial_weights,
    tunable,
    widths,
)
from corral.config.settings import setting

_DEVIATION = 0.15


@dataclass(frozen=True, kw_only=True)
class ImitateConfig(FromFragmentsConfig):
    """The networks have PPO's defaults, and those of a task's PPO. The discounts and the rewards are for the critic."""

    prefix: ClassVar[str] = "imitate."
    default_search: ClassVar[Mapping[str, Any]] = {"learning_rate": between(3e-4, 1e-2, "log")}
    takes_demonstrations: ClassVar[bool] = True
    image_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 1e-3}
    memory_defaults: ClassVar[Mapping[str, Any]] = {"minibatch": 256}
    task_section: ClassVar[str] = "ppo"
    task_settings: ClassVar[frozenset[str] | None] = frozenset(
        {
            "hidden",
            "critic_hidden",
            "critic_ignores",
            "activation",
            "initial_weights",
            "normalise_observations",
        }
        | {"fragment_steps", "gamma", "gae_lambda", "normalise_rewards"}
    )

    learning_rate: PerMember = tunable(3e-3, values.number(0), "Adam's step size at the start.")
    fragment_steps: int = setting(32, values.whole(1), "Steps that each env takes between updates.")
    epochs: int = setting(4, values.whole(1, MOST_EPOCHS), "Passes over each fragment.")
    minibatch: int = setting(64, values.whole(1), "Samples per gradient step.")
    hidden: tuple[int, ...] = widths(64, 64)
    critic_hidden: tuple[int, ...] | None = critic_widths()
    critic_ignores: tuple[str, ...] = critic_ignores()
    activation: str = activation("tanh")
    initial_weights: str = initial_weights()
    initial_deviation: float = setting(
        _DEVIATION,
        values.positive,
        "The deviation of continuous actions, whose bounds are at -1 and 1. The student keeps it, and hands it on.",
    )

    def without_effect(self, discrete: bool) -> dict[str, str]:
        is_idle = discrete and self.initial_deviation != _DEVIATION
        return {"initial_deviation": "the actions are discrete"} if is_idle else {}

    def for_many_rows(self, envs: int) -> dict[str, Any]:
        return super().for_many_rows(envs) | {"learning_rate": 1e-3}

    def fitting(self, defaults: Mapping[str, Any], envs: int, memory: bool) -> dict[str, Any]:
        kept = super().fitting(defaults, envs, memory)
        if memory and kept.get("fragment_steps", 0) % self.sequence_steps:
            if "sequence_steps" in self.chosen():
                del kept["fragment_steps"]
            else:
                kept["sequence_steps"] = kept["fragment_steps"]
        return kept
