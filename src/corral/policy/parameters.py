"""A member's parameters are one flat vector, which makes copying and saving it trivial. This names its parts."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from corral import fused

Shapes = dict[str, tuple[int, ...]]
"""The shape of each tensor of a network, by name, in the order in which they lie in the flat vector."""


class Network(Protocol):
    """Maps `inputs` values to `outputs` values with `size` parameters."""

    @property
    def inputs(self) -> int: ...

    @property
    def outputs(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def shapes(self) -> Shapes: ...


@dataclass(frozen=True)
class Mlp:
    """The shape of a multilayer perceptron, and ways to draw its first parameters.

    Per layer, weights [inputs, outputs] and then biases [outputs]. The last layer has no activation.
    """

    sizes: tuple[int, ...]
    activation: str
    normalises_layers: bool = False
    """Whether each hidden layer is normalised before its activation (Ba et al. 2016), with no gain or shift."""

    @property
    def inputs(self) -> int:
        return self.sizes[0]

    @property
    def outputs(self) -> int:
        return self.sizes[-1]

    @property
    def layers(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.sizes))

    @property
    def size(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in self.layers)

    @property
    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        for index, (inputs, outputs) in enumerate(self.layers):
            shapes[f"{index}.weight"] = (inputs, outputs)
            shapes[f"{index}.bias"] = (outputs,)
        return shapes

    def orthogonal(self, generator: np.random.Generator, last_gain: float) -> np.ndarray:
        """Orthogonal weights (Saxe et al. 2014) with a gain of the root of 2 in hidden layers, and zero biases."""
        pieces = []
        for number, (inputs, outputs) in enumerate(self.layers, 1):
            tall = generator.standard_normal((max(inputs, outputs), min(inputs, outputs)))
            basis, triangle = np.linalg.qr(tall)
            gain = last_gain if number == len(self.layers) else np.sqrt(2)
            basis *= np.sign(np.diag(triangle)) * gain
            weights = basis if inputs >= outputs else basis.T
            pieces += [weights.ravel(), np.zeros(outputs)]
        return np.concatenate(pieces)

    def uniform(self, generator: np.random.Generator, last_gain: float = 1) -> np.ndarray:
        """Weights and biases within 1 / sqrt(inputs) of zero, and `last_gain` times that in the last layer."""
        *hidden, last = (
            generator.uniform(-1, 1, (inputs + 1) * outputs) / np.sqrt(inputs)
            for inputs, outputs in self.layers
        )
        return np.concatenate([*hidden, last_gain * last])

    def normal(self, generator: np.random.Generator) -> np.ndarray:
        """First parameters for normalised layers, with a small last layer.

        Normalisation forgets how large its input was, unless there is a bias of a similar size to compare it with.
        """
        *hidden, (width, outputs) = self.layers
        pieces = []
        for inputs, units in hidden:
            pieces += [generator.normal(0, inputs**-0.5, inputs * units), generator.normal(0, 0.5, units)]
        pieces += [generator.normal(0, 0.05 * width**-0.5, width * outputs), np.zeros(outputs)]
        return np.concatenate(pieces)


class Parts:
    """Named stretches of the flat vector, such as `actor` and `trunk`, each made of named tensors."""

    def __init__(self, shapes: Mapping[str, Shapes]) -> None:
        self.shapes = shapes
        self.sizes = {part: sum(map(math.prod, own.values())) for part, own in shapes.items()}
        self.size = sum(self.sizes.values())

    def columns(self, first: str, last: str | None = None) -> slice:
        """Where a part lies, or all the parts from `first` to `last`."""
        stops = dict(zip(self.sizes, itertools.accumulate(self.sizes.values()), strict=True))
        return slice(stops[first] - self.sizes[first], stops[last or first])

    def split(self, parameters: Any) -> dict[str, Any]:
        """Each part of a tensor [P, size]. One split has one cheap backward step, where slices have one each."""
        return dict(zip(self.sizes, parameters.split(list(self.sizes.values()), dim=1), strict=True))

    def all_shapes(self) -> Shapes:
        return {name: shape for name, shape, _ in self.tensors()}

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...], slice]]:
        """Every tensor's full name, such as `actor.0.weight`, its shape and its columns."""
        start = 0
        for part, shapes in self.shapes.items():
            for name, shape in shapes.items():
                stop = start + math.prod(shape)
                yield f"{part}.{name}".rstrip("."), shape, slice(start, stop)
                start = stop


BoundNetwork = Callable[[np.ndarray], np.ndarray]
"""From features [rows, F] to outputs [rows, outputs]."""
NetworkLoader = Callable[[Any, np.ndarray, np.ndarray], BoundNetwork]
"""Takes a network, its parameters [P, size] and each row's member [rows] in rising order. Each engine has one."""


def bind_fused(mlp: Mlp, parameters: np.ndarray, members: np.ndarray, threads: int = 1) -> BoundNetwork:
    """The fused engine's `NetworkLoader`."""
    forward = fused.core().forward
    members = np.ascontiguousarray(members, np.int64)
    parameters = np.ascontiguousarray(parameters)

    def run(features: np.ndarray) -> np.ndarray:
        outputs = np.empty((len(members), mlp.outputs), np.float32)
        forward(
            mlp.sizes, mlp.activation, mlp.normalises_layers, parameters, members, features, outputs, threads
        )
        return outputs

    return run
