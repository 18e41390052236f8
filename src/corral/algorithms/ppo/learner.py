"""PPO and APPO for a population: epochs of minibatches over a fragment, on either engine."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from corral.algorithms.own.actor_critic import ActorCriticLearner
from corral.algorithms.ppo import long_runs
from corral.algorithms.ppo.settings import ADAM_EPSILONS, LOWEST_ADAPTED_RATE, PPOConfig, splits_into
from corral.data.shared import Arrays
from corral.data.tensors import contiguous, library_of, like, loaded_torch
from corral.errors import ConfigError
from corral.learning.critic_warm_up import actor_share
from corral.learning.engines import FusedEngine
from corral.learning.fragment import Fragment
from corral.learning.learner import SETTING, Metrics
from corral.learning.on_policy import OLD_NORMAL, PreparedFragment
from corral.policy.distributions import DISTRIBUTIONS, SCORED, masked

if TYPE_CHECKING:
    from corral.algorithms.own.step import GradientStep

_KL_TOLERANCE = 1.5
"""A minibatch's KL is noisy, so an update ends only at this many times `target_kl`."""
_MEANS_OVER_SAMPLES = (
    "policy_loss",
    "value_loss",
    "entropy",
    "approximate_kl",
    "clip_fraction",
    "mirror_loss",
)
"""The engines count padding as 0 in these."""


class KernelSettings(NamedTuple):
    """The columns of a table [P, columns], in the order that the kernel has them."""

    learning_rate: Any
    clip: Any
    value_weight: Any
    entropy_weight: Any
    max_gradient_norm: Any
    epochs: Any
    value_clip: Any
    kl_limit: Any
    """A minibatch whose KL passes it ends the update. This and `value_clip` may be infinite."""
    desired_kl: Any
    """0 unless the learning rate follows the KL."""
    mirror_weight: Any
    guarded_share: Any
    """What the learning rate is multiplied by for all but critics."""


class KernelTotals(NamedTuple):
    """The same for the sums over an update's minibatches."""

    policy_loss: Any
    value_loss: Any
    entropy: Any
    approximate_kl: Any
    clip_fraction: Any
    mirror_loss: Any
    gradient_norm: Any
    minibatches: Any
    """How many were looked at."""


