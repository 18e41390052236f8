"""Each algorithm's settings. A `PerMember` setting takes one value for all members, or one for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from corral.config import values
from corral.config.settings import Settings, setting

PerMember = float | tuple[float, ...]


def tunable(default: float | None, parse: values.Parser, explanation: str) -> Any:
    """A setting that changes no shape, so that members may differ in it."""
    return setting(default, values.per_member(parse), explanation, many=True, item=parse)


def _between(low: float, high: float, scale: str = "linear") -> dict[str, Any]:
    return {"low": low, "high": high, "scale": scale}


def _hidden(*default: int) -> Any:
    sizes = values.listed(values.whole(1, 1 << 16), commas=True)
    return setting(default, sizes, "Widths of the hidden layers of each network.", many=True)


def _activation(default: str) -> Any:
    return setting(default, values.choice("tanh", "relu"), "tanh or relu.")


def _normalise_observations(default: bool) -> Any:
    return setting(default, values.switch, "Scale observations by their running mean and deviation.")


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(Settings):
    default_num_envs: ClassVar[int]
    default_search: ClassVar[Mapping[str, Any]] = {"gamma": _between(0.95, 0.999, "one-minus-log")}
    image_defaults: ClassVar[Mapping[str, Any]] = {}
    memory_defaults: ClassVar[Mapping[str, Any]] = {}
    """The defaults that differ for a policy with images, or with memory."""
    given: ClassVar[frozenset[str]] = frozenset()
    """The keys that the user wrote. They stay as they are even where they repeat the usual default."""

    gamma: PerMember = tunable(0.99, values.fraction, "Discount.")
    normalise_observations: bool = _normalise_observations(True)

    def tunables(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.metadata["item"]}

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        settings = super().from_mapping(values)
        object.__setattr__(settings, "given", frozenset(key.replace("-", "_") for key in values))
        return settings

    def suited_to(self, images: bool, memory: bool) -> Self:
        """These settings with the defaults for such a policy. The result takes no further defaults."""
        defaults = {**(self.image_defaults if images else {}), **(self.memory_defaults if memory else {})}
        return self.with_values({key: defaults[key] for key in defaults.keys() - self.chosen().keys()})

    def chosen(self) -> dict[str, Any]:
        """The settings that were not left at their defaults."""
        usual = vars(type(self)())
        return {
            key: getattr(self, key) for key in usual if key in self.given or getattr(self, key) != usual[key]
        }

    def with_values(self, changes: Mapping[str, Any]) -> Self:
        changed = replace(self, **changes)
        object.__setattr__(changed, "given", self.given | changes.keys())
        return changed


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(AlgorithmConfig):
    default_num_envs: ClassVar[int] = 16
    default_search: ClassVar[Mapping[str, Any]] = {
        **AlgorithmConfig.default_search,
        "learning_rate": _between(3e-5, 3e-3, "log"),
        "gae_lambda": _between(0.8, 0.99, "one-minus-log"),
        "entropy_weight": _between(1e-5, 2e-2, "log"),
    }

    learning_rate: PerMember = tunable(3e-4, values.number(0), "Adam's step size at the start.")
    gae_lambda: PerMember = tunable(0.95, values.fraction, "Decay of the advantage estimate.")
    value_weight: PerMember = tunable(0.5, values.number(0), "Weight of the critic's squared error.")
    entropy_weight: PerMember = tunable(0.0, values.number(0), "Weight of the entropy bonus.")
    max_gradient_norm: PerMember = tunable(0.5, values.positive, "A member's gradient is clipped to this.")
    fragment_steps: int = setting(128, values.whole(1), "Steps that each env takes between updates.")
    learning_rate_schedule: str = setting(
        "linear",
        values.choice("linear", "constant"),
        "linear lowers the learning rate to 0; constant keeps it.",
    )
    hidden: tuple[int, ...] = _hidden(64, 64)
    activation: str = _activation("tanh")
    normalise_rewards: bool = setting(True, values.switch, "Scale rewards by the deviation of the return.")


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnPolicyConfig):
    prefix: ClassVar[str] = "ppo."
    default_search: ClassVar[Mapping[str, Any]] = {
        **OnPolicyConfig.default_search,
        "clip": _between(0.1, 0.4),
    }
    image_defaults: ClassVar[Mapping[str, Any]] = {"epochs": 4, "minibatch": 256, "entropy_weight": 0.01}
    memory_defaults: ClassVar[Mapping[str, Any]] = {"minibatch": 256}

    clip: PerMember = tunable(0.2, values.positive, "How far the probability ratio may move from 1.")
    epochs: PerMember = tunable(10, values.whole(1, 1000), "Passes over each fragment.")
    minibatch: int = setting(64, values.whole(1), "Samples per gradient step.")
    sequence_steps: int = setting(16, values.whole(1), "With memory: how many steps gradients reach back.")


@dataclass(frozen=True, kw_only=True)
class APPOConfig(PPOConfig):
    prefix: ClassVar[str] = "appo."


@dataclass(frozen=True, kw_only=True)
class A3CConfig(OnPolicyConfig):
    prefix: ClassVar[str] = "a3c."
    image_defaults: ClassVar[Mapping[str, Any]] = {"learning_rate": 3e-4, "entropy_weight": 0.01}
    memory_defaults: ClassVar[Mapping[str, Any]] = {"fragment_steps": 20}

    learning_rate: PerMember = tunable(7e-4, values.number(0), "RMSProp's step size at the start.")
    gae_lambda: PerMember = tunable(
        1.0, values.fraction, "Decay of the advantage estimate. 1 gives n-step returns."
    )
    entropy_weight: PerMember = tunable(0.001, values.number(0), "Weight of the entropy bonus.")
    fragment_steps: int = setting(
        5, values.whole(1), "Steps that each env of an actor takes between its updates."
    )


@dataclass(frozen=True, kw_only=True)
class SACConfig(AlgorithmConfig):
    prefix: ClassVar[str] = "sac."
    default_num_envs: ClassVar[int] = 1
    default_search: ClassVar[Mapping[str, Any]] = {
        **AlgorithmConfig.default_search,
        "actor_learning_rate": _between(3e-5, 3e-3, "log"),
        "critic_learning_rate": _between(1e-4, 3e-3, "log"),
        "tau": _between(1e-3, 5e-2, "log"),
        "target_entropy": _between(-2, -0.25),
    }
    image_defaults: ClassVar[Mapping[str, Any]] = {
        "replay_steps": 100_000,
        "batch": 128,
        "critic_learning_rate": 3e-4,
    }

    actor_learning_rate: PerMember = tunable(3e-4, values.number(0), "Adam's step size for the actor.")
    critic_learning_rate: PerMember = tunable(1e-3, values.number(0), "For the critics and the temperature.")
    tau: PerMember = tunable(0.005, values.number(0, 1, above=True), "How far targets move in an update.")
    reward_scale: PerMember = tunable(1.0, values.positive, "Rewards are multiplied by this for learning.")
    target_entropy: PerMember = tunable(
        -1.0, values.number(-math.inf), "Target entropy per action dimension."
    )
    batch: int = setting(256, values.whole(1, 1 << 20), "Samples per update.")
    replay_steps: int = setting(1_000_000, values.whole(1), "Transitions kept per member.")
    warm_up_steps: int = setting(5000, values.whole(0), "Steps with random actions before the first update.")
    updates_per_step: float | None = setting(
        None,
        values.positive,
        "Updates per transition of a member. Default: 1, or 8 / num_envs if that is less.",
    )
    fragment_steps: int | None = setting(
        None, values.whole(1), "Steps that each env takes between rounds of updates. Default: 32 / num_envs."
    )
    hidden: tuple[int, ...] = _hidden(256, 256)
    activation: str = _activation("relu")
    normalise_observations: bool = _normalise_observations(False)
