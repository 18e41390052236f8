"""The settings of PPO and APPO."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from corral.config import values
from corral.config.algorithms import MOST_EPOCHS, ActorCriticConfig, PerMember, between, tunable
from corral.config.settings import setting


@dataclass(frozen=True, kw_only=True)
class PPOConfig(ActorCriticConfig):
    prefix: ClassVar[str] = "ppo."
    default_search: ClassVar[Mapping[str, Any]] = {
        **ActorCriticConfig.default_search,
        "clip": between(0.1, 0.4),
    }
    image_defaults: ClassVar[Mapping[str, Any]] = {"epochs": 4, "minibatch": 256, "entropy_weight": 0.01}
    memory_defaults: ClassVar[Mapping[str, Any]] = {"minibatch": 256}

    clip: PerMember = tunable(0.2, values.positive, "How far the probability ratio may move from 1.")
    value_clip: PerMember | None = tunable(
        None,
        values.positive,
        "How far the critic is rewarded for moving in one update. Default: any distance.",
    )
    epochs: PerMember = tunable(10, values.whole(1, MOST_EPOCHS), "Passes over each fragment.")
    target_kl: PerMember | None = tunable(
        None, values.positive, "End an update once a minibatch's KL passes 1.5 times this. Default: never."
    )
    minibatch: int = setting(64, values.whole(1), "Samples per gradient step.")
    minibatches: int | None = setting(
        None, values.whole(1), "Gradient steps per epoch. If set, it decides the size of a minibatch."
    )
    learning_rate_schedule: str = setting(
        "linear",
        values.choice("linear", "constant", "adaptive"),
        "linear lowers the learning rate to 0; constant keeps it; adaptive holds the KL near desired_kl.",
    )
    desired_kl: float = setting(0.01, values.positive, "The KL that the adaptive schedule aims at.")
    sequence_steps: int = setting(16, values.whole(1), "With memory: how many steps gradients reach back.")


@dataclass(frozen=True, kw_only=True)
class APPOConfig(PPOConfig):
    prefix: ClassVar[str] = "appo."
