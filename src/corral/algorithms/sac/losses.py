"""SAC's losses and its update in torch. B is the size of a batch, and A the number of actions."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from corral.learning.optimisers import Tensors, adam
from corral.policy.distributions import HALF_LOG_2PI, LOG_STD_CENTRE, LOG_STD_RADIUS
from corral.policy.parameters import Mlp
from corral.policy.torch.networks import leaves_of, run_mlp
from corral.policy.torch.trunk import Trunk


def draw(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions [P, B, A] and log-probabilities [P, B] of a tanh-Gaussian (Haarnoja et al. 2018, eq. 21)."""
    mean, unbounded = outputs.chunk(2, dim=-1)
    log_std = LOG_STD_CENTRE + LOG_STD_RADIUS * unbounded.tanh()
    raw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - raw - torch.nn.functional.softplus(-2 * raw))  # log(1 - tanh(raw)^2)
    return raw.tanh(), -(0.5 * noise**2 + log_std + HALF_LOG_2PI + log_slope).sum(-1)


def twin_values(critic: Mlp, parameters: Tensor, features: Tensor, actions: Tensor) -> Tensor:
    """[P, 2, B] from both critics' parameters [P, 2 * size], as one batched pass."""
    inputs = torch.cat([features, actions], dim=-1)[:, None].expand(-1, 2, -1, -1).flatten(0, 1)
    return run_mlp(critic, parameters.reshape(-1, critic.size), inputs).reshape(len(parameters), 2, -1)


def encoded(
    critics: Tensor, critic: Mlp, trunk: Trunk | None, batch: Tensors, prefix: str = ""
) -> tuple[Tensor, Tensor]:
    """Splits the trunk's parameters off the critics'. Returns the rest, and the MLPs' inputs [P, B, width]."""
    if trunk is None:
        return critics, batch[f"{prefix}features"]
    heads, own_trunk = critics.split([2 * critic.size, trunk.size], dim=1)
    return heads, trunk.encode(own_trunk, batch[f"{prefix}features"], leaves_of(batch, f"{prefix}raw."))


def critic_loss(
    critics: Tensor, critic: Mlp, trunk: Trunk | None, batch: Tensors, target: Tensor
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The sum of the members' losses; each one's [P], and the MLPs' inputs. `target` is [P, B]."""
    heads, inputs = encoded(critics, critic, trunk, batch)
    errors = twin_values(critic, heads, inputs, batch["actions"]) - target[:, None]
    losses = 0.5 * ((errors**2).sum(dim=1) * batch["outcomes"][..., 2]).mean(dim=1)
    return losses.sum(), (losses, inputs)


def actor_loss(
    own_actor: Tensor, actor: Mlp, critic: Mlp, critics: Tensor, temperature: Tensor, batch: Tensors
) -> tuple[Tensor, Tensor]:
    """The sum of the members' losses, and [P, 3]: each one's loss, entropy and mean value."""
    actions, log_probability = draw(run_mlp(actor, own_actor, batch["features"]), batch["noise"])
    value = twin_values(critic, critics, batch["features"], actions).amin(dim=1)
    terms = torch.stack([temperature * log_probability - value, -log_probability, value], dim=1)
    means = (terms * batch["outcomes"][:, None, :, 2]).mean(dim=2)
    return means[:, 0].sum(), means


def step(
    actor: Mlp, critic: Mlp, state: Tensors, batch: Tensors, trunk: Trunk | None = None
) -> tuple[Tensors, Tensor]:
    """Update the critics, then the actor against the new critics, then the temperature and the targets.

    Only the critics' loss trains the trunk (Yarats et al. 2021), and it has a target like theirs.
    """
    actor_rate, critic_rate, gamma, tau, reward_scale, target_entropy = batch["settings"].unbind(-1)
    reward, continuing, valid = batch["outcomes"].unbind(-1)
    names, count = ("parameters", "first_moments", "second_moments"), state["optimiser_steps"] + 1
    pieces = [state[name].split([actor.size, state["targets"].shape[1], 1], dim=1) for name in names]
    own_actor, critics, log_temperature = pieces[0]
    temperature = log_temperature.exp()

    def optimised(piece: int, gradient: Tensor, rate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return adam(pieces[0][piece], pieces[1][piece], pieces[2][piece], gradient, count, rate, 1e-8)

    _, next_inputs = encoded(critics, critic, trunk, batch, "next_")
    next_actions, next_log_probability = draw(run_mlp(actor, own_actor, next_inputs), batch["next_noise"])
    next_value = twin_values(
        critic, *encoded(state["targets"], critic, trunk, batch, "next_"), next_actions
    ).amin(dim=1)
    soft_value = next_value - temperature * next_log_probability
    target = reward_scale[:, None] * reward + gamma[:, None] * continuing * soft_value
    gradient, (critic_losses, inputs) = torch.func.grad(critic_loss, has_aux=True)(
        critics, critic, trunk, batch, target
    )
    new_critics = optimised(1, gradient, critic_rate)

    gradient, metrics = torch.func.grad(actor_loss, has_aux=True)(
        own_actor,
        actor,
        critic,
        new_critics[0][:, : 2 * critic.size],
        temperature,
        batch | {"features": inputs},
    )
    new_actor = optimised(0, gradient, actor_rate)
    # The loss is log(temperature) * (entropy - target entropy), so its gradient is the second factor.
    new_temperature = optimised(2, (metrics[:, 1] - target_entropy * valid.mean(dim=1))[:, None], critic_rate)

    changed = {
        name: torch.cat([new_actor[index], new_critics[index], new_temperature[index]], dim=1)
        for index, name in enumerate(names)
    }
    changed |= {"optimiser_steps": count, "targets": state["targets"].lerp(new_critics[0], tau[:, None])}
    return changed, torch.cat([critic_losses[:, None], metrics], dim=1)


def single_batches(batches: Tensors, settings: Tensor) -> Iterator[Tensors]:
    """The batches of `step`, from tables [P, updates, B, ...]."""
    for update in range(batches["features"].shape[1]):
        yield {name: table[:, update].contiguous() for name, table in batches.items()} | {
            "settings": settings
        }
