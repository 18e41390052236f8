"""The learners that run a `corral.Algorithm`: one on fragments, and one on replay. Importing them needs no torch."""

import dataclasses
import difflib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from corral.data.shared import Arrays
from corral.data.tensors import library_of, loaded_torch, to_numpy
from corral.errors import ConfigError
from corral.learning.engines import FusedEngine
from corral.learning.experience import TRANSITION_FIELDS
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.learning.off_policy import FromReplay
from corral.learning.on_policy import COST_FIELDS, ESTIMATES, FromFragments, PreparedFragment, Signals
from corral.learning.policy_learner import PolicyLearner
from corral.policy import noise
from corral.policy.acting import Weights
from corral.policy.architecture import Architecture
from corral.policy.spec import PolicySpec

if TYPE_CHECKING:
    from corral.algorithms.own.step import GradientStep
    from corral.policy.torch.agent import StackedAgent

_ADAMS_ARRAYS = ("parameters", "first_moments", "second_moments")
_SMALL_UPDATE = 5_000_000
"""In parameters times samples. Such an update gains less from one more thread than the actor beside it loses."""


class AgentLearner(PolicyLearner):
    """What the two learners below share.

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

    @property
    def never_waits(self) -> bool:
        if self.is_built_in:
            return not self._has_own_code
        has_own_networks = {"encoder", "actor", "critic"} & {*self.policy.own_code}
        return self._step.findings.is_stackable and not has_own_networks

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

    def _progress(self, number: int) -> float:
        """The share of the run that is done before the `number`th fragment."""
        return min(self._steps_before(number) / self.config.steps, 1)

    def _settings_table(self, number: int) -> np.ndarray:
        """[P, settings + 1] for the `number`th fragment. The last column is the run's progress."""
        progress = np.full(self.members, self._progress(number))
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
            graphs = self.never_waits and self.process_group.size == 1
            self._optimiser = Optimiser(self.engine, self._step, self._optimised(), graphs)
        return self._optimiser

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


