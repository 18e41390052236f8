"""The columns of SAC's tables [P, columns], in the order that the kernel has them."""

from typing import Any, NamedTuple


class Settings(NamedTuple):
    actor_rate: Any
    critic_rate: Any
    temperature_rate: Any
    gamma: Any
    tau: Any
    reward_scale: Any
    target_entropy: Any
    """Of all action dimensions together."""


class Totals(NamedTuple):
    """Sums over the updates."""

    critic_loss: Any
    actor_loss: Any
    entropy: Any
    value: Any
    extra_loss: Any
