"""Calls an algorithm's losses on a minibatch, for all members at once, and finds their gradients."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corral.algorithms.own.extra_loss import Networks
from corral.config.settings import suggestion
from corral.data.tensors import signed
from corral.errors import ConfigError
from corral.learning import batches
from corral.learning.batches import Batch, filled, in_turns, validity
from corral.learning.buffers import Buffers
from corral.learning.mirror import Mirror
from corral.learning.mirror_loss import MirroredPairs
from corral.learning.replay import Outcomes
from corral.learning.requests import Requests
from corral.learning.shards import ProcessGroup
from corral.policy.architecture import Architecture
from corral.policy.factories import find
from corral.policy.torch.networks import Tensors
from corral.policy.torch.stacked import blaming, form_of

ALL = ""
"""The name of a loss that trains every network, and of all networks where they are joined."""


class LossEffects:
    """What a call of `loss` asks for beside its result."""

    def __init__(self, number: int, periods: set[int], shape: torch.Size) -> None:
        """The batch has the `shape` [B], or [P, B] in a call for all members."""
        self._shape = shape
        self._number = number
        self._periods = periods
        self.follows: dict[tuple[str, str], Tensor] = {}
        self.logged: Tensors = {}
        self.priorities: tuple[Tensor, ...] = ()

    def log(self, name: str, value: Tensor) -> None:
        if value.shape == self._shape:
            value = value.mean(dim=-1)
        elif value.ndim >= len(self._shape):
            value = value.mean()
        self.logged[name] = value

    def prioritise(self, priorities: Any) -> None:
        if not isinstance(priorities, Tensor) or priorities.shape != self._shape:
            raise ConfigError(f"prioritise takes a tensor of shape (batch,), not {form_of(priorities)}.")
        self.priorities = (priorities.detach().float(),)

    def is_due(self, period: int) -> bool:
        self._periods.add(period)
        return self._number % period == 0


class _OutsideLoss:
    """Takes the place of `LossEffects` where there can be none."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError("only a loss can call log, every, follow or prioritise")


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
    """Views of the parameters from which autograd starts. They are made once, since optimisers write in place."""

    tensors: Tensors
    trunk: Tensor
    by_network: dict[str, list[Tensor]]


class Gradients(NamedTuple):
    """What one of the methods in an algorithm's `loss_order` came to."""

    result: LossResult
    by_network: Tensors
    """[P, size] each, averaged over the process group, and clipped."""
    norm: Tensor | None
    """[P] that of the first loss's gradient before it was clipped, if it was."""
    has_data: Tensor
    """[P] 1, or 0 for a member with no valid sample."""


