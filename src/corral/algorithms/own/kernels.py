"""What a built-in `corral.Algorithm` needs to hand its updates to a fused kernel."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from corral.algorithms.own.replay_learner import ReplayLearner
from corral.data.shared import Arrays
from corral.learning.engines import FusedEngine
from corral.learning.learner import Metrics, StepSize
from corral.learning.optimisers import Trainable
from corral.learning.replay import Outcomes
from corral.policy.parameters import Parts


class KernelLearner(ReplayLearner):
    """A `ReplayLearner` whose updates a C++ kernel makes, on the fused engine.

    On the torch engine the algorithm's own `loss` runs, and the tests hold the kernel to that.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._to_kernel = _transposing_order(self.parts)
        self._from_kernel = np.argsort(self._to_kernel)
        self._trained_size = sum(self.parts.sizes[name] for name in self._step.trained)
        """How many parameters a member has, without its target networks."""

    def step_size(self) -> StepSize:
        return StepSize(self.members * self.experience.batch, self._trained_size)

    @abc.abstractmethod
    def _run_kernel(
        self, engine: FusedEngine, state: Arrays, updates: range, number: int
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Make these updates on the `state`. Returns each metric's sums, and how many steps they are over, as [P]."""

    def _run_updates(self, chunks: list[range], number: int) -> Metrics:
        if not isinstance(self.engine, FusedEngine):
            return super()._run_updates(chunks, number)
        with self._in_kernel_order() as state:
            each = [self._run_kernel(self.engine, state, updates, number) for updates in chunks]
        totals = {name: np.sum([chunk[name] for chunk in each], axis=0) for name in each[0]}
        with np.errstate(invalid="ignore"):
            return {name: sums / counts for name, (sums, counts) in totals.items()}

    def _valid_sample(self, updates: range) -> tuple[Arrays, np.ndarray]:
        """As a `loss` gets them: the batches with a valid neighbour in the place of each invalid sample.

        The second result [P, updates] says which batches have any valid sample.
        """
        batches = self.experience.sample(updates)
        valid = Outcomes.of(batches["outcomes"]).valid > 0
        if not valid.all():
            places = np.maximum.accumulate(np.where(valid, np.arange(self.experience.batch), -1), axis=-1)
            places = np.where(places < 0, places[..., -1:], places).clip(min=0)
            members, steps, invalid = np.nonzero(~valid)
            neighbours = places[members, steps, invalid]
            for table in batches.values():
                table[members, steps, invalid] = table[members, steps, neighbours]
        return batches, valid.any(axis=-1)

    @contextlib.contextmanager
    def _in_kernel_order(self) -> Iterator[Arrays]:
        """Give copies of the trained arrays in the kernels' order, and write them back afterwards."""
        arranged = {}
        for name in Trainable._fields:
            arranged[name] = np.zeros_like(self.state[name])
            self._rearrange(name, self.state[name], arranged[name], self._to_kernel)
        yield arranged | {"optimiser_steps": self.state["optimiser_steps"]}
        for name, array in arranged.items():
            self._rearrange(name, array, self.state[name], self._from_kernel)

    def _rearrange(self, name: str, source: np.ndarray, target: np.ndarray, order: np.ndarray) -> None:
        """The target networks come last, and their moments stay 0."""
        size = len(order) if name == "parameters" else self._trained_size
        source.take(order[:size], axis=1, out=target[:, :size], mode="clip")  # "raise" would buffer.


def _transposing_order(parts: Parts) -> np.ndarray:
    """The indices that put a member's parameters into the kernels' order.

    Torch keeps a linear layer's weights as [outputs, inputs], and the kernels as [inputs, outputs].
    """
    columns = np.arange(parts.size)
    return np.concatenate([columns[own].reshape(shape).T.ravel() for _, shape, own in parts.tensors()])
