"""GRU and LSTM cells over stacked flat parameters, with the equations and gate order of torch's own.

Shapes use S for a member's sequences, L for their steps, and M for the width of the state.
"""

import torch
from torch import Tensor

from corral.policy.memory import Cell, Memory
from corral.policy.torch.networks import run


def unroll(
    memory: Memory, parameters: Tensor, inputs: Tensor, state: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """The last cell's outputs [P, S, L, units] and the states [P, S, L, M] after each of `inputs` [P, S, L, E].

    `state` is [P, S, M]. It is cleared before each step where `starts` [P, S, L] is set.
    """
    by_cell = parameters.split([cell.size for cell in memory.cells], dim=1)
    width = state.shape[-1] // memory.layers
    states = []
    for cell, own, before in zip(memory.cells, by_cell, state.split(width, dim=-1), strict=True):
        states.append(_unroll_cell(cell, own, inputs, before, starts))
        inputs = states[-1][..., : cell.units]
    return inputs, torch.cat(states, dim=-1) if len(states) > 1 else states[0]


def _unroll_cell(cell: Cell, parameters: Tensor, inputs: Tensor, state: Tensor, starts: Tensor) -> Tensor:
    """One cell's states. Their first `units` are its outputs."""
    step = _gru if cell.kind == "gru" else _lstm
    on_inputs, on_state = parameters.split([layer.size for layer in cell.layers], dim=1)
    driven = run(cell.layers[0], on_inputs, inputs.flatten(1, 2)).unflatten(1, inputs.shape[1:3])
    weights, biases = on_state.split([on_state.shape[1] - driven.shape[-1], driven.shape[-1]], dim=1)
    weights = weights.unflatten(1, (cell.units, -1))
    biases = biases[:, None]
    states = []
    for drive, start in zip(driven.unbind(2), starts[..., None].unbind(2), strict=True):
        state = torch.where(start, 0.0, state)
        state = step(drive, torch.baddbmm(biases, state[..., : cell.units], weights), state)
        states.append(state)
    return torch.stack(states, dim=2)


def _gru(drive: Tensor, feedback: Tensor, state: Tensor) -> Tensor:
    widths = [2 * state.shape[-1], state.shape[-1]]
    gates, new = drive.split(widths, dim=-1)
    fed_gates, fed_new = feedback.split(widths, dim=-1)
    reset, keep = (gates + fed_gates).sigmoid().chunk(2, dim=-1)
    candidate = (new + reset * fed_new).tanh()
    return candidate + keep * (state - candidate)


def _lstm(drive: Tensor, feedback: Tensor, state: Tensor) -> Tensor:
    admit, keep, candidate, emit = (drive + feedback).chunk(4, dim=-1)
    cell = keep.sigmoid() * state.chunk(2, dim=-1)[1] + admit.sigmoid() * candidate.tanh()
    return torch.cat([emit.sigmoid() * cell.tanh(), cell], dim=-1)
