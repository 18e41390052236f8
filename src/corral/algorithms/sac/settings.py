"""SAC's settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from corral.config import values
from corral.config.algorithms import (
    PerMember,
    ReplayConfig,
    activation,
    between,
    critic_widths,
    tunable,
    widths,
)


@dataclass(frozen=True, kw_only=True)
class SACConfig(ReplayConfig):
    prefix: ClassVar[str] = "sac."
    default_search: ClassVar[Mapping[str, Any]] = {
        **ReplayConfig.default_search,
        "actor_learning_rate": between(3e-5, 3e-3, "log"),
        "critic_learning_rate": between(1e-4, 3e-3, "log"),
        "tau": between(1e-3, 5e-2, "log"),
        "target_entropy": between(-2, -0.25),
    }
    image_defaults: ClassVar[Mapping[str, Any]] = {
        **ReplayConfig.image_defaults,
        "critic_learning_rate": 3e-4,
    }

    actor_learning_rate: PerMember = tunable(3e-4, values.number(0), "Adam's step size for the actor.")
    critic_learning_rate: PerMember = tunable(1e-3, values.number(0), "For the critics and the temperature.")
    tau: PerMember = tunable(0.005, values.number(0, 1, above=True), "How far targets move in an update.")
    reward_scale: PerMember = tunable(1.0, values.positive, "Rewards are multiplied by this for learning.")
    target_entropy: PerMember = tunable(
        -1.0, values.number(-math.inf), "Target entropy per action dimension."
    )
    temperature: PerMember | None = tunable(
        None,
        values.number(0),
        "A fixed weight of the entropy. Default: it is learned, to reach target_entropy.",
    )
    hidden: tuple[int, ...] = widths(256, 256)
    critic_hidden: tuple[int, ...] | None = critic_widths()
    activation: str = activation("relu")
