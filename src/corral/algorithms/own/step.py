"""One gradient step of a `corral.Algorithm`, for all members at once."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corral.config.settings import suggestion
from corral.errors import ConfigError
from corral.learning.batches import (
    Batch,
    fragment_fields,
    only_valid,
    raw_leaves,
    replay_fields,
    trial_fields,
)
from corral.learning.optimisers import Trainable, adam_in_place
from corral.learning.shards import ProcessGroup
from corral.policy.architecture import Architecture
from corral.policy.torch.networks import Tensors
from corral.policy.torch.stacked import form_of, seeded

_ALL = ""
"""The name of a loss that trains every network."""
_ADAM_EPSILON = 1e-8
_LOGGED_BY_CORRAL = {
    "step",
    "member",
    "time",
    "steps_per_s",
    "simulation_share",
    "learning_share",
    "episodes",
    "transitions",
    "return_mean",
    "length_mean",
    "eval_return_mean",
    "non_finite",
    "learning_rate",
    "explained_variance",
}


@dataclasses.dataclass(frozen=True)
class Turn:
    """A gradient step's place in the run. Steps on which `every` answers alike are equal, and share a CUDA graph."""

    number: int = dataclasses.field(compare=False)
    answers: tuple[tuple[int, bool], ...]


class LossEffects:
    """What a call of `loss` asks for beside its result."""

    def __init__(self, number: int, periods: set[int], samples: int) -> None:
        self._samples = samples
        self._number = number
        self._periods = periods
        self.follows: dict[tuple[str, str], Tensor] = {}
        self.logged: Tensors = {}
        self.priorities: tuple[Tensor, ...] = ()

    def prioritise(self, priorities: Any) -> None:
        if not isinstance(priorities, Tensor) or priorities.shape != (self._samples,):
            raise ConfigError(f"prioritise takes a tensor of shape (batch,), not {form_of(priorities)}.")
        self.priorities = (priorities.detach().float(),)

    def is_due(self, period: int) -> bool:
        self._periods.add(period)
        return self._number % period == 0


class LossResult(NamedTuple):
    """What one call of `loss` gave and asked for, with a tensor [P] for each entry."""

    losses: Tensors
    follows: dict[tuple[str, str], Tensor]
    logged: Tensors
    priorities: tuple[Tensor, ...]
    """Empty, or one tensor [P, B]. `vmap` cannot return a None."""

    @property
    def metrics(self) -> Tensors:
        named = {f"{name}_loss".removeprefix("_"): loss.detach() for name, loss in self.losses.items()}
        return named | self.logged


class Leaves(NamedTuple):
    """Views of the parameters from which autograd starts. They are made once, since Adam writes in place."""

    tensors: Tensors
    trunk: Tensor
    by_network: dict[str, list[Tensor]]


