"""PPO's losses and its gradient step in torch. B is the size of a minibatch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from corral.learning.networks import ActorCritic
from corral.learning.optimisers import Tensors, adam, clip_norm


def clipped_objective(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """[P, B] the clipped surrogate (Schulman et al. 2017, eq. 7), with one radius per member."""
    radius = clip[:, None]
    return torch.minimum(ratio * advantage, ratio.clamp(1 - radius, 1 + radius) * advantage)


def loss(parameters: Tensor, networks: ActorCritic, batch: Tensors) -> tuple[Tensor, Tensor]:
    """The sum of the members' losses, so that no gradient depends on the population's size, and metrics."""
    before, advantage, target, valid = batch["samples"].unbind(-1)
    _, clip, value_weight, entropy_weight, _, _ = batch["settings"].unbind(-1)
    log_probability, entropy, value = networks(parameters, batch)
    # exp(88) still fits float32.
    log_ratio = torch.where(valid > 0, log_probability - before, 0).clamp(max=88)
    ratio = log_ratio.exp()
    terms = (
        -clipped_objective(ratio, advantage, clip),
        (value - target) ** 2,
        entropy,
        (ratio - 1 - log_ratio).detach(),
        (ratio - 1).abs() > clip[:, None],
    )
    means = [(term * valid).mean(dim=1) for term in terms]
    return (means[0] + value_weight * means[1] - entropy_weight * means[2]).sum(), torch.stack(means, dim=1)


def step(networks: ActorCritic, state: Tensors, batch: Tensors) -> tuple[Tensors, Tensor]:
    """One gradient step. A member that is past its own number of epochs stays as it is."""
    rate, _, _, _, limit, epochs = batch["settings"].unbind(-1)
    gradient, metrics = torch.func.grad(loss, has_aux=True)(state["parameters"], networks, batch)
    gradient, norm = clip_norm(gradient, limit)
    active, names = batch["epoch"] < epochs, ("parameters", "first_moments", "second_moments")
    count = state["optimiser_steps"] + active
    stepped = adam(state[names[0]], state[names[1]], state[names[2]], gradient, count, rate, 1e-5)
    changed = {
        name: torch.where(active[:, None], new, state[name]) for name, new in zip(names, stepped, strict=True)
    }
    return {**changed, "optimiser_steps": count}, torch.cat([metrics, norm[:, None]], dim=1) * active[:, None]


def minibatches(tables: Tensors, order: Tensor, settings: Tensor, size: int) -> Iterator[Tensors]:
    """The batches of `step`, from tables [P, n, ...] that stay on their device, in `order` [P, epochs, n]."""
    firsts = torch.arange(len(order), device=order.device)[:, None] * order.shape[2]
    for epoch in torch.arange(order.shape[1], device=order.device).split(1):
        for indices in order[:, epoch][:, 0].split(size, dim=1):
            rows = (
                firsts + indices
            ).flatten()  # `index_select` copies whole rows, and plain indexing values.
            batch = {name: one.flatten(0, 1).index_select(0, rows) for name, one in tables.items()}
            batch = {name: one.unflatten(0, indices.shape) for name, one in batch.items()}
            yield {**batch, "settings": settings, "epoch": epoch}
