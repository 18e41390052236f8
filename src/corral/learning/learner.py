"""What the rest of Corral sees of a learner: the population's state, and the weights that acting gets from it."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from corral.config.algorithms import ReplayConfig
from corral.config.networks import WITH_WINDOWS
from corral.config.run import RunSettings
from corral.data.masks import carries_mask, without_mask
from corral.data.shared import Arrays
from corral.data.spaces import Description
from corral.errors import warn
from corral.learning import outliers
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment
from corral.learning.hindsight import Hindsight
from corral.learning.outliers import Outliers
from corral.learning.replay import Replay
from corral.learning.shards import PER_ENV, Shard
from corral.policy.acting import NumpyActor, Weights
from corral.policy.actions import Actions
from corral.policy.architecture import Architecture
from corral.policy.normaliser import RSL_RL_MARGIN
from corral.policy.readings import choose_readings
from corral.policy.spec import PolicySpec

Metrics = dict[str, np.ndarray]
"""[P] each."""

SETTING = "setting."
"""Starts the name of a per-member setting in the state."""


class StepSize(NamedTuple):
    """How much one gradient step computes."""

    samples: int
    """Of all members together."""
    parameters: int
    """Of one member."""

    @property
    def work(self) -> int:
        return self.samples * self.parameters


class Learner(abc.ABC):
    """A population that learns from fragments.

    Everything that changes is in `state`, as arrays with a leading member axis, which both engines work on in
    place. So a snapshot is a copy of `state`, and replacing a member is an indexed copy.
    """

    fragment_steps: int
    replay: Replay | None = None
    hindsight: Hindsight | None = None
    info_keys: Sequence[str] = ()
    """The numbers of every step's info that its fragments must have."""
    numpy_actor: NumpyActor | None = None
    """Only on the fused engine."""
    overlaps = False
    """Whether the next fragment is collected during an update. Its policy is then exactly one update old."""
    not_inherited: tuple[str, ...] = (SETTING, PER_ENV, outliers.PREFIX)
    """The starts of the names of what a member keeps when it copies another."""
    fixed_settings: frozenset[str] = frozenset()
    """Per-member settings that cannot change once the networks are built."""
    warn: Callable[[str], None] = staticmethod(warn)
    """How it tells the user of something. A worker puts its own way here."""
    _least_progress = 0.0

    def __init__(self, config: RunSettings, architecture: Architecture, engine: Engine, shard: Shard) -> None:
        """It trains the `shard` of the population."""
        self.config = config
        self.engine = engine
        self.shard = shard
        self.process_group = shard.process_group
        self.members, self.envs = shard.shape
        self.architecture = architecture
        self.policy = dataclasses.replace(architecture.spec, constants=architecture.constants)
        self.features = architecture.features
        self.actions = architecture.actions
        self.parts = architecture.parts
        self.state: Arrays = {}
        self.trained: Arrays = {}
        """The arrays of the state that a gradient step changes."""
        self.revision = 0
        """How often something other than an update has changed the trained arrays."""

    @abc.abstractmethod
    def update(self, fragment: Fragment, number: int) -> Metrics:
        """Learn from the run's `number`th fragment, counted from 0."""

    @abc.abstractmethod
    def weights(self, number: int) -> Weights:
        """What the `number`th fragment acts with."""

    @abc.abstractmethod
    def diverged(self) -> np.ndarray:
        """[P] whether a member's parameters hold a NaN or an infinity."""

    @abc.abstractmethod
    def read_state(self) -> Arrays:
        """The state, brought up to date from the device."""

    @abc.abstractmethod
    def write_state(self, changes: Arrays) -> None:
        """Overwrite some arrays of the state, for all members."""

    @abc.abstractmethod
    def change_members(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        """Overwrite some members' parts of the state, by its names."""

    @abc.abstractmethod
    def forget_episodes(self) -> None:
        """The running episodes will not go on."""

    def collecting_weights(self, number: int) -> Weights:
        """As `weights`, with those of any opponents."""
        return self.weights(number)

    def gradient_steps(self) -> int:
        """How many gradient steps an update takes. 0 for a learner that does not pass over its fragments."""
        return 0

    def step_size(self) -> StepSize:
        """That of one gradient step. It is empty where no kernel could take the step."""
        return StepSize(0, 0)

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

    def state_to_save(self) -> Arrays:
        """The state as a snapshot holds it: without room that is still empty. These are views, not copies."""
        return self.read_state()

    def state_from_saved(self, saved: Arrays) -> Arrays:
        """What `state_to_save` gave, in the shapes that `write_state` takes."""
        return saved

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

    def from_student(self, student: PolicySpec, tensors: Arrays) -> Arrays:
        """A student's tensors, by their full names, in the form in which this learner's actor acts as it does."""
        return tensors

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

    def progress(self, number: int) -> float:
        """The share of the run that is done before the `number`th fragment. Every schedule follows it."""
        return min(max(self._steps_before(number) / self.config.step_limit, self._least_progress), 1)

    def note_progress(self, share: float) -> None:
        """So much of the run is done, however few its steps. The run's process tells it, which alone has the clock."""
        for learner in (self, *self.learners):
            learner._least_progress = share

    def _steps_before(self, number: int) -> int:
        """Each member's steps before the `number`th fragment."""
        return number * self.fragment_steps * self.config.envs_per_member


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
    critic_ignores = getattr(config.algorithm, "critic_ignores", ())
    follows_rsl_rl = config.algorithm.follows_rsl_rl
    is_narrow = isinstance(config.algorithm, ReplayConfig) and not Actions(action_space).categories
    return PolicySpec(
        observation_space=observation_space,
        readings=choose_readings(observation_space, encoder, config.read_as, known, critic_ignores),
        action_space=action_space,
        masked=masked,
        action_bound=config.action_bound,
        scales_open_actions=stored is None or stored.scales_open_actions,
        ignores_constants=stored is None or stored.ignores_constants,
        saves_counters=stored is None or stored.saves_counters,
        zeroes_padded_tokens=stored is not None and stored.zeroes_padded_tokens,
        encoder=encoder,
        channels=config.cnn_channels,
        kernel_sizes=config.kernel_sizes if encoder in WITH_WINDOWS else (),
        strides=config.strides if encoder in WITH_WINDOWS else (),
        critic_has_cnn=stored.critic_has_cnn if stored else follows_rsl_rl and bool(config.cnn_channels),
        normaliser_margin=stored.normaliser_margin if stored else RSL_RL_MARGIN * follows_rsl_rl,
        narrow_pictures=stored.narrow_pictures if stored else is_narrow,
        memory=config.memory,
        memory_layers=1 if config.memory == "none" else config.memory_layers,
        memory_size=0 if config.memory == "none" else config.memory_size,
        actor=config.actor,
        critic=config.critic,
    )
