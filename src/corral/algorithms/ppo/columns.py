"""The columns of PPO's tables [P, columns], in the order that the kernel has them."""

from typing import Any, NamedTuple


class KernelSettings(NamedTuple):
    learning_rate: Any
    clip: Any
    value_weight: Any
    entropy_weight: Any
    max_gradient_norm: Any
    epochs: Any
    value_clip: Any
    kl_limit: Any
    """A minibatch whose KL passes it ends the update. This and `value_clip` may be infinite."""
    desired_kl: Any
    """0 unless the learning rate follows the KL."""


class KernelTotals(NamedTuple):
    """Sums over an update's minibatches."""

    policy_loss: Any
    value_loss: Any
    entropy: Any
    approximate_kl: Any
    clip_fraction: Any
    gradient_norm: Any
    extra_loss: Any
    minibatches: Any
    """How many were looked at."""