class FragmentsLearner(AgentLearner):
    """Runs an algorithm that learns from fragments, in epochs of shuffled minibatches."""

    experience: FromFragments
    batch_fields = (*TRANSITION_FIELDS, *ESTIMATES)
    _number = 0
    """Of the fragment that it is learning from."""

    def update(self, fragment: Fragment, number: int) -> Metrics:
        self._number = number
        samples = math.prod(fragment.reward.shape[1:])
        order = self.experience.shuffled(number, self._epochs(), samples)
        batch = self.prepare(fragment)
        metrics = self._optimise(batch.tables, order, number, fragment.filled)
        metrics["learning_rate"] = self.setting("learning_rate") * self._rate_share(number)
        has_value = self.is_built_in or self._agent.has_value
        return metrics | ({"explained_variance": batch.explained_variance} if has_value else {})

    def prepare(self, fragment: Fragment) -> PreparedFragment:
        return self.experience.prepare(fragment, self._values, self._signals())

    def gradient_steps(self) -> int:
        samples = self.experience.samples
        return self._epochs() * math.ceil(samples / self._minibatch(samples))

    def _epochs(self) -> int:
        return self.algorithm.epochs

    def _minibatch(self, samples: int) -> int:
        """The size of a minibatch, out of so many samples. It is whole sequences."""
        steps = self.experience.sequence_steps
        return max(self.process_group.part_of(self.algorithm.minibatch) // steps, 1) * steps

    def _minibatch_in(self, order: Any) -> int:
        """How many entries of an `order` make a minibatch, mirror images included."""
        copies = self.experience.copies
        return copies * self._minibatch(order.shape[-1] // copies)

    def _rate_share(self, number: int) -> float:
        """What the learning rates are multiplied by after the `number`th fragment."""
        return self.experience.remaining_share(self._steps_before(number))

    def _optimise(self, tables: Arrays, order: Any, number: int, filled: Any) -> Metrics:
        """Take a gradient step on each minibatch. A share of the samples is `filled`, and the rest are padding."""
        return self._means(self._descend_on(self._minibatches(tables, order), number))

    def _minibatches(self, tables: Arrays, order: Any) -> Iterator[Any]:
        """Of the tables [P, n, ...], in `order` [P, epochs, n], on the device."""
        from corral.learning.batches import minibatches

        upload = self.engine.upload
        on_device = {name: upload(table) for name, table in tables.items()}
        return minibatches(on_device, upload(order).long(), self._minibatch_in(order))

    def _descend_on(self, batches: Iterable[Arrays], number: int) -> Any:
        constants = self._constants(number, self._rate_share(number))
        return self._descend(batches, number * self.gradient_steps(), constants)

    def _values(self, inputs: Any, members: np.ndarray, method: str = "value") -> Any:
        """[rows] from the critic's inputs [rows, width]. `members` [rows] is in rising order."""
        if self.is_built_in:
            read = self.architecture.for_critic(inputs)
            return self.engine.run(self.architecture.critic, self.part("critic"), members, read)[:, 0]
        if not (hasattr(self._agent.template, method) and len(members)):
            return np.zeros(len(members), np.float32)
        from corral.policy.torch.networks import Padding

        padding = Padding(members, self.members, self.engine.device)
        parameters = self.engine.upload(self.state["parameters"][:, self.architecture.acting_columns])
        settings = self.engine.upload(self._settings_table(self._number))
        with loaded_torch().no_grad():
            return padding.rows(self._agent.values(parameters, settings, padding.pad(inputs), method=method))

    def _signals(self) -> Signals:
        if self.is_built_in:
            return Signals()
        rewards, costs = (
            functools.partial(self._signal, name) if self._agent.has_method(name) else None
            for name in ("rewards", "costs")
        )
        return Signals(rewards, costs, functools.partial(self._values, method="cost_value"))

    def _signal(self, method: str, tables: Arrays) -> Any:
        on_device = {name: self.engine.upload(table) for name, table in tables.items()}
        parameters = self.engine.upload(self.state["parameters"])
        settings = self.engine.upload(self._settings_table(self._number))
        with self._seeded_for_signals(self._number * self.gradient_steps()):
            result = self._step.losses.fragment_signal(method, parameters, settings, on_device)
        if self._agent.module.state.buffers:
            self.write_state({"parameters": self.engine.download(parameters)})
        return result


class ReplayLearner(AgentLearner):
    """Runs an algorithm that learns from replay."""

    experience: FromReplay
    batch_fields: tuple[str, ...] = (*TRANSITION_FIELDS, "weight")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.is_built_in:
            return
        if self.members * self.algorithm.batch * self.parts.size < _SMALL_UPDATE and not self.config.threads:
            self.engine.threads = max(self.engine.threads - 1, 1)
        if self._step.findings.prioritises:
            self.experience.use_priorities(self._account)
            self._step.priorities = loaded_torch().zeros(
                self.members, self.experience.batch, device=self.engine.device
            )

    def update(self, fragment: Fragment, number: int) -> Metrics:
        self._new_priorities: list[Any] = []
        """[P, updates, B] each, for the batches of this fragment so far."""
        self.experience.store(fragment)
        chunks = self.experience.due(number)
        metrics = self._run_updates(chunks, number) if chunks else {}
        if self.experience.priorities and self._new_priorities:
            joined = library_of(self._new_priorities[0]).concatenate(self._new_priorities, axis=1)
            self.experience.priorities.assign(to_numpy(joined))
        return self.experience.in_env_units(metrics)

    def step_work(self) -> int:
        return self.members * self.experience.batch * self.parts.size

    def _run_updates(self, chunks: list[range], number: int) -> Metrics:
        return self._means(self._descend_on(chunks, number))

    def _descend_on(self, chunks: list[range], number: int) -> Any:
        totals: list[Any] = []
        for chunk in chunks:
            sampled = self._sample(chunk)
            if not totals:
                self._allow_for_own_rewards(sampled, number)
                constants = self._constants(number, self._rate_share(number))
            totals.append(self._descend(self._batches(sampled), chunk.start, constants))
        return loaded_torch().stack(totals).sum(dim=0)

    def _allow_for_own_rewards(self, sampled: Any, number: int) -> None:
        """A scale that followed the env's rewards alone would be huge where those are all 0, as in a sparse task."""
        if not (self.experience.normalises_returns and self._agent.has_method("rewards")):
            return
        batch: Any = {name: table[:, 0] for name, table in sampled.items()} | self._constants(number, 1)
        with self._seeded_for_signals(number):
            change = self._step.losses.reward_change(self._torch_optimiser().state, batch)
        self.experience.allow_for_rewards(self.engine.download(change))

    def _constants(self, number: int, rate_share: Any) -> Arrays:
        return super()._constants(number, rate_share) | {"reward_scale": self.experience.batch_reward_scale()}

    def _sample(self, updates: range) -> Arrays:
        return self.experience.sample(updates)

    def _batches(self, sampled: Any) -> Iterator[Any]:
        from corral.learning.batches import single_batches

        for batch in single_batches(sampled):
            yield batch
            if self._step.priorities is not None:  # By now the step on that batch has been taken.
                self._new_priorities.append(self._step.priorities[:, None].clone())

    def _rate_share(self, number: int) -> np.ndarray:
        """[P] what the learning rates are multiplied by after the `number`th fragment."""
        is_linear = self.algorithm.learning_rate_schedule == "linear"
        return ~self.experience.too_empty() * (1 - self._progress(number) if is_linear else 1)