class GradientStep:
    """The torch engine's `Step`. Its state has `<network>.<array>` for each network and each of Adam's arrays."""

    def __init__(
        self,
        architecture: Architecture,
        fields: tuple[str, ...],
        settings: Tensor,
        parameters: Tensor,
        process_group: ProcessGroup,
    ) -> None:
        """It tries the algorithm at once, on the members' first `settings` and `parameters` and a made-up batch."""
        assert architecture.agent is not None
        self._architecture = architecture
        self._process_group = process_group
        self._agent = architecture.agent
        self._trunk = architecture.trunk
        self._periods: set[int] = set()
        self._state: Tensors | None = None
        self.trained = [*self._agent.trained, *(["trunk"] if self._trunk and self._trunk.size else [])]
        """The networks that Adam steps, in the order of the columns of `rates`."""
        self.metric_names: list[str] = []
        self.followed: dict[str, str] = {}
        """For each target network, the network that it follows."""
        self.prioritises = False
        self.priorities: Tensor | None = None
        """[P, B] those that the latest step gave. Every step writes to this one tensor, as a CUDA graph needs."""
        self._try(fields, settings[:1], parameters[:1])
        self.is_stackable = self._is_stackable(fields, settings, parameters)

    def turn(self, number: int) -> Turn:
        return Turn(number, tuple((period, number % period == 0) for period in sorted(self._periods)))

    def __call__(self, state: Tensors, batch: dict[str, Any]) -> tuple[Tensors, Tensor]:
        """Take one gradient step, which changes the state in place.

        The metrics are [P, 2 * names]: each one's value, and then whether this step had it.
        """
        if state is not self._state:
            self._state = state
            self._leaves = self._as_leaves(
                {name: state[f"{name}.parameters"] for name in self._architecture.parts.sizes}
            )
        leaves = self._leaves
        with torch.enable_grad():
            fields, valid = self._fields(leaves.trunk, batch)
            report = self._report(leaves, batch["settings"], only_valid(fields, valid), batch["turn"].number)
            self._keep_priorities(report)
            has_data = valid.amax(dim=1)
            metrics = self._metrics_table(report.metrics, has_data)
            gradients: Tensors = {}
            for position, (name, loss) in enumerate(report.losses.items()):
                local = self._gradients(leaves, name, (loss * has_data).sum(), trains_trunk=position == 0)
                averaged = {
                    network: self._process_group.mean(gradient) for network, gradient in local.items()
                }
                gradients |= _clipped(averaged, batch["limit"]) if "limit" in batch else averaged

        for name, gradient in gradients.items():
            count = state[f"{name}.optimiser_steps"].add_(1)
            trainable = Trainable(*(state[f"{name}.{array}"] for array in Trainable._fields))
            adam_in_place(
                trainable, gradient, count, batch["rates"][:, self.trained.index(name)], _ADAM_EPSILON
            )
        for (target, network), share in report.follows.items():
            state[f"{target}.parameters"].lerp_(state[f"{network}.parameters"], share[:, None])
        return {}, metrics

    def _keep_priorities(self, report: LossResult) -> None:
        self._require_steady_priorities(report)
        for priorities in report.priorities:
            assert self.priorities is not None
            self.priorities.copy_(priorities)

    def _require_steady_priorities(self, report: LossResult) -> None:
        if bool(report.priorities) != self.prioritises:
            raise self._agent.mistake(
                "loss", "calls prioritise on some steps only. Call it on all or on none"
            )

    def _as_leaves(self, networks: Tensors) -> Leaves:
        agent = self._agent
        tensors = {
            name: view.detach().requires_grad_(name not in agent.frozen)
            for name, view in agent.tensors(networks).items()
        }
        trunk = networks["trunk"].detach().requires_grad_("trunk" in self.trained)
        by_network: dict[str, list[Tensor]] = {"trunk": [trunk]}
        for name, tensor in tensors.items():
            by_network.setdefault(name.partition(".")[0], []).append(tensor)
        return Leaves(tensors, trunk, by_network)

    def _fields(self, trunk_parameters: Tensor, batch: Tensors) -> tuple[Tensors, Tensor]:
        def inputs(prefix: str, parameters: Tensor) -> Tensor:
            features = batch[f"{prefix}features"]
            return (
                self._trunk.encode(parameters, features, raw_leaves(batch, prefix))
                if self._trunk
                else features
            )

        if "samples" in batch:
            return fragment_fields(batch, inputs("", trunk_parameters))
        next_inputs = inputs("next_", trunk_parameters.detach())
        fields, valid = replay_fields(batch, inputs("", trunk_parameters), next_inputs)
        return fields | {"weight": batch["weight"] if self.prioritises else torch.ones_like(valid)}, valid

    def _report(
        self, leaves: Leaves, settings: Tensor, fields: Tensors, number: int, is_trial: bool = False
    ) -> LossResult:
        architecture = self._architecture

        def for_one(agent: Any, own_fields: Tensors) -> LossResult:
            notes = vars(agent)["_notes"] = LossEffects(number, self._periods, own_fields["reward"].shape[0])
            batch = Batch(own_fields, architecture.actions, architecture.actor_inputs)
            with (
                self._agent.masking(agent, batch.mask_of),
                self._agent.forbidding_changes("loss", agent) if is_trial else contextlib.nullcontext(),
            ):
                result = agent.loss(batch)
            return LossResult(self._checked_losses(result), notes.follows, notes.logged, notes.priorities)

        return self._agent.call(for_one, leaves.tensors, settings, fields)

    def _checked_losses(self, result: Any) -> Tensors:
        losses = dict(result) if isinstance(result, Mapping) else {_ALL: result}
        for name, loss in losses.items():
            if name != _ALL and name not in self._agent.trained:
                known = self._agent.trained
                problem = f"returned a loss for {name!r}, which is no network that learns."
                problem += f"{suggestion(str(name), known)}"
                raise self._agent.mistake("loss", f"{problem} Those are: {', '.join(known)}")
            if not isinstance(loss, Tensor) or loss.ndim:
                raise self._agent.mistake(
                    "loss", f"returned {form_of(loss)}. A loss is one number, such as a mean"
                )
        return losses

    def _gradients(self, leaves: Leaves, name: str, loss: Tensor, trains_trunk: bool) -> Tensors:
        """The gradient [P, size] of one loss for each network that it reaches.

        Only the first loss trains the trunk, so a critic's should come first.
        """
        names = self._agent.trained if name == _ALL else [name]
        if trains_trunk and "trunk" in self.trained:
            names = [*names, "trunk"]
        if not loss.requires_grad:
            raise self._agent.mistake("loss", "returned a loss that depends on no network")
        wanted = [tensor for one in names for tensor in leaves.by_network[one] if tensor.requires_grad]
        found = iter(torch.autograd.grad(loss, wanted, retain_graph=True, allow_unused=True))
        members = len(leaves.trunk)
        gradients = {}
        for network in names:
            pairs = [(one, next(found) if one.requires_grad else None) for one in leaves.by_network[network]]
            if any(gradient is not None for _, gradient in pairs):
                pieces = [torch.zeros_like(one) if gradient is None else gradient for one, gradient in pairs]
                gradients[network] = torch.cat([piece.reshape(members, -1) for piece in pieces], dim=1)
        return gradients

    def _metrics_table(self, metrics: Tensors, has_data: Tensor) -> Tensor:
        if unknown := sorted(metrics.keys() - {*self.metric_names}):
            raise self._agent.mistake(
                "loss", f"gave {unknown[0]!r} only later in the run. Give it on step 0 or 1 too"
            )
        zeros = torch.zeros_like(has_data)
        values = [metrics.get(name, zeros) * has_data for name in self.metric_names]
        counts = [has_data if name in metrics else zeros for name in self.metric_names]
        return torch.stack(values + counts, dim=1)

    def _trial_reports(
        self, names: tuple[str, ...], settings: Tensor, parameters: Tensor
    ) -> tuple[Leaves, list[LossResult]]:
        """Try `act`, `value` and `loss` on a made-up batch, as step 0, where `every` says yes, and as step 1."""
        agent, members = self._agent, len(settings)
        fields = trial_fields(self._architecture, names, members)
        flat = parameters[:, self._architecture.acting_columns]
        leaves = self._as_leaves(self._architecture.parts.split(parameters))
        with seeded(0, self._architecture.device), torch.enable_grad():
            with agent.blaming("act", members):
                agent.require_repeatable_acting(flat, settings, fields["critic_observation"])
            if agent.has_value:
                with agent.blaming("value", members):
                    agent.values(flat, settings, fields["critic_observation"])
            with agent.blaming("loss", members):
                return leaves, [
                    self._report(leaves, settings, fields, number, is_trial=members == 1) for number in (0, 1)
                ]

    def _try(self, names: tuple[str, ...], settings: Tensor, parameters: Tensor) -> None:
        """Refuse the mistakes that a trial shows, and note the metrics, the target networks and any priorities."""
        agent, parts = self._agent, self._architecture.parts
        leaves, reports = self._trial_reports(names, settings, parameters.clone())
        reached: set[str] = set()
        self.prioritises = bool(reports[0].priorities)
        if self.prioritises and "weight" not in names:
            raise agent.mistake("loss", 'calls prioritise, which needs learns_from = "replay"')
        for report in reports:
            self._require_steady_priorities(report)
            self.metric_names = list(dict.fromkeys([*self.metric_names, *report.metrics]))
            if taken := sorted(report.metrics.keys() & _LOGGED_BY_CORRAL):
                raise agent.mistake("loss", f"logs {taken[0]}, which Corral logs itself. Choose another name")
            with agent.blaming("loss"), torch.enable_grad():
                for name, loss in report.losses.items():
                    reached |= self._gradients(leaves, name, loss.sum(), trains_trunk=False).keys()
            for target, network in report.follows:
                reached.add(target)
                self.followed[target] = network
                if list(parts.shapes[target].values()) != list(parts.shapes[network].values()):
                    raise agent.mistake("loss", f"lets {target} follow {network}, which has other shapes")
                if target in agent.trained:
                    problem = f"lets {target} follow {network}, but would train it too"
                    raise agent.mistake("loss", f"{problem}. In build, call requires_grad_(False) on it")
        if idle := [name for name in agent.trained if name not in reached]:
            raise agent.mistake(
                "loss", f"gives {idle[0]} no gradient. Train it, or in build call requires_grad_(False) on it"
            )

    def _is_stackable(self, names: tuple[str, ...], settings: Tensor, parameters: Tensor) -> bool:
        """Whether it never branches on a value. A population needs that, and so does a CUDA graph."""
        members = len(settings)
        if members == 1 and self._architecture.device == "cpu":
            return False
        try:
            self._trial_reports(names, settings[:1].repeat(2, 1), parameters[:1].repeat(2, 1))
        except ConfigError:
            if members > 1:
                raise
            return False
        return True


def _clipped(gradients: Tensors, limit: Tensor) -> Tensors:
    """One loss's gradients [P, size] by network, scaled down together to each member's `limit` [P]."""
    norm = torch.stack([gradient.square().sum(dim=1) for gradient in gradients.values()]).sum(dim=0).sqrt()
    scale = (limit / (norm + 1e-6)).clamp(max=1)[:, None]
    return {name: gradient * scale for name, gradient in gradients.items()}