class PPOLearner(ActorCriticLearner):
    algorithm: PPOConfig
    built_in = "corral:PPO"
    _holds_actor = False
    """Whether only the critic learns from the present fragment."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        algorithm = self.algorithm
        self.experience.normalises_advantages = True
        self._require_even_minibatches()

        self._options = {name for name in ("value_clip", "target_kl") if getattr(algorithm, name) is not None}
        if "target_kl" in self._options:
            self._add_trained(stopped=np.zeros(self.members, bool))
        if algorithm.learning_rate_schedule == "adaptive":
            self._options.add("desired_kl")
            self._add_trained(adapted_rate=self.setting("learning_rate").astype(np.float32))
        if algorithm.learning_rate_schedule == "guarded":
            self.state[long_runs.SHARE] = np.ones(self.members)
            is_plain = "" in self.parts.shapes["log_std"]  # A subclass may make it a network.
            if is_plain and self.parts.sizes["log_std"]:
                floor = long_runs.first_floor(algorithm.initial_deviation or 1)
                self.state[long_runs.FLOOR] = np.full_like(self.part("log_std"), floor)
        if self._options & {"target_kl", "desired_kl"}:
            self._require_kl()
        if self.experience.mirrors and not self.is_built_in:
            self._require_mirror_loss()
        self._first_kl_counts = algorithm.follows_rsl_rl and "observation.mean" in self.state
        """The first minibatch's KL is 0, whatever the rate, unless the normaliser has moved since acting."""

    def prepare(self, fragment: Fragment) -> PreparedFragment:
        has_exact_kl = self.algorithm.follows_rsl_rl and self.policy.distribution in ("gaussian", "normal")
        return self.experience.prepare(
            fragment,
            self._values,
            self._signals(),
            present=self._log_probability if self.overlaps else None,
            normal=self._normal if has_exact_kl else None,
            likelihood=self._log_probability if self.is_built_in else self._own_log_probability,
        )

    def update(self, fragment: Fragment, number: int) -> Metrics:
        self._holds_actor = self.experience.holds_normaliser = self._actor_share(number) == 0
        if "desired_kl" in self._options and self._actor_share(number - 1) == 0 < self._actor_share(number):
            # The critic's pace may be far too quick for the actor. The rate finds its own way up.
            self.write_state(
                {"adapted_rate": np.minimum(self.read_state()["adapted_rate"], LOWEST_ADAPTED_RATE)}
            )
        metrics = super().update(fragment, number)
        if (share := self.state.get(long_runs.SHARE)) is not None:
            metrics["learning_rate"] = metrics["learning_rate"] * share
            if "approximate_kl" in metrics:
                allowed = long_runs.allowed_kl(self.algorithm.desired_kl, number)
                share[:] = long_runs.next_share(share, metrics["approximate_kl"], allowed)
        if long_runs.FLOOR in self.state:
            self._keep_noise(number)
        if "desired_kl" in self._options:
            metrics["learning_rate"] = self.state["adapted_rate"].copy()
        steps = self._steps_before(number), self._steps_before(number + 1)
        self.setting("gamma")[:] = long_runs.next_gamma(
            self.setting("gamma"), *steps, self.algorithm.horizon_growth
        )
        return metrics | self._deviation_metrics()

    def _keep_noise(self, number: int) -> None:
        log_std, floor = self.part("log_std"), self.state[long_runs.FLOOR]
        if self._steps_before(number) < long_runs.LONG_RUN_STEPS:
            np.minimum(floor, log_std, out=floor)
        elif (log_std < floor).any():
            parameters = self.state["parameters"].copy()
            parameters[:, self.parts.columns("log_std")] = np.maximum(log_std, floor)
            self.write_state({"parameters": parameters})

    def change_members(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        """A learning rate that follows the KL starts again from a new setting."""
        key = f"{SETTING}learning_rate"
        if "desired_kl" in self._options:
            restarted = {
                member: {**change, "adapted_rate": change[key]}
                for member, change in changes.items()
                if key in change and ("adapted_rate" not in change or change[key] != self.state[key][member])
            }
            changes = {**changes, **restarted}
        super().change_members(changes)

    def _step_class(self) -> "type[GradientStep]":
        from corral.algorithms.ppo.step import PacedStep

        return PacedStep

    def _actor_outputs(self, inputs: Any) -> Any:
        """[P, N, T, outputs] of the declared actor, under the present weights."""
        actor = self.architecture.actor
        owners = np.repeat(np.arange(self.members), inputs.shape[1] * inputs.shape[2])
        rows = contiguous(inputs[..., : actor.inputs]).reshape(len(owners), -1)
        return self.engine.run(actor, self.part("actor"), owners, rows).reshape(*inputs.shape[:-1], -1)

    def _log_probability(self, inputs: Any, samples: Any, mask: Any) -> Any:
        """[P, N, T] under the present weights. `inputs` has one step more."""
        outputs = like(samples, self._actor_outputs(inputs))[:, :, :-1]
        outputs = masked(outputs, None if mask is None else like(outputs, mask))
        log_std = like(samples, self.part("log_std"))[:, None, None]
        return SCORED[self.policy.distribution].log_probability(self.actions, outputs, log_std, samples)

    def _normal(self, inputs: Any) -> Any:
        """[P, N, T, 2 * actions] the policy's means and then its deviations, under the present weights."""
        if self.is_built_in:
            means = self._actor_outputs(inputs)
            library, deviations = library_of(means), like(means, np.exp(self.part("log_std"))[:, None, None])
            return library.concatenate([means, library.broadcast_to(deviations, means.shape)], axis=-1)
        return self._own_outputs(inputs, None)

    def _own_outputs(self, inputs: Any, mask: Any) -> Any:
        """[P, N, T, outputs] of a subclass's `act`, under the present weights."""
        upload = self.engine.upload
        parameters = upload(self.state["parameters"][:, self.architecture.acting_columns])
        settings = upload(self._settings_table(self._number))
        legal = None if mask is None else upload(mask).flatten(1, 2)
        with loaded_torch().no_grad():
            outputs = self._agent.outputs(parameters, settings, upload(inputs).flatten(1, 2), legal)
        return masked(outputs, legal).unflatten(1, inputs.shape[1:3])

    def _own_log_probability(self, inputs: Any, samples: Any, mask: Any) -> Any:
        """As `_log_probability`, for a subclass."""
        outputs, actions = self._own_outputs(inputs[:, :, :-1], mask), self.actions
        distribution = DISTRIBUTIONS[self.policy.distribution].to_torch(actions, outputs, None)
        taken = like(outputs, samples)
        is_lone_choice = actions.categories and not actions.shape
        return like(samples, distribution.log_prob(taken[..., 0] if is_lone_choice else taken))

    def _actor_share(self, number: int) -> float:
        return actor_share(
            self._steps_before(number), self._steps_before(1), self.algorithm.critic_warm_up_steps
        )

    def _rate_share(self, number: int) -> Any:
        return super()._rate_share(number) * (self._actor_share(number) or 1)

    def _epochs(self) -> int:
        return int(self.setting("epochs").max())

    def _minibatch(self, samples: int) -> int:
        """A game's moves differ in number each time, and then so may this."""
        if self.algorithm.minibatches is None:
            return super()._minibatch(samples)
        steps = self.experience.sequence_steps
        return math.ceil(samples // steps / self.algorithm.minibatches) * steps

    def _require_kl(self) -> None:
        if self.gradient_steps() == 1:
            raise ConfigError(
                "An update has only one gradient step, so there is no KL for target_kl or the adaptive schedule "
                f"to go by. Raise {self.algorithm.prefix}epochs or {self.algorithm.prefix}minibatches."
            )
        if not self.is_built_in and "approximate_kl" not in self._step.metric_names:
            raise self._agent.mistake(
                "loss",
                "logs no approximate_kl, which target_kl and the adaptive schedule go by. Log it, as "
                "PPO.policy_loss does, or leave target_kl out and set learning_rate_schedule to linear",
            )

    def _require_mirror_loss(self) -> None:
        if self.setting("mirror_weight").any() and "mirror_loss" not in self._step.metric_names:
            raise self._agent.mistake(
                "loss",
                "leaves out the mirror loss. Add self.mirror_loss(distribution, batch) to it, "
                "or set mirror_weight to 0",
            )

    def _require_even_minibatches(self) -> None:
        algorithm = self.algorithm
        sequences = self.experience.samples // self.experience.sequence_steps
        if algorithm.minibatches is not None and not splits_into(sequences, algorithm.minibatches):
            unit = "sequences" if self.experience.sequence_steps > 1 else "samples"
            raise ConfigError(
                f"{algorithm.prefix}minibatches is {algorithm.minibatches}, but a member's {sequences:,} {unit} "
                "do not make that many. Choose a number that divides them."
            )

    def _settings(self, number: int, filled: np.ndarray | float) -> KernelSettings:
        """The members' settings for the `number`th update.

        Padding thins a minibatch's KL out to the share that is `filled`, so the limits on it follow.
        """

        def optional(name: str) -> np.ndarray:
            return self.setting(name) if name in self._options else np.full(self.members, np.inf)

        desired_kl = self.algorithm.desired_kl if "desired_kl" in self._options else 0.0
        return KernelSettings(
            learning_rate=self.setting("learning_rate") * self._rate_share(number),
            clip=self.setting("clip"),
            value_weight=self.setting("value_weight"),
            entropy_weight=self.setting("entropy_weight"),
            max_gradient_norm=self.setting("max_gradient_norm"),
            epochs=self.setting("epochs"),
            value_clip=optional("value_clip"),
            kl_limit=_KL_TOLERANCE * optional("target_kl") * filled,
            desired_kl=np.full(self.members, desired_kl) * filled,
            mirror_weight=self.setting("mirror_weight")
            if self.experience.mirrors
            else np.zeros(self.members),
            guarded_share=self.state.get(long_runs.SHARE, np.ones(self.members)),
        )

    def _optimise(self, tables: Arrays, order: Any, number: int, filled: Any) -> Metrics:
        settings = self._settings(number, filled)
        if isinstance(self.engine, FusedEngine):
            table = self._optimise_fused(
                self.engine, tables, order, np.stack(settings, axis=1, dtype=np.float32)
            )
            totals = KernelTotals(*table.T.astype(float))._asdict()
            minibatches = totals.pop("minibatches")
            if not self.experience.mirrors:
                del totals["mirror_loss"]
            metrics = {name: total / minibatches for name, total in totals.items()}
        else:
            metrics, minibatches = self._optimise_on_torch(tables, order, settings, number)
        metrics |= {name: metrics[name] / filled for name in _MEANS_OVER_SAMPLES if name in metrics}
        return metrics | ({"minibatches": minibatches} if "target_kl" in self._options else {})

    def _optimise_fused(
        self, engine: FusedEngine, tables: Arrays, order: np.ndarray, settings: np.ndarray
    ) -> np.ndarray:
        """One gradient step per minibatch of `order` [P, epochs, n]. Returns the `KernelTotals` as a table."""
        totals = np.zeros((self.members, len(KernelTotals._fields)), np.float32)
        mirrors = self.experience.mirrors
        sources, signs, offsets = mirrors[0].actions.outputs if mirrors else (None, None, None)
        engine.core.ppo(
            **self._kernel_arguments(engine, tables, order),
            adapted_rate=self.state.get("adapted_rate", np.zeros(self.members, np.float32)),
            old_normals=tables.get(OLD_NORMAL),
            mirror_sources=sources,
            mirror_signs=signs,
            mirror_offsets=offsets,
            settings=settings,
            adam_epsilon=np.float32(ADAM_EPSILONS[self.algorithm.variant]).item(),  # The core never rounds.
            clips_apart=self.algorithm.follows_rsl_rl,
            steps_deviations=self.algorithm.deviation_type == "scalar",
            adapts_at_once=self._first_kl_counts,
            holds_actor=self._holds_actor,
            totals=totals,
        )
        return totals

    def _optimise_on_torch(
        self, tables: Arrays, order: Any, settings: KernelSettings, number: int
    ) -> tuple[Metrics, np.ndarray]:
        """The same on the torch engine. Returns the metrics, and how many minibatches each member looked at."""
        if "target_kl" in self._options and self.state["stopped"].any():
            self.write_state({"stopped": np.zeros(self.members, bool)})
        upload = self.engine.upload
        limits = {
            name: upload(getattr(settings, name).astype(np.float32))
            for name in ("epochs", "kl_limit", "desired_kl", "guarded_share")
        }
        yes, no = upload(np.array([True, False])).split(1)
        batches = (
            batch
            | limits
            | {"has_kl": yes if index or self._first_kl_counts else no, "holds_actor": self._holds_actor}
            for index, batch in enumerate(self._minibatches(tables, order))
        )
        sums, counts = self._sums_and_counts(self._descend_on(batches, number))
        names = [name for name in (*KernelTotals._fields, *sums) if name in sums and name != "loss"]
        return {name: sums[name] / counts[name] for name in names}, counts["gradient_norm"]


class APPOLearner(PPOLearner):
    """PPO on fragments collected during the update before.

    V-trace corrects the targets and advantages for the lag. The ratio is then clipped around the weights that
    the update starts from, and not the older ones that acted (Hilton et al. 2022), so the lag uses up none of it.
    """

    overlaps = True

    def update(self, fragment: Fragment, number: int) -> Metrics:
        lag = np.full(self.members, number - fragment.version)
        return {**super().update(fragment, number), "policy_lag": lag}
