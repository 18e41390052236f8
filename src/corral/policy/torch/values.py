"""How a critic's outputs become a value.

One output is the value itself. More are the logits of a distribution of returns over evenly spaced atoms
(Bellemare et al. 2017).
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from corral.policy.normaliser import VALUE_LIMIT
from corral.policy.parameters import Network
from corral.policy.torch.networks import run


def action_values(critic: Network, parameters: Tensor, features: Tensor, actions: Tensor) -> Tensor:
    """[P, critics, B] from all critics' parameters [P, critics * size], as one batched pass."""
    critics = parameters.shape[1] // critic.size
    inputs = torch.cat([features, actions], dim=-1)[:, None].expand(-1, critics, -1, -1).flatten(0, 1)
    outputs = run(critic, parameters.reshape(-1, critic.size), inputs)
    return value_of(outputs).unflatten(0, (len(parameters), critics))


def value_of(outputs: Tensor) -> Tensor:
    """[...] from outputs [..., outputs]."""
    if outputs.shape[-1] == 1:
        return outputs[..., 0]
    return (outputs.softmax(dim=-1) * _atoms(outputs)).sum(dim=-1)


def lowest(outputs: Tensor) -> Tensor:
    """[..., outputs] for each sample, those among outputs [critics, ..., outputs] that stand for the lowest value."""
    if outputs.shape[-1] == 1:
        return outputs.amin(dim=0)
    critics = value_of(outputs).min(dim=0).indices
    return outputs.gather(0, critics[None, ..., None].expand(1, *outputs.shape[1:]))[0]


def value_loss(outputs: Tensor, shift: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor:
    """[...] how far `outputs` are from `shift` plus `discount` times the return that `next_outputs` stand for.

    That is half the squared error of a value, or the cross-entropy of a distribution.
    """
    if outputs.shape[-1] == 1:
        return 0.5 * (outputs[..., 0] - (shift + discount * next_outputs[..., 0])) ** 2
    moved = shift[..., None] + discount[..., None] * _atoms(outputs)
    return -(projected(moved, next_outputs.softmax(dim=-1)) * outputs.log_softmax(dim=-1)).sum(dim=-1)


def projected(returns: Tensor, probabilities: Tensor) -> Tensor:
    """[..., atoms] each of as many rising `returns` divides its probability between the two atoms beside it."""
    last = returns.shape[-1] - 1
    position = ((returns + VALUE_LIMIT) * (last / (2 * VALUE_LIMIT))).clamp(0, last)
    below = position.nan_to_num().floor().clamp(max=last - 1)
    upper = probabilities * (position - below)
    # A GPU's `scatter_add` sums in any order. But each atom's returns are neighbours, so running sums will do.
    atoms = torch.zeros_like(below) + torch.arange(last + 1, device=below.device)
    firsts = torch.searchsorted(below, atoms)
    to_below, to_above = (
        pad(shares.cumsum(dim=-1), (1, 0)).gather(-1, firsts).diff(dim=-1)
        for shares in (probabilities - upper, upper)
    )
    return pad(to_below, (0, 1)) + pad(to_above, (1, 0))


def _atoms(outputs: Tensor) -> Tensor:
    return torch.linspace(-VALUE_LIMIT, VALUE_LIMIT, outputs.shape[-1], device=outputs.device)
