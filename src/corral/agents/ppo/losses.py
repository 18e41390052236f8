"""PPO's losses and its gradient step in torch. B is the size of a minibatch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from corral.acting.distributions import HALF_LOG_2PI
from corral.acting.layout import Mlp
from corral.agents.adam import Tensors, adam, clip_norm
from corral.agents.networks import run_mlp


def gaussian(mean: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probability [P, B] and entropy [P, 1]. `mean` and `actions` are [P, B, A], and `log_std` [P, A]."""
    log_std = log_std[:, None]
    log_density = -0.5 * ((actions - mean) * (-log_std).exp()) ** 2 - log_std - HALF_LOG_2PI
    return log_density.sum(-1), (log_std + HALF_LOG_2PI + 0.5).sum(-1)


def categorical(logits: Tensor, categories: tuple[int, ...], actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probability and entropy [P, B] of independent choices. `actions` is [P, B, choices]."""
    log_shares = [part.log_softmax(-1) for part in logits.split(list(categories), dim=-1)]
    taken = [part.gather(-1, actions[..., index, None].long()) for index, part in enumerate(log_shares)]
    joined = torch.cat(log_shares, dim=-1)
    return torch.cat(taken, dim=-1).sum(-1), -(joined.exp() * joined).sum(-1)


def clipped_objective(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """[P, B] the clipped surrogate (Schulman et al. 2017, eq. 7), with one radius per member."""
    radius = clip[:, None]
    return torch.minimum(ratio * advantage, ratio.clamp(1 - radius, 1 + radius) * advantage)


def loss(
    parameters: Tensor, actor: Mlp, critic: Mlp, categories: tuple[int, ...], batch: Tensors
) -> tuple[Tensor, Tensor]:
    """The sum of the members' losses, so that no gradient depends on the population's size, and metrics."""
    own_actor, log_std, own_critic = parameters.split(
        [actor.size, critic.offset - actor.end, critic.size], dim=1
    )
    before, advantage, target, valid = batch["samples"].unbind(-1)
    _, clip, value_weight, entropy_weight, _, _ = batch["settings"].unbind(-1)
    outputs = run_mlp(actor, own_actor, batch["features"])
    if categories:
        log_probability, entropy = categorical(outputs, categories, batch["actions"])
    else:
        log_probability, entropy = gaussian(outputs, log_std, batch["actions"])
    log_ratio = torch.where(valid > 0, log_probability - before, 0).clamp(
        max=88
    )  # exp(88) still fits float32.
    ratio = log_ratio.exp()
    terms = (
        -clipped_objective(ratio, advantage, clip),
        (run_mlp(critic, own_critic, batch["features"])[..., 0] - target) ** 2,
        entropy,
        (ratio - 1 - log_ratio).detach(),
        (ratio - 1).abs() > clip[:, None],
    )
    means = [(term * valid).mean(dim=1) for term in terms]
    return (means[0] + value_weight * means[1] - entropy_weight * means[2]).sum(), torch.stack(means, dim=1)


def step(
    actor: Mlp, critic: Mlp, categories: tuple[int, ...], state: Tensors, batch: Tensors
) -> tuple[Tensors, Tensor]:
    """One gradient step. A member that is past its own number of epochs stays as it is."""
    rate, _, _, _, limit, epochs = batch["settings"].unbind(-1)
    gradient, metrics = torch.func.grad(loss, has_aux=True)(
        state["parameters"], actor, critic, categories, batch
    )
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
    members = torch.arange(len(order), device=order.device)[:, None]
    for epoch in torch.arange(order.shape[1], device=order.device).split(1):
        for indices in order[:, epoch][:, 0].split(size, dim=1):
            yield {name: table[members, indices] for name, table in tables.items()} | {
                "settings": settings,
                "epoch": epoch,
            }
