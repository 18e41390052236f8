"""PPO's losses and its gradient step in torch. B is the size of a minibatch."""

from collections.abc import Collection

import torch
from torch import Tensor

from corral.algorithms.ppo.columns import Settings, Totals
from corral.learning.gradients import gradient_of
from corral.learning.networks import ActorCriticNetworks
from corral.learning.on_policy import Samples
from corral.learning.optimisers import Trainable, adam, clip_norm
from corral.learning.shards import ProcessGroup
from corral.policy.torch.networks import Tensors

_ADAM_EPSILON = 1e-5
_LARGEST_LOG_RATIO = 88
"""Its exponential still fits float32."""
_RATE_FACTOR = 1.5
_LOWEST_RATE = 1e-5
_HIGHEST_RATE = 1e-2


def clipped_objective(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """[P, B] the clipped surrogate (Schulman et al. 2017, eq. 7), with one radius per member."""
    radius = clip[:, None]
    return torch.minimum(ratio * advantage, ratio.clamp(1 - radius, 1 + radius) * advantage)


def clipped_value_error(value: Tensor, before: Tensor, target: Tensor, clip: Tensor) -> Tensor:
    """[P, B] the squared error, which stops falling once the value is `clip` [P] away from what it was before."""
    radius = clip[:, None]
    nearest = (before + (value - before).clamp(-radius, radius)).detach()
    is_clipped = ((value - before).abs() > radius) & ((nearest - target).abs() > (value - target).abs())
    return (torch.where(is_clipped, nearest, value) - target) ** 2


def adapted_rate(rate: Tensor, kl: Tensor, desired_kl: Tensor) -> Tensor:
    """[P] lower if the KL is over twice the desired one, and higher if it is under half. A rate of 0 stays."""
    lower = torch.minimum(rate, (rate / _RATE_FACTOR).clamp(min=_LOWEST_RATE))
    higher = torch.maximum(rate, (rate * _RATE_FACTOR).clamp(max=_HIGHEST_RATE))
    return torch.where(kl > 2 * desired_kl, lower, torch.where(kl < desired_kl / 2, higher, rate))


def loss(
    parameters: Tensor, networks: ActorCriticNetworks, batch: Tensors, clips_value: bool
) -> tuple[Tensor, Totals]:
    """The sum of the members' losses, so that no gradient depends on the population's size, and metrics [P]."""
    samples = Samples(*batch["samples"].unbind(-1))
    settings = Settings(*batch["settings"].unbind(-1))
    predicted = networks(parameters, batch)

    def mean(term: Tensor) -> Tensor:
        return (term * samples.valid).mean(dim=1)

    log_ratio = torch.where(samples.valid > 0, predicted.log_probability - samples.log_probability, 0)
    log_ratio = log_ratio.clamp(max=_LARGEST_LOG_RATIO)
    ratio = log_ratio.exp()
    objective = clipped_objective(ratio, samples.advantage, settings.clip)
    if clips_value:
        value_error = clipped_value_error(predicted.value, samples.value, samples.target, settings.value_clip)
    else:
        value_error = (predicted.value - samples.target) ** 2
    zeros = torch.zeros_like(settings.clip)
    totals = Totals(
        policy_loss=mean(-objective),
        value_loss=mean(value_error),
        entropy=mean(predicted.entropy),
        approximate_kl=mean((ratio - 1 - log_ratio).detach()),
        clip_fraction=mean((ratio - 1).abs() > settings.clip[:, None]),
        gradient_norm=zeros,
        extra_loss=zeros if predicted.extra_loss is None else predicted.extra_loss,
        minibatches=zeros + 1,
    )
    losses = (
        totals.policy_loss
        + settings.value_weight * totals.value_loss
        - settings.entropy_weight * totals.entropy
    )
    return (losses + totals.extra_loss).sum(), totals


def step(
    networks: ActorCriticNetworks,
    process_group: ProcessGroup,
    options: Collection[str],
    state: Tensors,
    batch: Tensors,
) -> tuple[Tensors, Tensor]:
    """One gradient step. `options` are the names of the optional settings that are in use.

    A member stays as it is once it is past its own number of epochs, or its KL has passed the limit.
    """
    settings = Settings(*batch["settings"].unbind(-1))
    gradient, totals = gradient_of(loss, state["parameters"], networks, batch, "value_clip" in options)
    gradient, norm = clip_norm(process_group.mean(gradient), settings.max_gradient_norm)
    kl = process_group.mean(totals.approximate_kl)
    changed = {}
    is_counted = batch["epoch"] < settings.epochs
    takes_step = is_counted
    if "target_kl" in options:
        is_counted = is_counted & ~state["stopped"]
        changed["stopped"] = state["stopped"] | (is_counted & (kl > settings.kl_limit))
        takes_step = is_counted & ~changed["stopped"]
    rate = settings.learning_rate
    if "desired_kl" in options:
        adapted = adapted_rate(state["adapted_rate"], kl, settings.desired_kl)
        adapts = takes_step & ~batch["is_first"]  # The first minibatch's KL is 0, whatever the rate.
        rate = changed["adapted_rate"] = torch.where(adapts, adapted, state["adapted_rate"])

    changed["optimiser_steps"] = state["optimiser_steps"] + takes_step
    before = Trainable(state["parameters"], state["first_moments"], state["second_moments"])
    after = adam(before, gradient, changed["optimiser_steps"], rate, _ADAM_EPSILON)
    for name, old, new in zip(Trainable._fields, before, after, strict=True):
        changed[name] = torch.where(takes_step[:, None], new, old)
    return changed, torch.stack(list(totals._replace(gradient_norm=norm)), dim=1) * is_counted[:, None]
