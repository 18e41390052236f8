"""Minibatches on the torch engine, and the form in which the user's own losses get them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from corral.data import spaces, steps
from corral.data.tensors import torch_dtype
from corral.errors import ConfigError
from corral.learning.mirror_loss import MirroredPairs
from corral.learning.on_policy import COST_FIELDS, OLD_NORMAL, Samples
from corral.learning.replay import Outcomes
from corral.learning.requests import OBSERVED, Requests
from corral.policy.actions import Actions
from corral.policy.architecture import Architecture
from corral.policy.torch.agent import allowing_all
from corral.policy.torch.networks import Tensors
from corral.policy.torch.stacked import is_traced

_MASKS = ("mask", "next_mask")
"""The fields of a `Batch` that only a run with action masks has."""
NOISES = ("noise", "next_noise")
"""Tables [P, B, actions] that a learner may add to a batch, so that a loss draws the numbers that its kernel does."""
_AS_THEY_ARE = ("reward", "continuing", "pull", OLD_NORMAL, *_MASKS, *COST_FIELDS, *NOISES)
_REQUESTED = (steps.INFO, OBSERVED)
_READ_LATE = (
    "Your code reads batch.{} only later in the run. Read it in gradient step 0 or 1 too, so that it is kept."
)


class Batch:
    """One agent's minibatch of real transitions. docs/extending.md explains the fields."""

    observation: Tensor
    critic_observation: Tensor
    action: Tensor
    reward: Tensor
    continuing: Tensor
    next_observation: Tensor
    next_critic_observation: Tensor
    log_probability: Tensor
    advantage: Tensor
    target: Tensor
    value: Tensor
    mask: Tensor
    next_mask: Tensor
    valid: Tensor
    weight: Tensor
    cost: Tensor
    cost_advantage: Tensor
    cost_target: Tensor

    def __init__(
        self,
        fields: Tensors,
        actions: Actions,
        observation_size: int,
        requests: Requests,
        pairs: MirroredPairs | None,
    ) -> None:
        """`pairs` says which samples of a fragment's minibatch are mirror images of which."""
        self._pairs = pairs
        vars(self).update({name: field for name, field in fields.items() if not name.startswith(_REQUESTED)})
        self._fields = fields
        self._requests = requests
        self.info = _Info(fields, requests)
        # Copies, so that a loss may change one field in place and leave the others alone.
        self.observation = self.critic_observation[..., :observation_size].clone()
        if "next_critic_observation" in fields:
            self.next_observation = self.next_critic_observation[..., :observation_size].clone()
        if not actions.continuous:
            self.action = self.action.long() if actions.shape else self.action.long()[..., 0]
        self._actions = actions

    @functools.cached_property
    def raw_observation(self) -> Any:
        """In the env's own structure and units."""
        requests = self._requests
        requests.raw_observation |= requests.is_open
        if not requests.raw_observation:
            raise ConfigError(_READ_LATE.format("raw_observation"))
        space = requests.observation_space
        leaves = [
            self._fields[name] if name in self._fields else _made_up(self.observation, leaf, dtype)
            for leaf, (name, (_, dtype)) in zip(
                spaces.leaves(space), requests.observed_layout().items(), strict=True
            )
        ]
        return spaces.assemble(space, iter(leaves))

    def __getattr__(self, name: str) -> Any:
        if name in _MASKS:
            return allowing_all(self._actions, self.observation)
        fields = sorted(
            {*_MASKS, "raw_observation", *(field for field in vars(self) if not field.startswith("_"))}
        )
        raise AttributeError(f"the batch has no {name!r}. It has {', '.join(fields)}")

    def mask_of(self, observation: Tensor) -> Tensor | None:
        """The action mask that goes with one of this batch's own tensors of observations, if the run has masks."""
        if observation is self.observation or observation is self.critic_observation:
            return vars(self).get("mask")
        if any(
            observation is vars(self).get(name) for name in ("next_observation", "next_critic_observation")
        ):
            return vars(self).get("next_mask")
        return None


class _Info:
    """`batch.info`. In a trial it notes which keys are read, and makes their numbers up."""

    def __init__(self, fields: Tensors, requests: Requests) -> None:
        self._fields = fields
        self._requests = requests

    def __getitem__(self, key: str) -> Tensor:
        requests = self._requests
        if steps.INFO + key in self._fields:
            return self._fields[steps.INFO + key]
        if not requests.is_open:
            raise ConfigError(_READ_LATE.format(f"info[{key!r}]"))
        if key not in requests.info_keys:
            requests.info_keys.append(key)
        return torch.ones_like(self._fields["continuing"])

    def get(self, *_: Any) -> NoReturn:
        raise ConfigError(
            "batch.info cannot be searched. Read a number by its key, as in batch.info['cost']. "
            "It is 0 where a step lacks it."
        )

    __contains__ = __iter__ = get


def _made_up(observation: Tensor, leaf: spaces.Leaf, dtype: str) -> Tensor:
    """A leaf of raw observations for a trial, within its space."""
    zeros = observation.new_zeros((len(observation), *leaf.shape))
    return (zeros + torch.as_tensor(spaces.inside(leaf), device=zeros.device)).to(torch_dtype(dtype))