class Losses:
    """An algorithm's losses, as functions of a state that has `<network>.parameters` for each network."""

    def __init__(
        self,
        architecture: Architecture,
        process_group: ProcessGroup,
        requests: Requests,
        *,
        sequence_steps: int,
        extra_loss: Any,
        is_built_in: bool,
        joins_networks: bool,
        mirrors: Sequence[Mirror],
    ) -> None:
        """With memory, a minibatch is whole sequences of `sequence_steps`, each from the memory that acting recorded.

        A loss that `is_built_in` changes none of its inputs, and weighs each sample by whether it is valid.
        Where it `joins_networks`, they count as one, and the state has only `parameters`.
        """
        assert architecture.agent is not None
        self.architecture = architecture
        self.agent = architecture.agent
        self.process_group = process_group
        self.buffers = Buffers(architecture, process_group)
        self.periods: set[int] = set()
        """Those that `every` has been asked about."""
        self._requests = requests
        self._trunk = architecture.trunk
        self._sequence_steps = sequence_steps
        self._pairs = (
            MirroredPairs(mirrors, architecture.actions, sequence_steps, architecture.device)
            if mirrors
            else None
        )
        self.extra_loss = extra_loss and find(extra_loss, "extra_loss")
        self.is_built_in = is_built_in
        self.runs_own_code = bool(extra_loss) or not is_built_in
        self._fills_invalid = self.runs_own_code or self.agent.module.state.mixes_samples
        has_own_networks = bool(architecture.spec.actor or architecture.spec.critic)
        self._broadcasts = self.agent.algorithm._broadcasts and not (self.runs_own_code or has_own_networks)
        self._joins_networks = joins_networks
        self._trains_trunk = bool(self._trunk and self._trunk.size)
        separate = [*self.agent.trained, *(["trunk"] if self._trains_trunk else [])]
        self.trained = [ALL] if joins_networks else separate
        """The networks that get gradients."""
        self._state: Tensors | None = None
        self._idle: set[tuple] = set()
        """The built-in methods that do nothing on some steps, each with what `every` answers on those."""

    def each(self, state: Tensors, batch: dict[str, Any], number: int) -> Iterator[Gradients]:
        """The gradients of the `number`th step, for each method in turn. Move the networks before asking for more."""
        with torch.enable_grad(), self.architecture.learning():
            fields = self._fields(state, batch)
        has_data = fields["valid"].amax(dim=1)
        trains_trunk = True  # Only the first loss does, so a critic's should come first.
        for method in self.agent.algorithm.loss_order:
            occasion = (method, *(number % period == 0 for period in self.periods))
            if occasion in self._idle:
                continue
            with torch.enable_grad(), self.architecture.learning():
                result = self.call(method, self._leaves, batch["settings"], fields, number)
            if self.is_built_in and not any(result):
                self._idle.add(occasion)
            gradients: Tensors = {}
            norms = []
            for name, loss in result.losses.items():
                local = self.gradients(self._leaves, name, loss, has_data, trains_trunk)
                trains_trunk = False
                own = {network: self.process_group.mean(gradient) for network, gradient in local.items()}
                if "limit" in batch:
                    own, norm = _clipped(own, batch["limit"])
                    norms.append(norm)
                gradients |= own
            yield Gradients(result, gradients, norms[0] if norms else None, has_data)

    def logged_in_eval_mode(self, state: Tensors, batch: dict[str, Any], number: int) -> Tensors:
        """What the first method logs [P] if the networks are as they act."""
        with torch.no_grad():
            fields, method = self._fields(state, batch), self.agent.algorithm.loss_order[0]
            return self.call(method, self._leaves, batch["settings"], fields, number).logged

    def reward_change(self, state: Tensors, batch: Tensors) -> Tensor:
        """[P] how far, on average, the algorithm's `rewards` are from the env's in a batch from replay."""
        with torch.no_grad():
            change = self._fields(state, batch)["reward"] - Outcomes(*batch["outcomes"].unbind(-1)).reward
        return (change.abs() * validity(batch)).mean(dim=1)

    def warm_up(self, state: Tensors, batch: Tensors) -> None:
        """Call it with a run's first batch."""
        if self._trunk and self._trunk.encoder.state.buffers:
            self.buffers.warm_up_encoder(state, self._raw_leaves(batch), validity(batch).amax(dim=1))

    def leaves_of(self, state: Tensors) -> Leaves:
        parts = self.architecture.parts
        if "parameters" in state:
            networks = parts.split(state["parameters"])
        else:
            networks = {name: state[f"{name}.parameters"] for name in parts.sizes}
        tensors = {
            name: view.detach().requires_grad_(name not in self.agent.frozen)
            for name, view in self.agent.tensors(networks).items()
        }
        trunk = networks["trunk"].detach().requires_grad_(self._trains_trunk)
        if self._joins_networks:
            return Leaves(
                tensors, trunk, {ALL: [*tensors.values(), *([trunk] if self._trains_trunk else [])]}
            )
        by_network: dict[str, list[Tensor]] = {"trunk": [trunk]}
        for name, tensor in tensors.items():
            by_network.setdefault(name.partition(".")[0], []).append(tensor)
        return Leaves(tensors, trunk, by_network)

    def call(
        self,
        method: str,
        leaves: Leaves,
        settings: Tensor,
        fields: Tensors,
        number: int,
        is_trial: bool = False,
    ) -> LossResult:
        """Call one of the algorithm's losses for each member, on the `fields` [P, B, ...] of a `Batch`."""
        is_guarded = self.runs_own_code or "mask" in fields
        members = len(settings)
        if self._broadcasts and members > 1 and not (is_guarded or is_trial):
            return self._call_for_all(method, leaves, settings, fields, number)

        def for_one(agent: Any, own_fields: Tensors) -> LossResult:
            notes = vars(agent)["_notes"] = LossEffects(number, self.periods, own_fields["valid"].shape)
            batch = self._batch(own_fields)
            with contextlib.ExitStack() as guards:
                if is_guarded:
                    guards.enter_context(self.agent.masking(agent, batch.mask_of))
                if is_trial and members == 1:
                    guards.enter_context(self.agent.forbidding_changes(method, agent))
                losses = self._checked_losses(method, getattr(agent, method)(batch))
            name = "actor" if "actor" in losses else ALL
            if self.extra_loss and name in losses:
                extra = self._extra(own_fields, members, is_trial)
                notes.logged = {"extra_loss": extra.detach(), **notes.logged}
                if name != ALL:
                    notes.logged["actor_loss"] = losses[name].detach()
                losses[name] = losses[name] + extra
            return LossResult(losses, notes.follows, notes.logged, notes.priorities)

        return self.agent.call(for_one, leaves.tensors, settings, fields, copies=self.runs_own_code)

    def _extra(self, fields: Tensors, members: int, is_trial: bool) -> Tensor:
        """The user's `extra_loss`, for the member that is in the agent."""
        batch = self._batch({name: field.clone() for name, field in fields.items()})
        with blaming("extra_loss(networks, batch)", members) if is_trial else contextlib.nullcontext():
            loss = self.extra_loss(Networks(self.agent, self.architecture.actions, batch), batch)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise ConfigError(
                f"extra_loss returned {form_of(loss)}. Return one number as a tensor, such as a mean."
            )
        if is_trial and members == 1 and not loss.requires_grad:
            raise ConfigError("extra_loss does not depend on the networks, so it would change nothing.")
        return loss

    def _call_for_all(
        self, method: str, leaves: Leaves, settings: Tensor, fields: Tensors, number: int
    ) -> LossResult:
        """The same as one call with no `vmap`, which would add a fifth to a small step. Each setting is [P, 1]."""
        agent = self.agent.template
        # The deviations are the same for all of a member's samples.
        tensors = {name: one[:, None] if name == "log_std" else one for name, one in leaves.tensors.items()}
        self.agent.put_in(tensors, settings.T[..., None])
        notes = vars(agent)["_notes"] = LossEffects(number, self.periods, fields["valid"].shape)
        result = getattr(agent, method)(self._batch(fields))
        losses = {ALL: result} if isinstance(result, Tensor) else result
        follows = {pair: share[:, 0] for pair, share in notes.follows.items()}
        return LossResult(losses, follows, notes.logged, notes.priorities)

    def signal(
        self, method: str, tensors: Tensors, settings: Tensor, fields: Tensors, is_trial: bool = False
    ) -> Tensor:
        """[P, B] what the algorithm's `rewards` or `costs` gives for the `fields` of a `Batch`."""

        def for_one(agent: Any, own_fields: Tensors) -> Tensor:
            vars(agent)["_notes"] = _OutsideLoss()
            batch = self._batch(own_fields)
            is_checked = is_trial and len(settings) == 1
            with (
                self.agent.masking(agent, batch.mask_of),
                self.agent.forbidding_changes(method, agent) if is_checked else contextlib.nullcontext(),
            ):
                result = getattr(agent, method)(batch)
            if not isinstance(result, Tensor) or result.shape != own_fields["reward"].shape:
                raise self.agent.mistake(
                    method, f"returned {form_of(result)}. Return a tensor of shape (batch,)"
                )
            return result.detach().float()

        with torch.no_grad():
            return self.agent.call(for_one, tensors, settings, fields)

    def fragment_signal(self, method: str, parameters: Tensor, settings: Tensor, tables: Tensors) -> Tensor:
        """The same from the tables that a `Signal` gets. It writes changed buffers into all networks' `parameters`."""
        valid, state = tables["valid"].float(), {"parameters": parameters}
        fields = filled(batches.transition_fields(tables, tables["inputs"]), valid, in_turns)
        tensors = self.agent.tensors(self.architecture.parts.split(parameters))
        buffers = self.buffers.read(state)
        with self.architecture.learning():
            result = self.signal(method, tensors, settings, fields)
        self.buffers.settle(state, buffers, valid.amax(dim=1))
        return result

    def gradients(
        self, leaves: Leaves, name: str, loss: Tensor, has_data: Tensor, trains_trunk: bool
    ) -> Tensors:
        """The gradient [P, size] of the loss [P] of that name, for each network that it reaches."""
        names = self.agent.trained if name == ALL else [name]
        if self._joins_networks:
            names = [ALL]
        elif trains_trunk and self._trains_trunk:
            names = [*names, "trunk"]
        if not loss.requires_grad:
            raise self.agent.mistake("loss", "returned a loss that depends on no network")
        wanted = [tensor for one in names for tensor in leaves.by_network[one] if tensor.requires_grad]
        found = iter(torch.autograd.grad(loss, wanted, has_data, retain_graph=True, allow_unused=True))
        members = len(has_data)
        gradients = {}
        for network in names:
            pairs = [(one, next(found) if one.requires_grad else None) for one in leaves.by_network[network]]
            if any(gradient is not None for _, gradient in pairs):
                pieces = [torch.zeros_like(one) if gradient is None else gradient for one, gradient in pairs]
                gradients[network] = torch.cat([piece.reshape(members, -1) for piece in pieces], dim=1)
        return gradients

    def _batch(self, fields: Tensors) -> Batch:
        return Batch(
            fields, self.architecture.actions, self.architecture.actor_inputs, self._requests, self._pairs
        )

    def _fields(self, state: Tensors, batch: Tensors) -> Tensors:
        """The fields [P, B, ...] of a `Batch`, from a minibatch's tables."""
        if state is not self._state:
            self._state, self._leaves = state, self.leaves_of(state)
        trunk = self._leaves.trunk
        inputs = self._inputs(trunk, batch)
        if "samples" in batch:
            fields = batches.fragment_fields(batch, inputs)
            return filled(fields, fields["valid"], in_turns) if self._fills_invalid else fields
        fields = batches.replay_fields(batch, inputs, self._inputs(trunk.detach(), batch, "next_"))
        if "target_trunk.parameters" in state:
            fields["target_observation"] = self._inputs(state["target_trunk.parameters"], batch, "next_")
        if self._fills_invalid:
            fields["weight"] = batch["weight"] if "weight" in batch else torch.ones_like(fields["valid"])
            fields = filled(fields, fields["valid"], batches.neighbours)
        if self.agent.has_method("rewards"):
            scale = batch["reward_scale"]
            unscaled = fields | {"reward": fields["reward"] / scale}
            fields["reward"] = scale * self.signal(
                "rewards", self._leaves.tensors, batch["settings"], unscaled
            )
        return fields

    def _inputs(self, trunk_parameters: Tensor, batch: Tensors, prefix: str = "") -> Tensor:
        """[P, B, width] what the networks get."""
        inputs = batch[f"{prefix}features"]
        if self._trunk is None:
            return inputs
        inputs = self._trunk.encode(trunk_parameters, inputs, self._raw_leaves(batch, prefix))
        if not self.architecture.spec.memory_width:
            return inputs
        steps = self._sequence_steps
        starts = batch["starts"].unflatten(1, (-1, steps))
        return self._trunk.remember(trunk_parameters, inputs, batch["memory"][:, ::steps], starts)[0]

    def _raw_leaves(self, batch: Tensors, prefix: str = "") -> list[Tensor]:
        """An encoder that takes statistics gets no invalid sample, such as padding."""
        leaves = batches.raw_leaves(batch, prefix)
        if not (self._trunk and self._trunk.encoder.state.mixes_samples):
            return leaves
        valid = validity(batch)
        return [filled({"leaf": signed(leaf)}, valid, in_turns)["leaf"].view(leaf.dtype) for leaf in leaves]

    def _checked_losses(self, method: str, result: Any) -> Tensors:
        losses = dict(result) if isinstance(result, Mapping) else {ALL: result}
        for name, loss in losses.items():
            if name != ALL and name not in self.agent.trained:
                known = self.agent.trained
                problem = f"returned a loss for {name!r}, which is no network that learns."
                problem += f"{suggestion(str(name), known)}"
                raise self.agent.mistake(method, f"{problem} Those are: {', '.join(known)}")
            if not isinstance(loss, Tensor) or loss.ndim:
                raise self.agent.mistake(
                    method, f"returned {form_of(loss)}. A loss is one number, such as a mean"
                )
        return losses


def _clipped(gradients: Tensors, limit: Tensor) -> tuple[Tensors, Tensor]:
    """One loss's gradients [P, size], scaled down together to each member's `limit` [P], and their norm before."""
    norm, *others = (torch.linalg.vector_norm(gradient, dim=1) for gradient in gradients.values())
    for other in others:
        norm = norm.hypot(other)
    scale = (limit / (norm + 1e-6)).clamp(max=1)[:, None]
    return {name: gradient * scale for name, gradient in gradients.items()}, norm
