"""What every algorithm shares: the population's state, and the way it is handed to actors."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from corral.config.run import Config
from corral.devices.machine import require_memory
from corral.host.data.shared import Arrays
from corral.host.data.spaces import Description
from corral.host.data.tensors import contiguous, to_numpy
from corral.learning import outliers
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment
from corral.learning.outliers import Outliers
from corral.learning.replay import Replay
from corral.policy.acting import Weights
from corral.policy.noise import Stream, stream_keys
from corral.policy.normaliser import Moments, summarise
from corral.policy.parameters import Mlp
from corral.policy.readings import choose_readings
from corral.policy.spec import PolicySpec

if TYPE_CHECKING:
    from corral.learning.torch_engine import Optimiser
    from corral.policy.torch.trunk import Trunk

Metrics = dict[str, np.ndarray]
"""[P] each."""


class Learner(abc.ABC):
    """A population that learns from fragments.

    Everything that changes is in `state`, as arrays with a leading member axis, which both engines work on in
    place. So a snapshot is a copy of `state`, and replacing a member is an indexed copy.
    """

    fragment_steps: int
    replay: Replay | None = None
    overlaps = False
    """Whether the next fragment is collected during an update. Its policy is then exactly one update old."""

    def __init__(
        self, config: Config, observation_space: Description, action_space: Description, engine: Engine
    ) -> None:
        self.config, self.engine, self.members = config, engine, config.population
        encoder = "flat" if config.encoder == "auto" else config.encoder
        self.policy = PolicySpec(
            observation_space=observation_space,
            readings=choose_readings(observation_space, encoder, config.read_as, config.conventions),
            action_space=action_space,
            conventions=config.conventions,
            sizes=(),
            activation="",
            distribution="",
            encoder=encoder,
            channels=config.channels if encoder == "cnn" else (),
            memory=config.memory,
            memory_size=0 if config.memory == "none" else config.memory_size,
        )
        self.features = self.policy.features(with_privileged=True)
        self.actions = self.policy.actions()
        self.policy = dataclasses.replace(self.policy, distribution=self._distribution())
        self.feature_dtype = np.dtype(np.float32)
        """In which features are held until they are normalised."""
        if config.algorithm.normalise_observations:
            self.feature_dtype = self.features.exact_dtype
        self.trunk = (
            _checked_trunk(self.policy, self.members, engine.device) if self.policy.has_trunk else None
        )
        self.inputs = self.trunk.width + self.features.privileged if self.trunk else self.features.size
        """How many values a critic's MLP reads. The actor's leaves out the privileged ones at the end."""
        self.actor_inputs = self.inputs - self.features.privileged
        self.state: Arrays = {
            f"setting.{name}": np.broadcast_to(value, self.members).astype(float)
            for name, value in config.algorithm.tunables().items()
        }
        if config.limit_outliers:
            Outliers.add_to(self.state, self.members)
        self._optimiser: Optimiser | None = None

    @abc.abstractmethod
    def update(self, fragment: Fragment, number: int) -> Metrics:
        """Learn from the run's `number`th fragment, counted from 0."""

    @abc.abstractmethod
    def _distribution(self) -> str:
        """The policy's, by its name in `DISTRIBUTIONS`."""

    @abc.abstractmethod
    def _acting_parameters(self, number: int) -> np.ndarray:
        """[P, size]: the policy network and its distribution's extra values, for the `number`th fragment."""

    def weights(self, number: int) -> Weights:
        """A diverged member acts with zeros, so that it cannot upset simulators that others share."""
        weights = {"parameters": self._acting_parameters(number)}
        if self.trunk:
            weights["trunk"] = self.state["parameters"][:, self._trunk_columns]
        finite = np.all([np.isfinite(one).all(axis=1, keepdims=True) for one in weights.values()], axis=0)
        public = self.features.size - self.features.privileged
        normaliser = {name: contiguous(one[:, :public]) for name, one in self._normaliser().items()}
        return {name: np.where(finite, one, np.float32(0)) for name, one in weights.items()} | normaliser

    @property
    def outliers(self) -> Outliers | None:
        return Outliers.within(self.state) if f"{outliers.PREFIX}reward" in self.state else None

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

    def heritable_state(self) -> Arrays:
        """What a copy of a member takes along: not its settings, nor what concerns its own envs."""
        own = ("setting.", "env.", "metric_totals", outliers.PREFIX)
        return {name: array for name, array in self.read_state().items() if not name.startswith(own)}

    def change_members(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        """Overwrite some members' parts of the state, by its names."""
        state = self.read_state()
        for member, own in changes.items():
            for name, value in own.items():
                state[name][member] = value
        if self._optimiser:
            self._optimiser.push()

    def add_shaping(self, weights: Mapping[str, Any]) -> None:
        """Keep the env's reward weights as settings, so that they are saved and searched like the others."""
        for name, value in weights.items():
            self.state[f"setting.{name}"] = np.broadcast_to(value, self.members).astype(float)
        if weights and self.replay:
            self.state["env.replay_start"] = self.replay.start

    def settings_of(self, member: int) -> dict[str, float]:
        own = {name: array for name, array in self.state.items() if name.startswith("setting.")}
        return {name.removeprefix("setting."): float(array[member]) for name, array in own.items()}

    def forget_episodes(self) -> None:
        """The running episodes will not go on."""
        if self.replay:
            self.replay.cut()
        if "env.discounted_return" in self.state:
            self.state["env.discounted_return"][:] = 0

    def setting(self, name: str) -> np.ndarray:
        return self.state[f"setting.{name}"]

    def _keys(self, stream: Stream) -> np.ndarray:
        return stream_keys(self.config.seed, stream, self.members)[:, 0]

    def _specify(self, actor: Mlp, trunk_offset: int) -> None:
        self.policy = dataclasses.replace(self.policy, sizes=actor.sizes, activation=actor.activation)
        self._trunk_columns = slice(trunk_offset, trunk_offset + (self.trunk.size if self.trunk else 0))

    def _initial_trunk(self, generator: np.random.Generator) -> np.ndarray:
        return self.trunk.initial(generator) if self.trunk else np.zeros(0)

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
        if normalise and self.features.size:
            Moments.add_to(self.state, "observation", self.members, self.features.size)

    def _normaliser(self) -> Arrays:
        if "observation.mean" not in self.state:
            return {}
        moments, continuous = Moments.within(self.state, "observation"), self.features.continuous
        return {
            "mean": np.where(continuous, moments.mean, 0).astype(self.feature_dtype),
            "scale": np.where(continuous, moments.scale, 1).astype(np.float32),
        }

    def _observe(self, features: np.ndarray) -> None:
        """Add raw features [P, ..., F] to the normaliser."""
        if "observation.mean" not in self.state:
            return
        moments = Moments.within(self.state, "observation")
        batch = features.reshape(self.members, -1, self.features.size)
        mean, variance = summarise(batch)
        if self.outliers and outliers.may_hold_outliers(batch.shape[1], variance, moments.variance):
            mean, variance = summarise(self.outliers.limit_features(to_numpy(batch), moments.variance))
        moments.merge_summary(batch.shape[1], mean, variance)

    def _rewards(self, fragment: Fragment) -> np.ndarray:
        """[P, N, T] as learning takes them, before any scaling. Call it once per fragment."""
        return self.outliers.limit_rewards(fragment.reward) if self.outliers else fragment.reward

    def _raw(self, observations: Sequence[Any]) -> list[Any]:
        return self.trunk.pick(observations) if self.trunk else []

    def _run_on_torch(self, step: Any, batches: Any) -> np.ndarray:
        """Apply a `Step` to each batch on the torch engine, and return the summed metrics."""
        from corral.learning.torch_engine import Optimiser, TorchEngine

        assert isinstance(self.engine, TorchEngine)
        # The user's encoder may wait for the device, which a CUDA graph cannot record.
        graphs = self.policy.encoder in ("flat", "cnn")
        self._optimiser = self._optimiser or Optimiser(self.engine, step, self._trained, graphs)
        metrics = self._optimiser.run(batches)
        self._optimiser.pull(["parameters"])
        return self.engine.download(metrics)


def _checked_trunk(spec: PolicySpec, members: int, device: str) -> "Trunk":
    from corral.policy.torch.trunk import Trunk

    trunk = Trunk(spec, device)
    if members > 1:
        trunk.require_stackable(device)
    return trunk
