"""Networks in torch, as pure functions of stacked flat parameters."""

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


def bind(mlp: Mlp, parameters: np.ndarray, members: np.ndarray, device: str) -> BoundNetwork:
    """The torch engine's `Binder`. Members with fewer rows than others are padded."""
    own = torch.tensor(parameters[:, mlp.offset : mlp.end], device=device)
    places = np.arange(len(members)) - np.searchsorted(members, members)
    index = (torch.tensor(members, device=device), torch.tensor(places, device=device))
    padded = torch.zeros(len(parameters), int(places.max(initial=0)) + 1, mlp.sizes[0], device=device)

    def run(features: np.ndarray) -> np.ndarray:
        padded[index] = torch.from_numpy(features).to(device)
        return run_mlp(mlp, own, padded)[index].cpu().numpy()

    return run
