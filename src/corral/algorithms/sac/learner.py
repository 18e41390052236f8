"""SAC for a population: its networks, its noise and its targets, and its updates on either engine."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from corral.algorithms.own.replay_learner import ReplayLearner
from corral.algorithms.sac import upkeep
from corral.algorithms.sac.settings import SACConfig
from corral.algorithms.sac.students import squashed_actor
from corral.data.shared import Arrays
from corral.data.spaces import leaves
from corral.data.tensors import contiguous, library_of, to_numpy
from corral.errors import ConfigError, warn
from corral.learning.critic_warm_up import actor_share
from corral.learning.engines import FusedEngine
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.learning.policy_learner import initial_parameters
from corral.learning.replay import Outcomes
from corral.policy import noise
from corral.policy.normaliser import VALUE_LIMIT
from corral.policy.parameters import Mlp
from corral.policy.spec import PolicySpec

if TYPE_CHECKING:
    from corral.algorithms.own.step import GradientStep

_SMALLEST_TEMPERATURE = 1e-30
"""Stands for 0, whose logarithm would look like divergence."""
_FIRST_REACH = 0.05
"""How far from the replayed actions the critics may draw the actor after their warm-up. It grows with the steps."""
_MEANS_OVER_SAMPLES = ("critic_loss", "actor_loss", "entropy", "value")
"""The engines count a sample that is no step as 0 in these."""
_HAS_ONE_CRITIC = "has_one_critic"
"""Names [P] in the state, with `second_critic` at auto: whether no episode terminated before the first update."""
_CRITICS_ARRAYS = (
    "critic.parameters",
    "critic.first_moments",
    "critic.second_moments",
    "target_critic.parameters",
)


class KernelSettings(NamedTuple):
    """The columns of a table [P, columns], in the order that the kernel has them."""

    actor_rate: Any
    critic_rate: Any
    temperature_rate: Any
    gamma: Any
    tau: Any
    reward_scale: Any
    target_entropy: Any
    """Of all action dimensions together."""
    pull: Any
    """One over how far the critics may draw the actor from the replayed actions, or 0 for any distance."""
    critics: Any
    """How many are in use: both, or only the first."""


class KernelTotals(NamedTuple):
    """The same for the sums over the updates."""

    critic_loss: Any
    actor_loss: Any
    entropy: Any
    value: Any


class SACLearner(ReplayLearner):
    """Only the critics' loss trains the trunk (Yarats et al. 2021), and it has a target as they do."""

    algorithm: SACConfig
    built_in = "corral:SAC"
    batch_fields = (*ReplayLearner.batch_fields, "noise", "next_noise", "target_observation", "pull")
    _actor_share = 1.0
    """Of their rates, for the present fragment: that of the actor, and of the trunk and temperature that go with it."""
    _pull = 0.0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._followed = self.parts.columns("critic" if self.is_built_in else "trunk", "trunk")
        """What `targets` follows. A subclass has its target critics among its own networks."""
        self._add_trained(targets=self.state["parameters"][:, self._followed].copy())
        self._noise_keys = self.engine.noise_keys(self.experience.keys(noise.Stream.UPDATE_NOISE))
        if self.algorithm.second_critic == "auto" and self._is_declared("critic", "target_critic"):
            self.state[_HAS_ONE_CRITIC] = np.ones(self.members, bool)

    def update(self, fragment: Fragment, number: int) -> Metrics:
        steps, warm_up_steps = (
            self.experience.steps_after_warm_up(number),
            self.algorithm.critic_warm_up_steps,
        )
        self._actor_share = actor_share(
            steps, self.fragment_steps * self.config.envs_per_replay, warm_up_steps
        )
        self.experience.holds_normaliser = self._actor_share == 0
        self._pull = warm_up_steps / max(steps, warm_up_steps, 1) / _FIRST_REACH
        if _HAS_ONE_CRITIC in self.state and self.experience.updates_before(number) == 0:
            terminations = np.mean(fragment.terminated & fragment.valid, axis=(1, 2))
            self.state[_HAS_ONE_CRITIC] &= self.experience.process_group.mean(terminations) == 0
        return super().update(fragment, number)

    def from_student(self, student: PolicySpec, tensors: Arrays) -> Arrays:
        return squashed_actor(student, tensors, self.policy)

    def start_from(self, changes: Arrays) -> None:
        """An agent with two critics keeps both. It acts in the warm-up, and may be too good to terminate there."""
        super().start_from(changes | {"targets": changes["parameters"][..., self._followed]})
        if _HAS_ONE_CRITIC in self.state:
            first, second = np.split(self.part("critic"), 2, axis=1)
            self.state[_HAS_ONE_CRITIC] &= np.isclose(first, second, atol=1e-4).all(axis=1)

    def _declare(self, common: PolicySpec) -> PolicySpec:
        self.algorithm.require_returns_within_atoms()
        actions = common.actions()
        if actions.categories:
            choice = next(leaf for leaf in leaves(common.action_space) if leaf.space["kind"] != "Box")
            subject = f"{choice.label('action')} is" if choice.path else "this env's are"
            raise ConfigError(
                f"SAC needs Box actions, but {subject} {choice.space['kind']}. Set algo to ppo."
            )
        if not actions.bounded.all():
            entry = np.flatnonzero(~actions.bounded)[0]
            raise ConfigError(
                f"SAC needs finite action bounds, and action[{entry}] lacks one. Set action_bound, or set algo to ppo."
            )
        return dataclasses.replace(
            common,
            distribution="squashed",
            normalises_layers=self.algorithm.normalise_layers,
            noise_steps=self.algorithm.noise_steps,
            critics=2,
            critic_outputs=self.algorithm.critic_atoms,
            critics_read_action=True,
            scalars=("log_temperature",),
        )

    def _declared_values(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        actor = initial_parameters(self.architecture.actor, generator, None)
        critics = [
            initial_parameters(self.architecture.critic, generator, None) for _ in range(self.policy.critics)
        ]
        log_temperature = np.log([self.algorithm.initial_temperature])
        return {"actor": actor, "critic": np.concatenate(critics), "log_temperature": log_temperature}

    def _step_class(self) -> "type[GradientStep]":
        from corral.algorithms.sac.step import SharedCountStep

        return SharedCountStep if self.is_built_in else super()._step_class()

    def _optimised(self) -> Arrays:
        views = super()._optimised()
        targets = views.pop("targets")
        critics, trunk = np.split(targets, [targets.shape[1] - self.parts.sizes["trunk"]], axis=1)
        return {"target_critic.parameters": critics, "target_trunk.parameters": trunk} | views

    def _sample(self, updates: range) -> Arrays:
        """With the `noise` and `next_noise` from which the actor draws."""
        batches = super()._sample(updates)
        self._valid_shares.append(Outcomes.of(batches["outcomes"]).valid.mean(-1))
        batch, width = self.experience.batch, self.actions.width
        unit = noise.normal(self._noise_keys, updates.start, len(updates), 2 * batch * width)
        halves = unit.reshape(self.members, len(updates), 2, batch, width)
        batches["noise"] = self.engine.upload(contiguous(halves[:, :, 0]))
        batches["next_noise"] = self.engine.upload(contiguous(halves[:, :, 1]))
        return batches

    def _rate(self, network: str) -> np.ndarray:
        """A network with no rate of its own has the critics'."""
        if network == "log_temperature" and self.algorithm.temperature is not None:
            return np.zeros(self.members)
        name = f"{network}_learning_rate"
        rate = self.setting(name if name in self._member_settings else "critic_learning_rate")
        return rate * self._actor_share if network in ("actor", "trunk", "log_temperature") else rate

    def _constants(self, number: int, rate_share: Any) -> Arrays:
        """In a loss, `reward_scale` includes the scale of `normalise_rewards`, and `target_entropy` its extra."""
        table = self._settings_table(number)
        table[:, self._member_settings.index("reward_scale")] = self._reward_scale()
        table[:, self._member_settings.index("target_entropy")] = self._target_entropy(number)
        tables = {"settings": table}
        if self._pull:
            tables["pull"] = np.full((self.members, self.experience.batch), self._pull, np.float32)
        return super()._constants(number, rate_share) | {
            name: self.engine.upload(one) for name, one in tables.items()
        }

    def _target_entropy(self, number: int) -> np.ndarray:
        """[P] for each action dimension, after the `number`th fragment."""
        return self.setting("target_entropy") + self.algorithm.extra_entropy * (1 - self.progress(number))

    def _reward_scale(self) -> np.ndarray:
        scale, prefix = self.setting("reward_scale"), self.algorithm.prefix
        if self.algorithm.critic_atoms > 1 and (scale > 1).any():  # As PBT may make it.
            warn(
                f"{prefix}reward_scale is now over 1, so critics with {prefix}critic_atoms clip the largest "
                "returns. Lower it."
            )
        return scale * self.experience.return_scale

    def _run_updates(self, chunks: list[range], number: int) -> Metrics:
        has_temperature = self.parts.sizes["log_temperature"] == 1
        if has_temperature and self.algorithm.temperature is not None:
            self._fix_temperature()
        self._valid_shares: list[Any] = []
        """[P, updates] each: how much of every batch so far is valid."""
        self._keep_up_weights()
        if isinstance(self.engine, FusedEngine):
            settings = np.stack(self._kernel_settings(number), axis=1, dtype=np.float32)
            each = [self._optimise_fused(self.engine, updates, settings) for updates in chunks]
            sums = KernelTotals(*np.sum(each, axis=0, dtype=float).T)._asdict()
            counts = None
            self._copy_lone_critics(self._trained_views())  # The kernel has left their twins behind.
        else:
            sums, counts = self._sums_and_counts(self._descend_on(chunks, number))
            sums.pop("log_temperature_loss", None)
        metrics = self._means_of_steps(sums, counts, chunks[0].start)
        if has_temperature:
            metrics["temperature"] = np.exp(self.part("log_temperature")[:, 0])
        return metrics

    @property
    def _has_one_critic(self) -> np.ndarray:
        """[P] whose second critic is only a copy of the first, so that the lower of their values is the first's."""
        return self.state.get(_HAS_ONE_CRITIC, np.zeros(self.members, bool))

    def _is_declared(self, part: str, *targets: str) -> bool:
        """Whether a part and its targets have the declared layout. A subclass may have built others."""
        declared = self.architecture.declared_parts.shapes[part]
        return self.is_built_in or all(self.parts.shapes.get(name) == declared for name in (part, *targets))

    def _trained_views(self) -> Arrays:
        """Views of the networks' arrays where the updates change them, by names such as `critic.parameters`."""
        if not isinstance(self.engine, FusedEngine):
            return self._torch_optimiser().state
        return {"target_critic.parameters": self.state["targets"]} | {
            f"{part}.{array}": self.state[array][:, self.parts.columns(part)]
            for part in ("actor", "critic")
            for array in ("parameters", "first_moments", "second_moments")
        }

    def _keep_up_weights(self) -> None:
        views = self._trained_views()
        self._copy_lone_critics(views)
        if not (self.algorithm.normalise_weights and self.algorithm.normalise_layers):
            return
        for part in ("actor", "critic"):
            network = getattr(self.architecture, part)
            if isinstance(network, Mlp) and self._is_declared(part):
                upkeep.normalise_weights(network, views[f"{part}.parameters"])

    def _copy_lone_critics(self, views: Arrays) -> None:
        if self._has_one_critic.any():
            for name in _CRITICS_ARRAYS:
                upkeep.copy_first_critic(views[name], self._has_one_critic)

    def _means_of_steps(self, sums: Metrics, counts: Metrics | None, first_update: int) -> Metrics:
        """Each metric's mean over the valid samples. One that none of these updates had is left out.

        `counts` says how many updates each of the `sums` is over. The kernel's are as `policy_delay` has it.
        """
        of_critics, of_actor = self._valid_updates(first_update)
        metrics = {}
        for name, total in sums.items():
            valid, with_data = of_critics if name == "critic_loss" else of_actor
            count = with_data if counts is None else counts[name]
            if count.any():
                filled = valid / with_data if name in _MEANS_OVER_SAMPLES and with_data.any() else 1
                metrics[name] = total / (count * filled)
        return metrics

    def _valid_updates(self, first_update: int) -> np.ndarray:
        """[2, 2, P] for the critics and the actor: their updates' summed valid shares, and how many had any."""
        library, delay = library_of(self._valid_shares[0]), self.algorithm.policy_delay
        shares = library.concatenate(self._valid_shares, axis=1)
        both = library.stack([shares, library.sign(shares)])
        # One table, so that it leaves the device at once.
        table = library.stack([both.sum(-1), both[..., -first_update % delay :: delay].sum(-1)])
        return to_numpy(self.process_group.mean(table)).astype(float)

    def _fix_temperature(self) -> None:
        wanted = np.log(np.maximum(self.setting("temperature"), _SMALLEST_TEMPERATURE)).astype(np.float32)
        if not np.array_equal(wanted, self.part("log_temperature")[:, 0]):
            parameters = self.state["parameters"].copy()
            parameters[:, self.parts.columns("log_temperature")] = wanted[:, None]
            self.write_state({"parameters": parameters})

    def _kernel_settings(self, number: int) -> KernelSettings:
        share = self._rate_share(number)
        return KernelSettings(
            actor_rate=self._rate("actor") * share,
            critic_rate=self._rate("critic") * share,
            temperature_rate=self._rate("log_temperature") * share,
            gamma=self.setting("gamma"),
            tau=self.setting("tau"),
            reward_scale=self._reward_scale(),
            target_entropy=self._target_entropy(number).astype(np.float32) * self.actions.width,
            pull=np.full(self.members, self._pull),
            critics=2 - self._has_one_critic,
        )

    def _optimise_fused(self, engine: FusedEngine, updates: range, settings: np.ndarray) -> np.ndarray:
        """One update of critics, actor and temperature per batch. Returns the `KernelTotals` as a table."""
        actor, critic = self.architecture.actor, self.architecture.critic
        assert isinstance(actor, Mlp) and isinstance(critic, Mlp)
        totals = np.zeros((self.members, len(KernelTotals._fields)), np.float32)
        engine.core.sac(
            actor=actor.sizes,
            critic=critic.sizes,
            activation=actor.activation,
            normalises_layers=actor.normalises_layers,
            value_limit=VALUE_LIMIT,
            first_update=updates.start,
            policy_delay=self.algorithm.policy_delay,
            **self.trained,
            **self._sample(updates),
            settings=settings,
            totals=totals,
            threads=engine.threads_for(
                self.members, self.experience.batch, self.parts.size, beside_actors=True
            ),
        )
        return totals
