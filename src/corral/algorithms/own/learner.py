"""Joins a `corral.Algorithm` to a learner's state and to its gradient step. Importing it needs no torch."""

import dataclasses
import difflib
import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from corral.data.shared import Arrays
from corral.data.tensors import loaded_torch
from corral.errors import ConfigError
from corral.learning.engines import FusedEngine
from corral.learning.learner import Metrics
from corral.learning.on_policy import COST_FIELDS, FromFragments
from corral.learning.policy_learner import PolicyLearner
from corral.policy import noise
from corral.policy.acting import Weights
from corral.policy.architecture import Architecture
from corral.policy.spec import PolicySpec

if TYPE_CHECKING:
    from corral.algorithms.own.step import GradientStep
    from corral.policy.torch.agent import StackedAgent

_ADAMS_ARRAYS = ("parameters", "first_moments", "second_moments")


class AgentLearner(PolicyLearner):
    """What `FragmentsLearner` and `ReplayLearner` share.

    A learner with a `built_in` class declares its networks in the spec. Given no class, it runs that one, and its
    policy is the declared networks, which act, and on the fused engine also learn, without torch.
    """

    built_in = ""
    """The import name of the class whose networks `_declare` describes."""
    joins_networks = False
    """Whether the `built_in` class's networks are one to the optimiser, as they are to its kernel."""
    batch_fields: tuple[str, ...]
    """Those that the trial makes up for its `Batch`, beside any of `costs`."""

    def __init__(self, algorithm: Any, *arguments: Any) -> None:
        self._algorithm_class = algorithm
        self.is_built_in = algorithm is None
        self.joins_networks = self.joins_networks and self.is_built_in
        super().__init__(*arguments)
        if self.is_built_in and isinstance(self.engine, FusedEngine):
            return
        learned = self.architecture
        if self.is_built_in:
            learned = Architecture(
                self._with_class(self.architecture.spec, self.built_in), self.engine.device
            )
        assert learned.agent is not None
        self._agent: StackedAgent = learned.agent
        self.fixed_settings = frozenset(self._agent.read_in_build & {*self._member_settings})
        self._require_alike_in_build()
        self._step: GradientStep = self._make_step(learned)
        self.experience.serve_requests(self._account)
        self.info_keys = self.experience.requests.info_keys
        if not self.is_built_in:
            self._add_trained(optimiser_steps=np.zeros((self.members, len(self._step.trained)), np.int64))
            self._refuse_misspelt_rates()

    def _declare(self, common: PolicySpec) -> PolicySpec:
        """Add the `built_in` class's distribution, and the form of its networks, to what all policies have."""
        raise NotImplementedError

    def _declared_values(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """One member's first parameters for the declared parts."""
        return {}

    def _step_class(self) -> "type[GradientStep]":
        from corral.algorithms.own.step import GradientStep

        return GradientStep

    def _make_step(self, learned: Architecture) -> "GradientStep":
        from corral.algorithms.own.losses import Losses

        losses = Losses(
            learned,
            self.process_group,
            self.experience.requests,
            sequence_steps=self.experience.sequence_steps,
            extra_loss=self.config.extra_loss,
            is_built_in=self.is_built_in,
            joins_networks=self.joins_networks,
            mirrors=self.experience.mirrors if isinstance(self.experience, FromFragments) else (),
        )
        first = (self._settings_table(0), self._first_parameters(learned))
        settings, parameters = (loaded_torch().as_tensor(one, device=self.engine.device) for one in first)
        fields = self.batch_fields + (COST_FIELDS if self._agent.has_method("costs") else ())
        return self._step_class()(losses, fields, settings, parameters)

    def _first_parameters(self, learned: Architecture) -> np.ndarray:
        """[P, size] in the layout of the class's own networks, for the trial. One that the state lacks is zeros."""
        parts = [
            self.part(name) if name in self.parts.sizes else np.zeros((self.members, size), np.float32)
            for name, size in learned.parts.sizes.items()
        ]
        return np.concatenate(parts, axis=1)

    @functools.cached_property
    def _member_settings(self) -> tuple[str, ...]:
        return tuple(self.algorithm.tunables())

    def _refuse_misspelt_rates(self) -> None:
        """Refuse a setting `NAME_learning_rate` whose NAME is nearly, but not quite, a network's.

        A rate that is far from every network's name may be for the algorithm's own use.
        """
        for name in self._member_settings:
            network, suffix, _ = name.partition("_learning_rate")
            is_unknown = suffix and network not in self._agent.parts.sizes
            if is_unknown and (nearest := difflib.get_close_matches(network, self._step.trained, 1, 0.75)):
                problem = f"has {name}, but there is no network {network}"
                raise self._agent.mistake(
                    "defaults", f"{problem}. Did you mean {nearest[0]}{suffix}? If not, rename it"
                )

    def weights(self, number: int) -> Weights:
        settings = {} if self.is_built_in else {"settings": self._settings_table(number)}
        return super().weights(number) | settings

    def start_from(self, changes: Arrays) -> None:
        parameters = changes["parameters"].copy()
        for target, network in ({} if self.is_built_in else self._step.findings.followed).items():
            parameters[..., self.parts.columns(target)] = parameters[..., self.parts.columns(network)]
        super().start_from(changes | {"parameters": parameters})

    def _specify(self, common: PolicySpec) -> PolicySpec:
        declared = common
        if self.built_in:
            hidden, critic_hidden = self.algorithm.hidden, self.algorithm.critic_hidden
            declared = dataclasses.replace(
                self._declare(common),
                hidden=hidden,
                critic_hidden=hidden if critic_hidden is None else critic_hidden,
                activation=self.algorithm.activation,
            )
        if self.is_built_in:
            return declared
        spec = self._with_class(declared, self._algorithm_class)
        built = Architecture(spec, self.engine.device)
        assert built.agent is not None
        layers = [(part, list(own.items())) for part, own in built.parts.shapes.items() if self.built_in]
        return dataclasses.replace(spec, distribution=built.agent.distribution_name, layers=layers)

    def _with_class(self, spec: PolicySpec, algorithm: Any) -> PolicySpec:
        shared = self.algorithm.as_dict()
        first = {name: float(np.ravel(shared[name])[0]) for name in self._member_settings}
        return dataclasses.replace(
            spec,
            algorithm=algorithm,
            algorithm_settings=shared | first,
            member_settings=self._member_settings,
        )

    def _initial_parts(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        declared = self._declared_values(generator)
        agent = self.architecture.agent
        if agent is None:
            return declared
        if declared:  # Then the trunk gets the numbers that it would get with the built-in class.
            generator = np.random.Generator(generator.bit_generator.jumped())  # type: ignore[attr-defined]
        flat = agent.initial(generator, declared)
        return {name: flat[agent.parts.columns(name)] for name in agent.parts.sizes}

    def _optimised(self) -> Arrays:
        """The state of a gradient step on the torch engine: views of the trained arrays.

        Unless they are joined, each network is a view of its own, so that a step touches only those it changes.
        """
        if self.joins_networks:
            return self.trained
        views = {
            f"{name}.{array}": self.state[array][:, self.parts.columns(name)]
            for name in self.parts.sizes
            for array in (_ADAMS_ARRAYS if name in self._step.trained else ("parameters",))
        }
        views |= {name: array for name, array in self.trained.items() if name not in _ADAMS_ARRAYS}
        if not self.is_built_in:
            counts = zip(self._step.trained, views.pop("optimiser_steps").T, strict=True)
            views |= {f"{name}.optimiser_steps": count for name, count in counts}
        return views

    def _settings_table(self, number: int) -> np.ndarray:
        """[P, settings + 1] for the `number`th fragment. The last column is the run's progress."""
        progress = np.full(self.members, self.progress(number))
        return np.stack([*map(self.setting, self._member_settings), progress], axis=1, dtype=np.float32)

    def _constants(self, number: int, rate_share: Any) -> Arrays:
        """What all batches after the `number`th fragment share, with the learning rates times `rate_share`."""
        rates = [self._rate(network) * rate_share for network in self._step.trained]
        constants = {
            "settings": self._settings_table(number),
            "rates": np.stack(rates, axis=1, dtype=np.float32),
        }
        for name, setting in (("limit", "max_gradient_norm"), ("decay", "weight_decay")):
            if setting in self._member_settings:
                constants[name] = self.setting(setting).astype(np.float32)
        return {name: self.engine.upload(table) for name, table in constants.items()}

    def _rate(self, network: str) -> np.ndarray:
        """[P] a network's learning rate, before any schedule."""
        name = f"{network}_learning_rate"
        return self.setting(name if name in self._member_settings else "learning_rate")

    def _descend(self, batches: Iterable[Arrays], first_step: int, constants: Arrays) -> Any:
        """Take a gradient step on each batch. Returns the summed metrics, on the device."""
        whole = (
            {**batch, **constants, "turn": self._step.turn(step)}
            for step, batch in enumerate(batches, first_step)
        )
        seed = self._own_code_seed(first_step) if self._has_own_code else None
        return self._torch_optimiser().run(whole if first_step else self._warming_up(whole), seed)

    def _torch_optimiser(self) -> Any:
        from corral.learning.torch_engine import Optimiser

        if self._optimiser is None:
            self._optimiser = Optimiser(self.engine, self._step, self._optimised())
            if self.process_group.size == 1:
                self._speed_up(self._optimiser)
        return self._optimiser

    def _speed_up(self, optimiser: Any) -> None:
        from corral.policy.torch.compiling.watch import PythonWatch

        losses, priorities = self._step.losses, self._step.priorities
        watch = PythonWatch(losses.architecture, losses.extra_loss)
        optimiser.speed_up(
            watch if self._has_own_code or self.config.compile else None,
            compiles=bool(self.config.compile),
            outputs=[] if priorities is None else [priorities],
            warn=self.warn,
        )

    @property
    def _has_own_code(self) -> bool:
        """Whether an update runs any code of the user's."""
        return self.config.extra_loss is not None or bool(self.policy.own_code)

    def _own_code_seed(self, noise_number: int) -> int:
        """Any random numbers that the user's code draws follow from the run's seed and `noise_number`."""
        generator = noise.generator_at(self.config.seed, noise.Stream.OWN_CODE, noise_number)
        return int(generator.integers(2**63)) + self.process_group.rank

    def _warming_up(self, batches: Iterator[Any]) -> Iterator[Any]:
        for first in itertools.islice(batches, 1):
            self._step.losses.warm_up(self._torch_optimiser().state, first)
            yield first
        yield from batches

    def _seeded_for_signals(self, noise_number: int) -> AbstractContextManager[None]:
        """For `rewards` and `costs` outside a gradient step."""
        from corral.policy.torch.seeding import seeded

        return seeded(self._own_code_seed(noise_number) + 1, self.engine.device)

    def _sums_and_counts(self, totals: Any) -> tuple[Metrics, Metrics]:
        """End an update. From its summed metrics: each one's sum, and how many gradient steps that is over."""
        self._optimiser.pull_for_acting()
        table = self.engine.download(self.process_group.mean(totals))
        halves = np.split(table.astype(float), 2, axis=1)
        sums, counts = (dict(zip(self._step.metric_names, half.T, strict=True)) for half in halves)
        return sums, counts

    def _means(self, totals: Any) -> Metrics:
        sums, counts = self._sums_and_counts(totals)
        return {name: sums[name] / counts[name] for name in sums}

    def _require_alike_in_build(self) -> None:
        """Refuse members that differ, now or later, in a setting that `build` has read."""
        config = self.config
        scheduled = {name for entry in config.schedule for name in entry}
        for name in sorted(self.fixed_settings):
            if name in config.search or name in scheduled or np.ptp(self.setting(name)):
                raise ConfigError(
                    f"{self._algorithm_class.__name__}.build reads {name}, so it is the same for all members for the "
                    "whole run. Give it one value, or read it in act and loss instead."
                )
