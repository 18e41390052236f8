"""The shape of a policy's recurrent cells, their first parameters, and their steps in the fused engine."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from corral import fused
from corral.policy.parameters import Mlp, Shapes


@dataclass(frozen=True)
class Cell:
    """A GRU or an LSTM. Its parameters are the layer on the inputs, then the layer on the state."""

    kind: str
    inputs: int
    units: int

    @property
    def layers(self) -> list[Mlp]:
        gates = 3 if self.kind == "gru" else 4
        return [Mlp((width, gates * self.units), "tanh") for width in (self.inputs, self.units)]

    @property
    def size(self) -> int:
        return sum(layer.size for layer in self.layers)

    @property
    def shapes(self) -> Shapes:
        return {
            name.replace("0", role): shape
            for role, layer in zip(("on_inputs", "on_state"), self.layers, strict=True)
            for name, shape in layer.shapes.items()
        }

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        on_inputs, on_state = self.layers
        limits = np.repeat([on_inputs.inputs**-0.5, self.units**-0.5], [on_inputs.size, on_state.size])
        parameters = generator.uniform(-limits, limits)
        # The second gate of both cells keeps the old state. Opening it lets gradients reach far back at first.
        gates = parameters[on_inputs.size - on_inputs.outputs : on_inputs.size]
        gates[self.units : 2 * self.units] += 1
        return parameters


@dataclass(frozen=True)
class Memory:
    """Stacked cells, of which each reads the outputs of the one before. Parameters and states lie in that order.

    An LSTM's state is (h, c).
    """

    kind: str
    inputs: int
    units: int
    layers: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        """As the kernels take them."""
        return self.inputs, self.units, self.layers

    @functools.cached_property
    def cells(self) -> list[Cell]:
        return [
            Cell(self.kind, self.units if layer else self.inputs, self.units) for layer in range(self.layers)
        ]

    @property
    def shapes(self) -> Shapes:
        return {
            f"{layer}.{name}" if layer else name: shape
            for layer, cell in enumerate(self.cells)
            for name, shape in cell.shapes.items()
        }

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        return np.concatenate([cell.initial(generator) for cell in self.cells])


@dataclass(frozen=True)
class MemoryAlone:
    """A trunk that is a memory and no more, described as a `Trunk` describes itself, but without torch."""

    memory: Memory
    encoder_width: ClassVar[int] = 0
    critic_width: ClassVar[int] = 0

    @property
    def memory_outputs(self) -> int:
        return self.memory.units

    @property
    def width(self) -> int:
        return self.memory.units + self.memory.inputs

    @property
    def shapes(self) -> Shapes:
        return {f"memory.{name}": shape for name, shape in self.memory.shapes.items()}

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        generator.integers(2**63)  # As for a `Trunk`, whose encoder takes a seed even if it is empty.
        return self.memory.initial(generator)


BoundMemory = Callable[[np.ndarray, np.ndarray, np.ndarray | None], tuple[np.ndarray, np.ndarray]]
"""Takes a sequence for each row: its features [rows, T, F], the state before it [rows, M], and None or where episodes
start [rows, T]. Gives the networks' inputs [rows, T, units + F], and the state after each step [rows, T, M]."""


def bind_memory(memory: Memory, parameters: np.ndarray, members: np.ndarray, threads: int = 1) -> BoundMemory:
    """The fused engine's steps, for rows of these `members`, whose parameters are [P, size]."""
    remember = functools.partial(
        fused.core().remember,
        memory.kind,
        memory.sizes,
        np.ascontiguousarray(parameters),
        np.ascontiguousarray(members, np.int64),
    )

    def run(
        features: np.ndarray, state: np.ndarray, starts: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        rows, steps, width = features.shape
        inputs = np.empty((rows, steps, memory.units + width), np.float32)
        states = np.empty((rows, steps, state.shape[1]), np.float32)
        remember(features, starts, np.ascontiguousarray(state), states, inputs, threads)
        return inputs, states

    return run
