"""What every algorithm shares: the population's state, and the way it is handed to actors."""

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from corral.acting.actions import Actions
from corral.acting.features import Features
from corral.acting.fragment import Fragment
from corral.acting.noise import Stream, stream_keys
from corral.acting.normaliser import Moments
from corral.acting.policy import PolicySpec, Weights
from corral.agents.engines import Engine
from corral.config.run import Config
from corral.devices.machine import require_memory
from corral.host.shared import Arrays
from corral.host.spaces import Description

if TYPE_CHECKING:
    from corral.agents.torch_engine import Optimiser

Metrics = dict[str, np.ndarray]
"""[P] each."""


class Learner(abc.ABC):
    """A population that learns from fragments.

    Everything that changes is in `state`, as arrays with a leading member axis, which both engines work on in
    place. So a snapshot is a copy of `state`, and replacing a member is an indexed copy.
    """

    policy: PolicySpec
    fragment_steps: int
    overlaps = False
    """Whether the next fragment is collected during an update. Its policy is then exactly one update old."""

    def __init__(
        self, config: Config, observation_space: Description, action_space: Description, engine: Engine
    ) -> None:
        self.config, self.engine, self.members = config, engine, config.population
        self.spaces = (observation_space, action_space)
        self.features, self.actions = Features(observation_space), Actions(action_space)
        self.state: Arrays = {
            f"setting.{name}": np.broadcast_to(value, self.members).astype(float)
            for name, value in config.algorithm.tunables().items()
        }
        self._observation_moments: Moments | None = None
        self._optimiser: Optimiser | None = None

    @abc.abstractmethod
    def update(self, fragment: Fragment, number: int) -> Metrics:
        """Learn from the run's `number`th fragment, counted from 0."""

    @abc.abstractmethod
    def _acting_parameters(self, number: int) -> np.ndarray:
        """[P, size]: the policy network and its distribution's extra values, for the `number`th fragment."""

    def weights(self, number: int) -> Weights:
        """A diverged member acts with zeros, so that it cannot upset simulators that others share."""
        parameters = self._acting_parameters(number)
        finite = np.isfinite(parameters).all(axis=1, keepdims=True)
        return {"parameters": np.where(finite, parameters, np.float32(0)), **self._normaliser()}

    def diverged(self) -> np.ndarray:
        """[P] whether a member's parameters hold a NaN or an infinity."""
        return np.asarray(~np.isfinite(self.state["parameters"]).all(axis=1))

    def read_state(self) -> Arrays:
        if self._optimiser:
            self._optimiser.pull(self._trained)
        return self.state

    def write_state(self, state: Arrays) -> None:
        for name, array in state.items():
            self.state[name][:] = array
        if self._optimiser:
            self._optimiser.push()

    def setting(self, name: str) -> np.ndarray:
        return self.state[f"setting.{name}"]

    def _keys(self, stream: Stream) -> np.ndarray:
        return stream_keys(self.config.seed, stream, self.members)[:, 0]

    def _create(
        self, size: int, initial: Callable[[np.random.Generator], Sequence[np.ndarray]], normalise: bool
    ) -> None:
        """Add parameters, Adam's state and the observation normaliser to the state."""
        # Beside the three arrays of state, an update holds gradients and temporaries of the same size.
        require_memory(8 * 4 * size * self.members, "The networks", "Use fewer members or narrower layers.")
        parameters = np.empty((self.members, size), np.float32)
        for member, key in enumerate(self._keys(Stream.WEIGHTS)):
            parameters[member] = np.concatenate(initial(np.random.default_rng(key)))
        self._trained: Arrays = {
            "parameters": parameters,
            "first_moments": np.zeros_like(parameters),
            "second_moments": np.zeros_like(parameters),
            "optimiser_steps": np.zeros(self.members, np.int64),
        }
        """What an update step changes, in the order that the fused kernels take it."""
        self.state.update(self._trained)
        if normalise:
            self._observation_moments = Moments.add_to(
                self.state, "observation", self.members, self.features.size
            )

    def _normaliser(self) -> Arrays:
        moments, continuous = self._observation_moments, self.features.continuous
        if moments is None:
            return {}
        return {
            "mean": np.where(continuous, moments.mean, 0).astype(np.float32),
            "scale": np.where(continuous, moments.scale, 1).astype(np.float32),
        }

    def _observe(self, features: np.ndarray) -> None:
        """Add raw features [P, ..., F] to the normaliser."""
        if self._observation_moments:
            self._observation_moments.merge(features.reshape(self.members, -1, self.features.size))

    def _run_on_torch(self, step: Any, batches: Any) -> np.ndarray:
        """Apply a `Step` to each batch on the torch engine, and return the summed metrics."""
        from corral.agents.torch_engine import Optimiser, TorchEngine

        assert isinstance(self.engine, TorchEngine)
        self._optimiser = self._optimiser or Optimiser(self.engine, step, self._trained)
        metrics = self._optimiser.run(batches)
        self._optimiser.pull(["parameters"])
        return self.engine.download(metrics)
