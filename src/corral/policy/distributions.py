"""How a policy network's outputs become samples.

A distribution is built for some rows and some steps, and draws all its noise at once. `outputs` is
[rows, outputs] and a sample is [rows, width].
"""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from corral.policy import noise
from corral.policy.actions import Actions

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
LOG_STD_CENTRE, LOG_STD_RADIUS = -1.5, 3.5
"""A squashed Gaussian's log standard deviation lies in (-5, 2)."""


@dataclass(frozen=True)
class Draws:
    """Which noise to draw."""

    keys: np.ndarray  # [rows]
    first_step: int
    steps: int


class Distribution(Protocol):
    def __init__(self, actions: Actions, extra: np.ndarray, draws: Draws) -> None:
        """`extra` [rows, ...] is whatever follows the network in the acting parameters."""

    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray | float]:
        """A sample and its log-probability. `step` counts from the first of the draws."""

    @staticmethod
    def mode(actions: Actions, outputs: np.ndarray) -> np.ndarray: ...


class Gaussian:
    """The outputs are the means, and `extra` the log standard deviations."""

    def __init__(self, actions: Actions, extra: np.ndarray, draws: Draws) -> None:
        unit = noise.normal(draws.keys, draws.first_step, draws.steps, actions.width)
        self._offsets = np.ascontiguousarray((unit * np.exp(extra)[:, None]).swapaxes(0, 1))
        self._log_probabilities = self.log_probability(unit, extra[:, None]).T

    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        return outputs + self._offsets[step], self._log_probabilities[step]

    @staticmethod
    def mode(actions: Actions, outputs: np.ndarray) -> np.ndarray:
        return outputs

    @staticmethod
    def log_probability(unit: np.ndarray, log_std: np.ndarray) -> np.ndarray:
        """[...] of samples that lie `unit` [..., width] deviations from the mean."""
        return -(0.5 * unit * unit + (log_std + np.float32(HALF_LOG_2PI))).sum(-1)


class Categorical:
    """The outputs are the logits of independent choices, one choice after another."""

    def __init__(self, actions: Actions, extra: np.ndarray, draws: Draws) -> None:
        self._actions = actions
        self._starts = np.cumsum([0, *actions.categories[:-1]])
        self._rows = np.arange(len(draws.keys))[:, None]
        unit = noise.uniform(draws.keys, draws.first_step, draws.steps, sum(actions.categories))
        self._gumbel = -np.log(-np.log(np.ascontiguousarray(unit.swapaxes(0, 1))))

    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        choices = self.mode(self._actions, outputs + self._gumbel[step])
        log_totals = np.logaddexp.reduceat(outputs, self._starts, axis=1)
        return choices, (outputs[self._rows, choices + self._starts] - log_totals).sum(1)

    @staticmethod
    def mode(actions: Actions, outputs: np.ndarray) -> np.ndarray:
        choices, start = np.empty((len(outputs), actions.width), np.int64), 0
        for index, size in enumerate(actions.categories):
            choices[:, index] = outputs[:, start : (start := start + size)].argmax(1)
        return choices

    @staticmethod
    def log_probability(actions: Actions, outputs: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """[...] of recorded `samples` [..., width]."""
        starts = np.cumsum([0, *actions.categories[:-1]])
        taken = np.take_along_axis(outputs, samples.astype(np.int64) + starts, axis=-1)
        return (taken - np.logaddexp.reduceat(outputs, starts, axis=-1)).sum(-1)


class SquashedGaussian:
    """The outputs are means, then unbounded log deviations. Where `extra` is 1, samples are uniform instead.

    Only off-policy learners use it, and they need no log-probability.
    """

    def __init__(self, actions: Actions, extra: np.ndarray, draws: Draws) -> None:
        position = (draws.keys, draws.first_step, draws.steps, actions.width)
        self._width, self._unit = actions.width, noise.normal(*position)
        self._is_uniform = extra == 1
        self._uniform = 2 * noise.uniform(*position) - 1 if self._is_uniform.any() else None

    def sample(self, outputs: np.ndarray, step: int) -> tuple[np.ndarray, float]:
        deviation = np.exp(LOG_STD_CENTRE + LOG_STD_RADIUS * np.tanh(outputs[:, self._width :]))
        samples = np.tanh(outputs[:, : self._width] + deviation * self._unit[:, step])
        return samples if self._uniform is None else np.where(
            self._is_uniform, self._uniform[:, step], samples
        ), 0.0

    @staticmethod
    def mode(actions: Actions, outputs: np.ndarray) -> np.ndarray:
        return np.tanh(outputs[:, : actions.width])


DISTRIBUTIONS: dict[str, type[Distribution]] = {
    "gaussian": Gaussian,
    "categorical": Categorical,
    "squashed": SquashedGaussian,
}
