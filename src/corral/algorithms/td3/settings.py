"""TD3's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from corral.algorithms.own.settings import FromReplayConfig
from corral.config import values
from corral.config.algorithms import PerMember, between, policy_delay, tunable, widths


@dataclass(frozen=True, kw_only=True)
class TD3Config(FromReplayConfig):
    prefix: ClassVar[str] = "td3."
    default_search: ClassVar[Mapping[str, Any]] = {
        **FromReplayConfig.default_search,
        "tau": between(1e-3, 5e-2, "log"),
        "exploration_noise": between(0.05, 0.4),
    }

    learning_rate: PerMember = tunable(1e-3, values.number(0), "Adam's step size.")
    tau: PerMember = tunable(
        0.005, values.number(0, 1, above=True), "How far targets move with the actor's update."
    )
    exploration_noise: PerMember = tunable(
        0.1, values.number(0), "Deviation of the noise on actions in training."
    )
    target_noise: PerMember = tunable(0.2, values.number(0), "Deviation of the noise on the target's action.")
    target_noise_clip: PerMember = tunable(0.5, values.number(0), "That noise is clipped to this.")
    policy_delay: int = policy_delay(2)
    hidden: tuple[int, ...] = widths(256, 256)
