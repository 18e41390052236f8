"""Networks in torch, as pure functions of stacked flat parameters."""

import math

import numpy as np
import torch
from torch import Tensor

from corral.policy.parameters import BoundNetwork, Mlp


def run_mlp(mlp: Mlp, parameters: Tensor, inputs: Tensor) -> Tensor:
    """Parameters [P, mlp.size] and inputs [P, B, inputs] give outputs [P, B, outputs].

    Inputs beyond the network's own are privileged, and are left out.
    """
    inputs = inputs[..., : mlp.sizes[0]] if inputs.shape[-1] > mlp.sizes[0] else inputs
    # One split has one cheap backward step; a slice per layer would each fill a gradient of full size.
    pieces = parameters.split(
        [size for rows, columns in mlp.layers for size in (rows * columns, columns)], dim=1
    )
    activation = torch.relu if mlp.activation == "relu" else torch.tanh
    for index, shape in enumerate(mlp.layers):
        weights, biases = pieces[2 * index].unflatten(1, shape), pieces[2 * index + 1][:, None]
        inputs = torch.baddbmm(biases, activation(inputs) if index else inputs, weights)
    return inputs


def leaves_of(batch: dict[str, Tensor], prefix: str) -> list[Tensor]:
    return [table for name, table in batch.items() if name.startswith(prefix)]


class Padding:
    """Arranges rows [rows, ...] as [P, B, ...] on a device. Members with fewer rows than others get zeros."""

    def __init__(self, members: np.ndarray, population: int, device: str) -> None:
        """`members` [rows] is in rising order."""
        places = np.arange(len(members)) - np.searchsorted(members, members)
        self._shape, self._device = (population, int(places.max(initial=0)) + 1), device
        self._index = None if len(members) == math.prod(self._shape) else (members, places)

    def pad(self, rows: np.ndarray | Tensor) -> Tensor:
        given = (
            rows if isinstance(rows, Tensor) else torch.from_numpy(np.require(rows, requirements=["C", "W"]))
        )
        if self._index is None:
            return given.to(self._device).reshape(*self._shape, *rows.shape[1:])
        padded = given.new_zeros((*self._shape, *rows.shape[1:]), device=self._device)
        padded[self._index] = given.to(self._device)
        return padded

    def rows(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self._index is None else padded[self._index]

    def unpad(self, padded: Tensor) -> np.ndarray:
        return self.rows(padded).cpu().numpy()


def bind(mlp: Mlp, parameters: np.ndarray, members: np.ndarray, device: str) -> BoundNetwork:
    """The torch engine's `Binder`."""
    own = torch.tensor(parameters[:, mlp.offset : mlp.end], device=device)
    padding = Padding(members, len(parameters), device)
    return lambda features: padding.unpad(run_mlp(mlp, own, padding.pad(features)))
