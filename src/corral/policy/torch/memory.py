"""GRU and LSTM cells over stacked flat parameters, with the equations and gate order of torch's own.

Shapes use S for a member's sequences, L for their steps, and M for the width of the state.
"""

import numpy as np
import torch
from torch import Tensor

from corral.policy.parameters import Mlp, Shapes
from corral.policy.torch.networks import run


class Cell:
    """Its parameters are the layer on the inputs, then the layer on the state. An LSTM's state is (h, c)."""

    def __init__(self, kind: str, inputs: int, units: int) -> None:
        self._step = _gru if kind == "gru" else _lstm
        gates = 3 if kind == "gru" else 4
        self._layers = [Mlp((width, gates * units), "tanh") for width in (inputs, units)]
        self.units = units
        self.size = sum(layer.size for layer in self._layers)
        self.shapes: Shapes = {
            name.replace("0", role): shape
            for role, layer in zip(("on_inputs", "on_state"), self._layers, strict=True)
            for name, shape in layer.shapes.items()
        }

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        on_inputs, on_state = self._layers
        limits = np.repeat([on_inputs.inputs**-0.5, self.units**-0.5], [on_inputs.size, on_state.size])
        parameters = generator.uniform(-limits, limits)
        # The second gate of both cells keeps the old state. Opening it lets gradients reach far back at first.
        gates = parameters[on_inputs.size - on_inputs.outputs : on_inputs.size]
        gates[self.units : 2 * self.units] += 1
        return parameters

    def unroll(self, parameters: Tensor, inputs: Tensor, state: Tensor, starts: Tensor) -> Tensor:
        """The states [P, S, L, M] after each of `inputs` [P, S, L, E]. Their first `units` are the outputs.

        `state` is [P, S, M]. It is cleared before each step where `starts` [P, S, L] is set.
        """
        on_inputs, on_state = parameters.split([layer.size for layer in self._layers], dim=1)
        driven = run(self._layers[0], on_inputs, inputs.flatten(1, 2)).unflatten(1, inputs.shape[1:3])
        weights, biases = on_state.split([on_state.shape[1] - driven.shape[-1], driven.shape[-1]], dim=1)
        weights = weights.unflatten(1, (self.units, -1))
        biases = biases[:, None]
        states = []
        for drive, start in zip(driven.unbind(2), starts[..., None].unbind(2), strict=True):
            state = torch.where(start, 0.0, state)
            state = self._step(drive, torch.baddbmm(biases, state[..., : self.units], weights), state)
            states.append(state)
        return torch.stack(states, dim=2)


class Cells:
    """Stacked cells, of which each reads the outputs of the one before. Parameters and states lie in that order."""

    def __init__(self, kind: str, inputs: int, units: int, layers: int) -> None:
        self._cells = [Cell(kind, units if layer else inputs, units) for layer in range(layers)]
        self.shapes: Shapes = {
            f"{layer}.{name}" if layer else name: shape
            for layer, cell in enumerate(self._cells)
            for name, shape in cell.shapes.items()
        }

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        return np.concatenate([cell.initial(generator) for cell in self._cells])

    def unroll(
        self, parameters: Tensor, inputs: Tensor, state: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `Cell.unroll`, but first the last cell's outputs [P, S, L, units], and then the states."""
        by_cell = parameters.split([cell.size for cell in self._cells], dim=1)
        width = state.shape[-1] // len(self._cells)
        states = []
        for cell, own, before in zip(self._cells, by_cell, state.split(width, dim=-1), strict=True):
            states.append(cell.unroll(own, inputs, before, starts))
            inputs = states[-1][..., : cell.units]
        return inputs, torch.cat(states, dim=-1) if len(states) > 1 else states[0]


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
