"""Calls the user's `extra_loss(networks, batch)` for one member."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from corral.errors import ConfigError
from corral.learning.batches import Batch
from corral.policy.architecture import Architecture
from corral.policy.distributions import masked
from corral.policy.torch.stacked import form_of


class Networks:
    """One agent's actor and critic, as functions of a batch's observations."""

    def __init__(self, architecture: Architecture, agent: Any, batch: Batch) -> None:
        self._actions = architecture.actions
        self._kind = architecture.declared_kind
        self._agent = agent
        self._batch = batch

    def actor(self, observation: Tensor) -> Tensor:
        """The most likely actions [B, actions], where -1 and 1 are the bounds. For choices, the logits."""
        outputs = self._outputs(observation)
        return outputs if self._actions.categories else self._kind.mode(self._actions, outputs)

    def distribution(self, observation: Tensor) -> torch.distributions.Distribution:
        log_std = getattr(self._agent, "log_std", None)
        return self._kind.to_torch(self._actions, self._outputs(observation), log_std)

    def critic(self, critic_observation: Tensor, action: Tensor | None = None) -> Tensor:
        """[B] the state's value, or where critics read an action, the lowest of their values for it."""
        if action is None or not hasattr(self._agent, "action_value"):
            return self._agent.value(critic_observation)
        return self._agent.action_value(critic_observation, action)

    def _outputs(self, observation: Tensor) -> Tensor:
        outputs = self._agent.actor(observation[:, : self._agent.observation_size])
        return masked(outputs, self._batch.mask_of(observation))


def extra_loss_of(
    function: Callable[..., Any], architecture: Architecture, agent: Any, batch: Batch
) -> Tensor:
    loss = function(Networks(architecture, agent, batch), batch)
    if not isinstance(loss, Tensor) or loss.ndim:
        raise ConfigError(
            f"extra_loss returned {form_of(loss)}. Return one number as a tensor, such as a mean."
        )
    return loss