def transition_fields(batch: Tensors, inputs: Tensor) -> Tensors:
    """The fields [P, B, ...] that a minibatch has tables of."""
    fields = {
        name: table for name, table in batch.items() if name in _AS_THEY_ARE or name.startswith(_REQUESTED)
    }
    fields |= {"critic_observation": inputs, "action": batch["actions"]}
    if "next_inputs" in batch:  # Only the user's losses get whole transitions of a fragment.
        fields["next_critic_observation"] = batch["next_inputs"]
    return fields


def fragment_fields(batch: Tensors, inputs: Tensor) -> Tensors:
    """The fields [P, B, ...] of a minibatch of a fragment."""
    return transition_fields(batch, inputs) | Samples(*batch["samples"].unbind(-1))._asdict()


def replay_fields(batch: Tensors, inputs: Tensor, next_inputs: Tensor) -> Tensors:
    """The same for a minibatch from replay."""
    outcomes = Outcomes(*batch["outcomes"].unbind(-1))
    return transition_fields(batch, inputs) | {
        "reward": outcomes.reward,
        "continuing": outcomes.continuing,
        "next_critic_observation": next_inputs,
        "valid": outcomes.valid,
    }


def validity(batch: Tensors) -> Tensor:
    """[P, B] 1, or 0 for a sample that is no transition."""
    if "samples" in batch:
        return Samples(*batch["samples"].unbind(-1)).valid
    return Outcomes(*batch["outcomes"].unbind(-1)).valid


def trial_fields(architecture: Architecture, names: tuple[str, ...], members: int, size: int) -> Tensors:
    """Made-up fields [P, B, ...], on which the user's code is tried before any simulator runs."""
    widths = {
        "critic_observation": (architecture.critic_inputs,),
        "next_critic_observation": (architecture.critic_inputs,),
        "action": (architecture.actions.width,),
    }
    generator = torch.Generator().manual_seed(0)
    fields = {
        name: torch.rand(members, size, *widths.get(name, ()), generator=generator, device="cpu")
        for name in names
    }
    if architecture.spec.masked:
        fields |= dict.fromkeys(
            _MASKS, torch.ones(members, size, architecture.actions.options, dtype=torch.bool, device="cpu")
        )
    return {name: field.to(architecture.device) for name, field in fields.items()}


def filled(fields: Tensors, valid: Tensor, stand_ins: Callable[[Tensor], Tensor]) -> Tensors:
    """The fields with valid samples in the places of the others, so that a plain mean is right.

    `stand_ins(valid)` says for each place [P, B] which sample comes there.
    """
    if valid.is_cpu and not is_traced() and bool(valid.all()):
        return fields | {"valid": valid}
    members, places = torch.arange(len(valid), device=valid.device)[:, None], stand_ins(valid)
    return {name: field[members, places] for name, field in fields.items()} | {"valid": valid}


def neighbours(valid: Tensor) -> Tensor:
    """Each place gets the latest valid sample, and those before the first get the last."""
    positions = torch.arange(valid.shape[1], device=valid.device)
    latest_valid = torch.where(valid > 0, positions, -1).cummax(dim=1).values
    return torch.where(latest_valid < 0, latest_valid[:, -1:], latest_valid).clamp(min=0)


def in_turns(valid: Tensor) -> Tensor:
    """The valid samples take turns. A game's padding comes in long runs, where a neighbour would count many times."""
    is_invalid = (valid == 0).long()
    valid_first = is_invalid.argsort(dim=1, stable=True)
    turns = (is_invalid.cumsum(dim=1) - 1) % valid.sum(dim=1, keepdim=True).long().clamp(min=1)
    positions = torch.arange(valid.shape[1], device=valid.device)
    return torch.where(valid > 0, positions, valid_first.gather(1, turns))


def raw_leaves(batch: Tensors, prefix: str = "") -> list[Tensor]:
    return [table for name, table in batch.items() if name.startswith(f"{prefix}raw.")]


def minibatches(tables: Tensors, order: Tensor, size: int) -> Iterator[Tensors]:
    """Minibatches of tables [P, n, ...] that stay on their device, in `order` [P, epochs, n]. Each has its `epoch`."""
    members, epochs, count = order.shape
    firsts = torch.arange(members, device=order.device)[:, None] * count
    for number, epoch in enumerate(torch.arange(epochs, device=order.device).split(1)):
        for indices in order[:, number].split(size, dim=1):
            rows = (firsts + indices).flatten()
            # `index_select` copies whole rows, where plain indexing copies value by value.
            picked = {name: table.flatten(0, 1).index_select(0, rows) for name, table in tables.items()}
            minibatch = {name: table.unflatten(0, indices.shape) for name, table in picked.items()}
            yield minibatch | {"epoch": epoch}


def single_batches(batches: Tensors) -> Iterator[Tensors]:
    """One batch [P, B, ...] after another, from tables [P, updates, B, ...]."""
    for tables in zip(*(table.unbind(1) for table in batches.values()), strict=True):
        yield {name: table.contiguous() for name, table in zip(batches, tables, strict=True)}
