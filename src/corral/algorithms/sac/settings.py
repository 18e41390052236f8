"""SAC's settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from corral.algorithms.sac.presets import PRESETS
from corral.config import values
from corral.config.adam import AdamConfig
from corral.config.algorithms import (
    PerMember,
    ReplayConfig,
    activation,
    between,
    critic_warm_up_steps,
    critic_widths,
    policy_delay,
    rate_schedule,
    tunable,
    widths,
)
from corral.config.presets import Preset
from corral.config.settings import setting
from corral.errors import ConfigError

BENDS_PER_ACTION = 16
"""Units of the layer that lets a squashed actor act as a student does."""
_WARM_UP_UPDATES = 5000


@dataclass(frozen=True, kw_only=True)
class SACConfig(ReplayConfig, AdamConfig):
    prefix: ClassVar[str] = "sac."
    default_search: ClassVar[Mapping[str, Any]] = {
        **ReplayConfig.default_search,
        "actor_learning_rate": between(3e-5, 3e-3, "log"),
        "critic_learning_rate": between(1e-4, 3e-3, "log"),
        "tau": between(1e-3, 5e-2, "log"),
        "target_entropy": between(-2, -0.25),
    }
    presets: ClassVar[Mapping[str, Preset]] = PRESETS
    image_defaults: ClassVar[Mapping[str, Any]] = {
        **ReplayConfig.image_defaults,
        "critic_learning_rate": 3e-4,
    }
    demonstration_defaults: ClassVar[Mapping[str, Any]] = {
        "normalise_layers": True,  # It bounds the critics' values for actions that nobody has shown.
        "initial_temperature": 0.1,
        "tau": 0.02,
    }

    actor_learning_rate: PerMember = tunable(3e-4, values.number(0), "Adam's step size for the actor.")
    critic_learning_rate: PerMember = tunable(1e-3, values.number(0), "For the critics and the temperature.")
    learning_rate_schedule: str = rate_schedule("constant")
    tau: PerMember = tunable(0.005, values.number(0, 1, above=True), "How far targets move in an update.")
    reward_scale: PerMember = tunable(1.0, values.positive, "Rewards are multiplied by this for learning.")
    target_entropy: PerMember = tunable(
        -1.0, values.number(-math.inf), "Target entropy per action dimension."
    )
    extra_entropy: float = setting(
        0.0, values.number(0), "Added to target_entropy at the start. It falls to 0 over the run."
    )
    temperature: PerMember | None = tunable(
        None,
        values.number(0),
        "A fixed weight of the entropy. Default: it is learned, to reach target_entropy.",
    )
    initial_temperature: float = setting(1.0, values.positive, "Where a learned temperature starts.")
    most_updates_per_step: float | None = setting(
        None,
        values.positive,
        "Raise updates_per_step up to this, while updates take less time than the wait for the envs. "
        "Such a run does not repeat.",
    )
    noise_steps: int = setting(
        1, values.whole(1, 1024), "The most steps for which a part of the exploration noise stays the same."
    )
    favour_recent_steps: bool = setting(
        False,
        values.switch,
        "Draw half of each batch from the newest quarter of replay, and so on within that.",
    )
    second_critic: str = setting(
        "always",
        values.choice("always", "auto"),
        "always, or auto: only if an episode terminates during the warm-up.",
    )
    policy_delay: int = policy_delay(1)
    critic_warm_up_steps: int = critic_warm_up_steps()
    normalise_rewards: bool = setting(
        False,
        values.switch,
        "Scale rewards so that discounted returns have a deviation of 1 or less, and stay within 5.",
    )
    normalise_layers: bool = setting(False, values.switch, "Layer normalisation before each activation.")
    normalise_weights: bool = setting(
        False, values.switch, "With normalise_layers: keep the weights of hidden layers at one size."
    )
    critic_atoms: int = setting(
        1,
        values.whole(1, 1024),
        "More than 1: critics learn a distribution over this many returns. It needs normalise_rewards.",
    )
    hidden: tuple[int, ...] = widths(256, 256)
    critic_hidden: tuple[int, ...] | None = critic_widths()
    activation: str = activation("relu")

    def fitting(self, defaults: Mapping[str, Any], envs: int, memory: bool) -> dict[str, Any]:
        """A number of updates that the user chose is not raised."""
        kept = super().fitting(defaults, envs, memory)
        if "updates_per_step" in self.chosen():
            kept.pop("most_updates_per_step", None)
        return kept

    def for_student(self, envs: int) -> dict[str, Any]:
        """A student has no critics of this kind. The usual first temperature would blur its actions away."""
        return {
            "critic_warm_up_steps": int(_WARM_UP_UPDATES / self.updates_for_each_step(envs)),
            "critic_hidden": self.critic_hidden or self.hidden,
            "initial_temperature": min(self.initial_temperature, 0.01),
        }

    def student_widths(self, hidden: tuple[int, ...], actions: int) -> tuple[int, ...]:
        return (*hidden, BENDS_PER_ACTION * actions)

    def require_returns_within_atoms(self) -> None:
        """For resolved settings: a categorical critic would clip larger returns in silence."""
        largest_scale = max(values.listed(float)(self.reward_scale))
        if self.critic_atoms > 1 and (largest_scale > 1 or not self.normalise_rewards):
            raise ConfigError(
                f"With {self.prefix}critic_atoms, critics can only tell returns from -5 to 5. "
                f"Turn {self.prefix}normalise_rewards on and keep {self.prefix}reward_scale at 1 or less, "
                f"or set {self.prefix}critic_atoms to 1."
            )
