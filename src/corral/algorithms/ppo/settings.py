"""The settings of PPO and APPO."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from corral.algorithms.own.settings import sequence_steps
from corral.config import values
from corral.config.adam import AdamConfig
from corral.config.algorithms import (
    MOST_EPOCHS,
    ActorCriticConfig,
    PerMember,
    between,
    critic_warm_up_steps,
    tunable,
)
from corral.config.settings import setting

ADAM_EPSILONS = {"standard": 1e-5, "rsl_rl": 1e-8}
"""By `variant`."""
BY_KL = ("guarded", "adaptive")
"""The schedules that go by `desired_kl`."""
LOWEST_ADAPTED_RATE = 1e-5
_WARM_UP_UPDATES = 10
_FEW_ACTIONS, _MANY_ACTIONS = 3, 6


@dataclass(frozen=True, kw_only=True)
class PPOConfig(ActorCriticConfig, AdamConfig):
    prefix: ClassVar[str] = "ppo."
    default_search: ClassVar[Mapping[str, Any]] = {
        **ActorCriticConfig.default_search,
        "clip": between(0.1, 0.4),
    }
    image_defaults: ClassVar[Mapping[str, Any]] = {"epochs": 4, "minibatch": 256, "entropy_weight": 0.01}
    memory_defaults: ClassVar[Mapping[str, Any]] = {"minibatch": 256}
    game_defaults: ClassVar[Mapping[str, Any]] = {
        "epochs": 4,
        "minibatch": 256,
        "learning_rate": 1e-3,
        "entropy_weight": 0.01,
        "gamma": 0.95,  # Over a longer horizon, what the teammates do drowns an agent's own part.
    }
    self_play_defaults: ClassVar[Mapping[str, Any]] = {"entropy_weight": 0.2, "gamma": 0.99}
    self_play_search: ClassVar[Mapping[str, Any]] = {
        "entropy_weight": between(0.05, 0.3, "log"),
        "learning_rate": between(2e-4, 3e-3, "log"),
    }
    continuous_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate_schedule": "guarded"}
    horizon_defaults: ClassVar[Mapping[str, Any]] = {"horizon_growth": 2.0}
    symmetry_defaults: ClassVar[Mapping[str, Any]] = {"mirror_weight": 1.0}
    task_section: ClassVar[str] = "ppo"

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
    mirror_weight: PerMember | None = tunable(
        None, values.number(0), "With symmetry, the weight of the mirror loss. Default: 1."
    )
    minibatch: int = setting(64, values.whole(1), "Samples per gradient step.")
    minibatches: int | None = setting(
        None, values.whole(1), "Gradient steps per epoch. If set, it decides the size of a minibatch."
    )
    learning_rate_schedule: str = setting(
        "linear",
        values.choice("linear", "guarded", "constant", "adaptive"),
        "linear lowers the learning rate to 0; guarded does too, but also limits the KL and keeps some noise in a "
        "long run; constant keeps it; adaptive holds the KL near desired_kl. With continuous actions: guarded.",
    )
    desired_kl: float = setting(
        0.01, values.positive, "The KL that the guarded and adaptive schedules go by."
    )
    horizon_growth: float = setting(
        1.0,
        values.number(1, 1000),
        "After a million steps, 1 / (1 - gamma) grows with the steps, up to this many times. "
        "With continuous actions: 2, unless gamma is given or searched.",
    )
    sequence_steps: int = sequence_steps()
    critic_warm_up_steps: int = critic_warm_up_steps()
    variant: str = setting(
        "standard",
        values.choice("standard", "rsl_rl"),
        "rsl_rl makes that library's update: its clipping of gradients, KL, normaliser and time limits.",
    )
    deviation_type: str = setting(
        "log",
        values.choice("log", "scalar"),
        "What Adam moves: the log of the actions' deviations, or with scalar the deviations themselves.",
    )

    @property
    def follows_rsl_rl(self) -> bool:
        return self.variant == "rsl_rl"

    def without_effect(self, discrete: bool) -> dict[str, str]:
        idle = super().without_effect(discrete)
        if self.desired_kl != PPOConfig().desired_kl and self.learning_rate_schedule not in BY_KL:
            idle["desired_kl"] = "learning_rate_schedule is not adaptive or guarded"
        return idle

    def overridden(self) -> dict[str, str]:
        is_adaptive = self.learning_rate_schedule == "adaptive"
        return {"learning_rate": "learning_rate_schedule"} if is_adaptive else {}

    def for_many_rows(self, envs: int) -> dict[str, Any]:
        adaptive = {"learning_rate": 1e-3, "learning_rate_schedule": "adaptive"}
        return adaptive | {"fragment_steps": 16, "epochs": 4, "minibatches": 8}

    def for_bounded_actions(self, count: int) -> dict[str, Any]:
        """From the usual values for few actions to a legged robot's for many, by equal factors for each action.

        The more actions, the less noise each needs, and the noisier is the gradient.
        """
        share = min((count - _FEW_ACTIONS) / (_MANY_ACTIONS - _FEW_ACTIONS), 1)
        values = {
            "initial_deviation": round(0.35**share, 2),
            "minibatch": 16 * round(4 * 4**share),
            "gae_lambda": round(1 - 0.05 * 2**share, 3),
        }
        return values if share > 0 else {}

    def for_student(self, envs: int) -> dict[str, Any]:
        """A student's deviation is small, so the usual update would move it far, unless the rate follows the KL."""
        warm_up = {"critic_warm_up_steps": _WARM_UP_UPDATES * envs * self.fragment_steps}
        is_adaptive = self.learning_rate_schedule == "adaptive"
        return warm_up if is_adaptive else warm_up | {"learning_rate": 1e-4, "epochs": 4}

    def fitting(self, defaults: Mapping[str, Any], envs: int, memory: bool) -> dict[str, Any]:
        chosen, kept = self.chosen(), super().fitting(defaults, envs, memory)
        if "minibatch" in chosen:
            kept.pop("minibatches", None)
        fragment_steps = kept.get("fragment_steps", self.fragment_steps)
        is_uneven = fragment_steps % kept.get("sequence_steps", self.sequence_steps)
        if memory and is_uneven and kept.keys() & {"fragment_steps", "sequence_steps"}:
            if "sequence_steps" in chosen:
                del kept["fragment_steps"]
            else:
                kept["sequence_steps"] = fragment_steps

        merged = self.with_values(kept)
        samples = envs * merged.fragment_steps
        sequences = (
            math.ceil(samples / min(merged.sequence_steps, merged.fragment_steps)) if memory else samples
        )
        if "minibatches" in kept:
            kept["minibatches"] = next(
                n for n in range(kept["minibatches"], 0, -1) if splits_into(sequences, n)
            )
        minibatches = kept.get("minibatches", merged.minibatches) or math.ceil(samples / merged.minibatch)
        has_no_kl = minibatches == 1 and merged.epochs == 1
        if kept.get("learning_rate_schedule") == "adaptive" and ("learning_rate" in chosen or has_no_kl):
            del kept["learning_rate_schedule"]
        if kept.get("learning_rate_schedule", self.learning_rate_schedule) != "adaptive":
            kept.pop("desired_kl", None)
        return kept


@dataclass(frozen=True, kw_only=True)
class APPOConfig(PPOConfig):
    prefix: ClassVar[str] = "appo."


def splits_into(count: int, parts: int) -> bool:
    """Whether parts of equal size, all but the last, can be that many."""
    return math.ceil(count / math.ceil(count / parts)) == parts
