"""What the user's `extra_loss(networks, batch)` gets as `networks`."""

import torch
from torch import Tensor

from corral.errors import ConfigError
from corral.learning.batches import Batch
from corral.policy.actions import Actions
from corral.policy.distributions import DISTRIBUTIONS, masked
from corral.policy.torch.agent import StackedAgent
from corral.policy.torch.outputs import as_outputs, only_legal


class Networks:
    """One agent's actor and critic, as functions of a batch's observations. They follow what a subclass overrides."""

    def __init__(self, stacked: StackedAgent, actions: Actions, batch: Batch) -> None:
        self._stacked = stacked
        self._agent = stacked.template
        self._actions = actions
        self._batch = batch

    def actor(self, observation: Tensor) -> Tensor:
        """The most likely actions [B, actions], where -1 and 1 are the bounds. For choices, the logits."""
        if self._actions.categories:
            return masked(self._agent.actor(self._public(observation)), self._batch.mask_of(observation))
        name, outputs = as_outputs(
            self._actions, self.distribution(observation), len(observation), ConfigError
        )
        return DISTRIBUTIONS[name].mode(self._actions, outputs)

    def distribution(self, observation: Tensor) -> torch.distributions.Distribution:
        mask = self._batch.mask_of(observation)
        given = self._stacked.act(self._agent, self._public(observation), mask)
        return given if mask is None else only_legal(self._actions, given, mask)

    def critic(self, critic_observation: Tensor, action: Tensor | None = None) -> Tensor:
        """[B] the state's value, or where critics read an action, the lowest of their values for it."""
        if action is None or not hasattr(self._agent, "action_value"):
            return self._agent.value(critic_observation)
        return self._agent.action_value(critic_observation, action)

    def _public(self, observation: Tensor) -> Tensor:
        return observation[:, : self._agent.observation_size].clone()
