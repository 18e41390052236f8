"""Where each network lies in a member's flat vector of parameters."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from corral import fused


@dataclass(frozen=True)
class Mlp:
    """Per layer, weights [inputs, outputs] and then biases [outputs]. The last layer has no activation."""

    sizes: tuple[int, ...]
    activation: str
    offset: int = 0

    @property
    def layers(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.sizes))

    @property
    def size(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in self.layers)

    @property
    def end(self) -> int:
        return self.offset + self.size


BoundNetwork = Callable[[np.ndarray], np.ndarray]
Binder = Callable[[Mlp, np.ndarray, np.ndarray], BoundNetwork]
"""Takes a network, parameters [P, size] and each row's member [rows] in rising order.
Gives a function from features [rows, F] to outputs [rows, outputs]. Each engine has one."""


def bind_fused(mlp: Mlp, parameters: np.ndarray, members: np.ndarray, threads: int = 1) -> BoundNetwork:
    forward, relu = fused.core().forward, mlp.activation == "relu"
    members, parameters = np.ascontiguousarray(members, np.int64), np.ascontiguousarray(parameters)

    def run(features: np.ndarray) -> np.ndarray:
        outputs = np.empty((len(members), mlp.sizes[-1]), np.float32)
        forward(mlp.sizes, relu, parameters, mlp.offset, members, features, outputs, threads)
        return outputs

    return run
