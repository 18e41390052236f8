"""Networks in torch, as pure functions of stacked flat parameters."""

import math

import numpy as np
import torch
from torch import Tensor

from corral.acting.layout import BoundNetwork, Mlp


def run_mlp(mlp: Mlp, parameters: Tensor, inputs: Tensor) -> Tensor:
    """Parameters [P, mlp.size] and inputs [P, B, inputs] give outputs [P, B, outputs]."""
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

    def pad(self, rows: np.ndarray) -> Tensor:
        if self._index is None:
            padded = np.require(rows, requirements=["C", "W"]).reshape(*self._shape, *rows.shape[1:])
        else:
            padded = np.zeros((*self._shape, *rows.shape[1:]), rows.dtype)
            padded[self._index] = rows
        return torch.from_numpy(padded).to(self._device)

    def unpad(self, padded: Tensor) -> np.ndarray:
        return (
            padded.flatten(0, 1).cpu().numpy() if self._index is None else padded.cpu().numpy()[self._index]
        )


def bind(mlp: Mlp, parameters: np.ndarray, members: np.ndarray, device: str) -> BoundNetwork:
    """The torch engine's `Binder`."""
    own = torch.tensor(parameters[:, mlp.offset : mlp.end], device=device)
    padding = Padding(members, len(parameters), device)
    return lambda features: padding.unpad(run_mlp(mlp, own, padding.pad(features)))
