"""The user's `extra_loss(networks, batch)`, which is written for one agent, applied to every member."""

from typing import Any

import torch
from torch import Tensor

from corral.errors import ConfigError
from corral.learning.batches import Batch, only_valid, trial_fields
from corral.policy.architecture import Architecture
from corral.policy.distributions import DISTRIBUTIONS, masked
from corral.policy.factories import find
from corral.policy.torch.agent import without_validation
from corral.policy.torch.networks import Tensors, run
from corral.policy.torch.stacked import blaming, form_of, over_members, seeded
from corral.policy.torch.values import action_values


class Networks:
    """One agent's actor and critic, as functions of a batch's observations."""

    def __init__(self, architecture: Architecture, parts: Tensors, batch: Batch) -> None:
        self._architecture = architecture
        self._batch = batch
        self._parts = parts
        self._kind = DISTRIBUTIONS[architecture.spec.distribution]

    def actor(self, observation: Tensor) -> Tensor:
        """The most likely actions [B, actions], where -1 and 1 are the bounds. For choices, the logits."""
        outputs, actions = self._outputs(observation), self._architecture.actions
        return outputs if actions.categories else self._kind.mode(actions, outputs)

    def distribution(self, observation: Tensor) -> torch.distributions.Distribution:
        return self._kind.to_torch(
            self._architecture.actions, self._outputs(observation), self._parts["log_std"]
        )

    def critic(self, critic_observation: Tensor, action: Tensor | None = None) -> Tensor:
        """[B] the state's value, or where critics read an action, the lowest of their values for it."""
        critic, parameters = self._architecture.critic, self._parts["critic"][None]
        if not self._architecture.spec.critics_read_action:
            return run(critic, parameters, critic_observation[None])[0, :, 0]
        action = self.actor(critic_observation) if action is None else action
        return action_values(critic, parameters, critic_observation[None], action[None])[0].amin(dim=0)

    def _outputs(self, observation: Tensor) -> Tensor:
        outputs = run(self._architecture.actor, self._parts["actor"][None], observation[None])[0]
        return masked(outputs, self._batch.mask_of(observation))


class ExtraLoss:
    """Applies the user's function to each member's networks and batch."""

    def __init__(
        self, source: Any, architecture: Architecture, members: int, fields: tuple[str, ...]
    ) -> None:
        """It is tried at once, on a made-up batch with these `fields`."""
        self._function = find(source, "extra_loss")
        self._architecture = architecture
        for count in sorted({1, min(members, 2)}):
            self._try(count, fields)

    def __call__(self, parts: Tensors, fields: Tensors, valid: Tensor) -> Tensor:
        """[P] from the parameters by part, and a batch's fields [P, B, ...] with their validity [P, B]."""
        used = {name: parts[name] for name in ("actor", "log_std", "critic")}
        with without_validation():
            losses = over_members(self._for_one, used, only_valid(fields, valid), draws_noise=True)
        return losses * valid.amax(dim=1)

    def _for_one(self, parts: Tensors, fields: Tensors) -> Tensor:
        architecture = self._architecture
        copies = {name: field.clone() for name, field in fields.items()}  # The function may work in place.
        batch = Batch(copies, architecture.actions, architecture.actor_inputs)
        loss = self._function(Networks(architecture, parts, batch), batch)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise ConfigError(
                f"extra_loss returned {form_of(loss)}. Return one number as a tensor, such as a mean."
            )
        return loss

    def _try(self, members: int, names: tuple[str, ...]) -> None:
        architecture = self._architecture
        parameters = torch.zeros(
            members, architecture.parts.size, device=architecture.device, requires_grad=True
        )
        fields = trial_fields(architecture, names, members)
        with (
            blaming("extra_loss(networks, batch)", members),
            seeded(0, architecture.device),
            torch.enable_grad(),
        ):
            losses = self(architecture.parts.split(parameters), fields, torch.ones_like(fields["reward"]))
        if not losses.requires_grad:
            raise ConfigError("extra_loss does not depend on the networks, so it would change nothing.")
