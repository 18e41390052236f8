"""What every algorithm shares: the population's state, and the weights that acting gets from it."""

import abc
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from corral.config.networks import ENCODERS
from corral.config.run import RunSettings
from corral.data.masks import carries_mask, without_mask
from corral.data.shared import Arrays, layout_bytes
from corral.data.spaces import Description
from corral.data.tensors import contiguous, to_numpy
from corral.devices.memory_account import MemoryAccount, Need, Use
from corral.learning import outliers
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment
from corral.learning.games import league
from corral.learning.hindsight import Hindsight
from corral.learning.outliers import Outliers
from corral.learning.replay import Replay
from corral.learning.return_statistics import ReturnStatistics
from corral.learning.shards import PER_ENV, Shard
from corral.policy import noise
from corral.policy.acting import NumpyActor, Weights, extras_layout
from corral.policy.architecture import Architecture
from corral.policy.normaliser import Moments, observation_weights, summarise
from corral.policy.parameters import Mlp, Network
from corral.policy.readings import choose_readings
from corral.policy.spec import PolicySpec

Metrics = dict[str, np.ndarray]
"""[P] each."""

SETTING = "setting."
"""Starts the name of a per-member setting in the state."""


class Learner(abc.ABC):
    """A population that learns from fragments.

    Everything that changes is in `state`, as arrays with a leading member axis, which both engines work on in
    place. So a snapshot is a copy of `state`, and replacing a member is an indexed copy.
    """

    fragment_steps: int
    sequence_steps = 1
    """With memory: how many consecutive steps a gradient reaches through."""
    replay: Replay | None = None
    hindsight: Hindsight | None = None
    numpy_actor: NumpyActor | None = None
    """Only on the fused engine."""
    overlaps = False
    """Whether the next fragment is collected during an update. Its policy is then exactly one update old."""
    not_inherited: tuple[str, ...] = (SETTING, PER_ENV, outliers.PREFIX)
    """The starts of the names of what a member keeps when it copies another."""
    fixed_settings: frozenset[str] = frozenset()
    """Per-member settings that cannot change once the networks are built."""

    def __init__(
        self,
        config: RunSettings,
        observation_space: Description,
        action_space: Description,
        engine: Engine,
        shard: Shard | None = None,
        account: MemoryAccount | None = None,
        stored: PolicySpec | None = None,
    ) -> None:
        """With a `shard`, it trains only that part of the population. It reserves its memory in the `account`.

        Its networks read and act as those of `stored`, whose weights it is to be given.
        """
        self.config = config
        self.engine = engine
        self.shard = shard or Shard(slice(0, config.population), slice(0, config.envs_per_member))
        self.process_group = self.shard.process_group
        self.members = self.shard.members.stop - self.shard.members.start
        self.envs = self.shard.envs.stop - self.shard.envs.start
        self.revision = 0
        """How often something other than an update has changed the trained arrays."""
        self.policy = self._specify(common_spec(config, observation_space, action_space, stored))
        self.architecture = Architecture(self.policy, engine.device)
        self.policy = dataclasses.replace(self.policy, constants=self.architecture.constants)
        self.features = self.architecture.features
        self.actions = self.architecture.actions
        self.trunk = self.architecture.trunk
        self.parts = self.architecture.parts
        self._normalises = config.algorithm.normalise_observations is not False and self.features.size > 0
        self.feature_dtype = self.features.exact_dtype if self._normalises else np.dtype("f4")
        """In which features are held until they are normalised."""
        self.state: Arrays = {}
        self.trained: Arrays = {}
        """The arrays of the state that a gradient step changes."""
        self._optimiser: Any = None
        self._account = account or MemoryAccount()
        self._account.reserve(self._needs())
        self.architecture.require_stackable(self.members)
        self._create_state()

    @abc.abstractmethod
    def update(self, fragment: Fragment, number: int) -> Metrics:
        """Learn from the run's `number`th fragment, counted from 0."""

    @abc.abstractmethod
    def _specify(self, common: PolicySpec) -> PolicySpec:
        """Add the algorithm's networks and distribution to what all policies have."""

    @abc.abstractmethod
    def _initial_parts(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """One member's first parameters by part, the trunk's aside. Parts that are left out start at 0."""

    def weights(self, number: int) -> Weights:
        """What the `number`th fragment acts with."""
        weights = {"parameters": self.state["parameters"][:, self.architecture.acting_columns]}
        if self.trunk:
            weights["trunk"] = self.part("trunk")
        # A diverged member acts with zeros, so that it cannot upset simulators that others share.
        finite = np.all([np.isfinite(one).all(axis=1, keepdims=True) for one in weights.values()], axis=0)
        weights = {name: np.where(finite, one, np.float32(0)) for name, one in weights.items()}
        public = self.features.size - self.features.privileged
        return weights | {name: contiguous(one[:, :public]) for name, one in self._normaliser().items()}

    def collecting_weights(self, number: int) -> Weights:
        """As `weights`, with those of any opponents."""
        return self.weights(number)

    def gradient_steps(self) -> int:
        """How many gradient steps an update takes. 0 for a learner that does not pass over its fragments."""
        return 0

    def step_work(self) -> int:
        """One gradient step's samples times parameters, for all members. 0 where no kernel could take the step."""
        return 0

    def part(self, name: str) -> np.ndarray:
        """A view [P, size] of one part of the parameters, such as `actor`."""
        return self.state["parameters"][:, self.parts.columns(name)]

    def setting(self, name: str) -> np.ndarray:
        """[P] each member's present value of a setting."""
        return self.state[SETTING + name]

    def settings_of(self, member: int) -> dict[str, float]:
        names = [name for name in self.state if name.startswith(SETTING)]
        return {name.removeprefix(SETTING): float(self.state[name][member]) for name in names}

    @property
    def learners(self) -> Sequence["Learner"]:
        """Those that each train one policy for every member: itself, or one for each group of a game's agents."""
        return [self]

    @property
    def outliers(self) -> Outliers | None:
        return Outliers.within(self.state) if self.config.limit_outliers else None

    @property
    def _returns(self) -> ReturnStatistics:
        return ReturnStatistics(self.state, self.process_group)

    @property
    def has_own_losses(self) -> bool:
        """Whether a loss of the user's reads the batches."""
        return self.config.extra_loss is not None

    @property
    def has_own_code(self) -> bool:
        """Whether an update runs any code of the user's."""
        policy = self.policy
        return self.has_own_losses or policy.encoder not in ENCODERS or bool(policy.actor or policy.critic)

    @property
    def never_waits(self) -> bool:
        """Whether its networks and losses are sure not to wait for the device, which a CUDA graph cannot record."""
        return not self.has_own_code

    def diverged(self) -> np.ndarray:
        """[P] whether a member's parameters hold a NaN or an infinity."""
        return np.asarray(~np.isfinite(self.state["parameters"]).all(axis=1))

    def read_state(self) -> Arrays:
        """The state, brought up to date from the device."""
        if self._optimiser:
            self._optimiser.pull()
        return self.state

    def state_to_save(self) -> Arrays:
        """The state as a snapshot holds it: without room that is still empty. These are views, not copies."""
        return self.read_state()

    def state_from_saved(self, saved: Arrays) -> Arrays:
        """What `state_to_save` gave, in the shapes that `write_state` takes."""
        return saved

    def write_state(self, changes: Arrays) -> None:
        """Overwrite some arrays of the state, for all members."""
        self._overwrite((name, slice(None), values) for name, values in changes.items())

    def change_members(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        """Overwrite some members' parts of the state, by its names."""
        self._overwrite(
            (name, member, value) for member, own in changes.items() for name, value in own.items()
        )

    def heritable_state(self) -> Arrays:
        """What a copy of a member takes along: not its settings, nor what concerns its own envs."""
        return {
            name: array
            for name, array in self.read_state().items()
            if not name.startswith(self.not_inherited)
        }

    def start_from(self, changes: Arrays) -> None:
        """Before the first fragment: take over another agent's parameters and statistics."""
        self.write_state(changes)

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        """Keep these as per-member settings, so that they are saved and searched. One value serves for all."""
        for name, value in settings.items():
            by_member = np.broadcast_to(value, self.config.population)
            self.state[SETTING + name] = by_member[self.shard.members].astype(float)

    def add_shaping(self, weights: Mapping[str, Any]) -> None:
        """The env's reward weights become settings like the others."""
        self.add_settings(weights)

    def forget_rewards(self, members: list[int]) -> None:  # noqa: B027
        """These members' reward weights have changed, so the rewards that they have stored are out of date."""

    def forget_episodes(self) -> None:  # noqa: B027
        """The running episodes will not go on."""

    def _overwrite(self, changes: Iterable[tuple[str, Any, Any]]) -> None:
        changes = list(changes)
        touches_device = any(name in self.trained for name, _, _ in changes)
        # What is left alone must not go back to the device as it was long ago.
        state = self.read_state() if touches_device else self.state
        for name, members, values in changes:
            state[name][members] = values
        self.revision += touches_device
        if self._optimiser and touches_device:
            self._optimiser.push()

    def _needs(self) -> list[Need]:
        """All the large arrays that it will hold. It is asked before any of them exists."""
        config, acting = self.config, self.architecture.acting_columns
        parameter_bytes = 4 * self.members * self.parts.size
        policy_bytes = 4 * (acting.stop - acting.start + self.parts.sizes["trunk"])
        networks = functools.partial(Need, "The networks", fix="Use fewer members or narrower layers.")
        fix = f"Lower population, num_envs or {config.algorithm.prefix}fragment_steps."
        return [
            networks(Use.NETWORKS, 3 * parameter_bytes),  # With the optimiser's two moments.
            networks(Use.UPDATE, 5 * parameter_bytes),  # Gradients and temporaries.
            networks(Use.ACTING, self.members * policy_bytes),
            Need("Fragments", Use.UPDATE, self._fragment_bytes() * (1 + self.overlaps), fix),
            *(league.needs(self.members, config.past_selves, policy_bytes) if config.self_play else ()),
        ]

    def _fragment_bytes(self) -> int:
        """Each step has room for a final observation too."""
        if self.features.raw and self.engine.device != "cpu":
            return 0  # Pictures may stay on the GPU. Their source knows, and checks for room there.
        observation_bytes = sum(
            math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in self.features.leaves
        )
        observation_bytes += self.actions.options * self.policy.masked
        rows = self.members * self.envs
        steps = rows * self.fragment_steps
        return (2 * steps + rows) * observation_bytes + layout_bytes(extras_layout(self.policy), steps)

    def _create_state(self) -> None:
        parameters = np.zeros((self.members, self.parts.size), np.float32)
        for member, key in enumerate(self._keys(noise.Stream.WEIGHTS)):
            generator = np.random.default_rng(key)
            initial = self._initial_parts(generator)
            if self.trunk:
                initial["trunk"] = self.trunk.initial(generator)
            for name, values in initial.items():
                parameters[member, self.parts.columns(name)] = values
        self._add_trained(
            parameters=parameters,
            first_moments=np.zeros_like(parameters),
            second_moments=np.zeros_like(parameters),
            optimiser_steps=np.zeros(self.members, np.int64),
        )
        self.add_settings(self.config.algorithm.tunables())
        if self.config.limit_outliers:
            Outliers.add_to(self.state, self.members)
        if self._normalises:
            Moments.add_to(self.state, "observation", self.members, self.features.size)

    def _add_trained(self, **arrays: np.ndarray) -> None:
        self.trained.update(arrays)
        self.state.update(arrays)

    def _keys(self, stream: noise.Stream) -> np.ndarray:
        """[P] each member's random key in a stream. Each process of a process group has its own."""
        keys = noise.stream_keys(self.config.seed, stream, self.config.population, self.process_group.size)
        return keys[self.shard.members, self.process_group.rank]

    def _steps_before(self, number: int) -> int:
        """Each member's steps before the `number`th fragment."""
        return number * self.fragment_steps * self.config.envs_per_member

    def _normaliser(self) -> Arrays:
        return observation_weights(self.state, self.features.continuous, self.feature_dtype)

    def _observe(self, features: np.ndarray) -> None:
        """Add raw features [P, ..., F] to the normaliser."""
        if "observation.mean" not in self.state:
            return
        moments = Moments.within(self.state, "observation")
        batch = features.reshape(self.members, -1, self.features.size)
        mean, variance = summarise(batch)
        if self.outliers and outliers.may_hold_outliers(batch.shape[1], variance, moments.variance):
            mean, variance = summarise(self.outliers.limit_features(to_numpy(batch), moments.variance))
        moments.merge_summary(*self.process_group.pooled(batch.shape[1], mean, variance))

    def _rewards(self, fragment: Fragment) -> np.ndarray:
        """The rewards [P, N, T] with outliers limited, before any scaling. Call it once per fragment."""
        if not self.outliers:
            return fragment.reward
        return self.outliers.limit_rewards(fragment.reward, fragment.padding, self._returns.bearable_reward)

    def _raw_tables(self, observations: Sequence[Any]) -> dict[str, Any]:
        """The leaves that the encoder reads, by their names in a batch."""
        picked = self.trunk.pick(observations) if self.trunk else []
        return {f"raw.{index}": leaf for index, leaf in enumerate(picked)}

    def _mask_table(self, observations: Sequence[Any]) -> dict[str, Any]:
        """The observations' action mask [..., options] by its name in a batch. Empty if there is none."""
        return {"mask": observations[self.policy.mask_position]} if self.policy.masked else {}

    def _run_on_torch(self, step: Any, batches: Any, noise_number: int) -> Any:
        """Apply a `Step` to each batch on the torch engine, and return the summed metrics, on the device.

        Any random numbers that the user's code draws follow from the seed and `noise_number`.
        """
        self._optimiser = self._optimiser or self._make_optimiser(step)
        if not self.has_own_code:
            return self._optimiser.run(batches)
        return self._optimiser.run(batches, seed=self._own_code_seed(noise_number))

    def _own_code_seed(self, noise_number: int) -> int:
        generator = noise.generator_at(self.config.seed, noise.Stream.OWN_CODE, noise_number)
        return int(generator.integers(2**63)) + self.process_group.rank

    def _finish_on_torch(self, metrics: Any) -> np.ndarray:
        """After an update's last gradient step: fetch what acting needs, and the process group's metrics."""
        self._optimiser.pull_for_acting()
        return self.engine.download(self.process_group.mean(metrics))

    def _make_optimiser(self, step: Any) -> Any:
        from corral.learning.torch_engine import Optimiser

        return Optimiser(
            self.engine, step, self._optimised(), graphs=self.never_waits and self.process_group.size == 1
        )

    def _optimised(self) -> Arrays:
        """The state of a gradient step on the torch engine: views of the trained arrays."""
        return self.trained


def initial_parameters(
    network: Network, generator: np.random.Generator, last_gain: float | None
) -> np.ndarray:
    """One member's first parameters for a network.

    A plain MLP's are orthogonal with this gain in the last layer, or else uniform. The user's module has its own.
    """
    if not isinstance(network, Mlp):
        return network.initial(generator)  # type: ignore[attr-defined]
    if network.normalises_layers:
        return network.normal(generator)
    return network.uniform(generator) if last_gain is None else network.orthogonal(generator, last_gain)


def common_spec(
    config: RunSettings,
    observation_space: Description,
    action_space: Description,
    stored: PolicySpec | None = None,
) -> PolicySpec:
    """The part of a policy's spec that does not depend on the algorithm. It reads and acts as `stored` does."""
    encoder = "flat" if config.encoder == "auto" else config.encoder
    masked = carries_mask(observation_space)
    observation_space = without_mask(observation_space)
    known = stored.readings_for(observation_space) if stored else {}
    return PolicySpec(
        observation_space=observation_space,
        readings=choose_readings(observation_space, encoder, config.read_as, known),
        action_space=action_space,
        masked=masked,
        action_bound=config.action_bound,
        scales_open_actions=stored is None or stored.scales_open_actions,
        encoder=encoder,
        channels=config.cnn_channels,
        memory=config.memory,
        memory_size=0 if config.memory == "none" else config.memory_size,
        actor=config.actor,
        critic=config.critic,
    )
