"""A learner of one policy: its parameters, its state and its experience."""

import abc
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from corral.config.algorithms import ReplayConfig
from corral.config.run import RunSettings
from corral.data.shared import Arrays
from corral.data.spaces import Description
from corral.devices.memory_account import MemoryAccount, Need, Use
from corral.learning.datasets import CHECKSUM, require_same_dataset
from corral.learning.demonstrations import FromReplayAndDemonstrations
from corral.learning.engines import Engine
from corral.learning.feature_scales import ORIGIN
from corral.learning.games import league
from corral.learning.learner import Learner, common_spec
from corral.learning.off_policy import REPLAY_START, FromReplay
from corral.learning.on_policy import FromFragments
from corral.learning.shards import Shard
from corral.policy import noise
from corral.policy.acting import Weights
from corral.policy.architecture import Architecture
from corral.policy.parameters import Mlp, Network
from corral.policy.spec import PolicySpec


class PolicyLearner(Learner):
    """Trains one policy for each member. A subclass says what the networks are, and makes the updates."""

    not_inherited = (*Learner.not_inherited, ORIGIN, CHECKSUM)
    experience: FromFragments | FromReplay
    """Makes batches of the fragments."""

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
        self.config, self.engine = config, engine
        self.algorithm: Any = config.algorithm
        """Its settings as the run began. For one in which members may differ, ask `setting`."""
        spec = self._specify(common_spec(config, observation_space, action_space, stored))
        shard = shard or Shard(slice(0, config.population), slice(0, config.envs_per_member))
        super().__init__(config, Architecture(spec, engine.device), engine, shard)
        self.trunk = self.architecture.trunk_form
        self._optimiser: Any = None
        """On the torch engine, once a subclass has made it: what holds the trained arrays on the device."""

        has_replay = isinstance(config.algorithm, ReplayConfig)
        from_replay = FromReplayAndDemonstrations if config.demonstrations else FromReplay
        self.experience = from_replay(self) if has_replay else FromFragments(self)
        self.fragment_steps = self.experience.fragment_steps
        self.overlaps = self.overlaps or has_replay
        self._account = account or MemoryAccount()
        self._account.reserve(self._needs())
        self.architecture.require_stackable(self.members)
        self._create_state()
        self.experience.allocate()
        if isinstance(self.experience, FromReplayAndDemonstrations):
            self.experience.open_dataset(self._account)
        self.replay, self.hindsight = self.experience.replay, self.experience.hindsight
        if self.hindsight:
            self.overlaps = False  # An update needs the envs.

    @abc.abstractmethod
    def _specify(self, common: PolicySpec) -> PolicySpec:
        """Add the algorithm's networks and distribution to what all policies have."""

    @abc.abstractmethod
    def _initial_parts(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """One member's first parameters by part, the trunk's aside. Parts that are left out start at 0."""

    def weights(self, number: int) -> Weights:
        weights = {"parameters": self.state["parameters"][:, self.architecture.acting_columns]}
        if self.trunk:
            weights["trunk"] = self.part("trunk")
        # A diverged member acts with zeros, so that it cannot upset simulators that others share.
        finite = np.all([np.isfinite(one).all(axis=1, keepdims=True) for one in weights.values()], axis=0)
        weights = {name: one.copy() for name, one in weights.items()}
        for one in weights.values():
            one[~finite[:, 0]] = 0
        return weights | self.experience.acting_weights(number)

    def diverged(self) -> np.ndarray:
        return np.asarray(~np.isfinite(self.state["parameters"]).all(axis=1))

    def read_state(self) -> Arrays:
        if self._optimiser:
            self._optimiser.pull()
        return self.state

    def state_to_save(self) -> Arrays:
        priorities = self.experience.priorities
        return self.read_state() | (priorities.held() if priorities else {})

    def state_from_saved(self, saved: Arrays) -> Arrays:
        priorities = self.experience.priorities
        return saved | (priorities.fitted(saved) if priorities else {})

    def write_state(self, changes: Arrays) -> None:
        require_same_dataset(self.state, changes, self.config.demonstrations)
        self._overwrite((name, slice(None), values) for name, values in changes.items())

    def change_members(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        self._overwrite(
            (name, member, value) for member, own in changes.items() for name, value in own.items()
        )

    def add_shaping(self, weights: Mapping[str, Any]) -> None:
        super().add_shaping(weights)
        if weights and self.replay:
            self.state[REPLAY_START] = self.replay.start

    def forget_rewards(self, members: list[int]) -> None:
        if isinstance(self.experience, FromReplay):
            self.experience.forget_rewards(members)

    def forget_episodes(self) -> None:
        self.experience.forget_episodes()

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
            Need("Fragments", Use.UPDATE, self.experience.fragment_bytes() * (1 + self.overlaps), fix),
            *(league.needs(self.members, config.past_selves, policy_bytes) if config.self_play else ()),
            self.experience.need(),
        ]

    def _create_state(self) -> None:
        parameters = np.zeros((self.members, self.parts.size), np.float32)
        for member, key in enumerate(self.experience.keys(noise.Stream.WEIGHTS)):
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

    def _add_trained(self, **arrays: np.ndarray) -> None:
        self.trained.update(arrays)
        self.state.update(arrays)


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
