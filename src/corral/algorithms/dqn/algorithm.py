"""DQN, for one agent. It uses nothing that a user's own `corral.Algorithm` could not."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from corral.algorithms.dqn import formulas
from corral.algorithms.dqn.settings import DQNConfig, return_range
from corral.algorithms.own.algorithm import Algorithm
from corral.errors import ConfigError


class DQN(Algorithm):
    """DQN (Mnih et al. 2015), with the parts of Rainbow (Hessel et al. 2018) as settings, noisy layers aside.

    A network gives `atoms` outputs for each action. One is the action's value. More are the logits of its return.
    """

    __module__ = "corral"  # Snapshots store the class by its import name, so it must be the public one.
    _settings_class = DQNConfig
    learns_from = "replay"

    def build(self) -> None:
        if not self.discrete or self.action_shape:
            raise ConfigError("DQN needs Discrete actions. Set algo to ppo, or to sac for a Box.")
        settings = self.settings
        widths = (self.observation_size, *settings.hidden)
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(widths):
            layers.append(nn.Linear(inputs, outputs))
            if settings.normalise_layers:
                layers.append(nn.LayerNorm(outputs, elementwise_affine=False))
            layers.append(nn.ReLU())
        heads = self.action_size + settings.duelling
        self.network = nn.Sequential(*layers, nn.Linear(widths[-1], heads * settings.atoms))
        self.target_network = copy.deepcopy(self.network).requires_grad_(False)

    def act(self, observation: Tensor, mask: Tensor) -> torch.distributions.Distribution:  # type: ignore[override]
        """Epsilon-greedy among the legal actions."""
        settings = self.settings
        best = _best_legal(self._values(self._outputs(self.network, observation)), mask)
        is_best = torch.arange(self.action_size, device=best.device) == best[:, None]
        epsilon = formulas.epsilon(settings.progress, settings.exploration_fraction, settings.final_epsilon)
        of_best, of_others = formulas.greedy_chances(epsilon, mask.sum(dim=1, keepdim=True).clamp(min=1))
        chances = torch.where(is_best, of_best, of_others * mask)
        return torch.distributions.Categorical(logits=chances.log())

    def value(self, critic_observation: Tensor, mask: Tensor) -> Tensor:
        observation = critic_observation[:, : self.observation_size]
        values = self._values(self._outputs(self.network, observation))
        return torch.where(mask, values, -torch.inf).amax(dim=1)

    def loss(self, batch: Any) -> Tensor:
        settings = self.settings
        discount = settings.gamma * batch.continuing
        with torch.no_grad():
            by_target = self._outputs(self.target_network, batch.next_observation)
            for_choice = self._outputs(self.network, batch.next_observation) if settings.double else by_target
            next_outputs = _of_action(by_target, _best_legal(self._values(for_choice), batch.next_mask))
            target = batch.reward + discount * self._values(next_outputs)
        taken = _of_action(self._outputs(self.network, batch.observation), batch.action)
        value = self._values(taken)
        error = (value - target).abs()

        if settings.atoms == 1:
            squared_part = (
                error if settings.huber_delta is None else torch.minimum(error, settings.huber_delta)
            )
            losses = squared_part * (error - 0.5 * squared_part)
        else:
            returns = batch.reward[:, None] + discount[:, None] * self._atoms(taken)
            target_chances = self._projected(returns, next_outputs.softmax(dim=1))
            losses = -(target_chances * taken.log_softmax(dim=1)).sum(dim=1)

        if settings.prioritised:
            self.prioritise(formulas.priority(error, settings.priority_exponent))
            losses = losses * formulas.loss_weights(
                batch.weight, settings.importance_exponent, settings.progress
            )
        if self.every(settings.target_period):
            self.follow(self.target_network, self.network, settings.tau)
        self.log(value=value)
        return losses.mean()

    def _outputs(self, network: nn.Module, observation: Tensor) -> Tensor:
        """[batch, actions, atoms]"""
        outputs = network(observation).float().unflatten(1, (-1, self.settings.atoms))
        return formulas.with_state_value(outputs) if self.settings.duelling else outputs

    def _values(self, outputs: Tensor) -> Tensor:
        """[...] from outputs [..., atoms]."""
        if self.settings.atoms == 1:
            return outputs[..., 0]
        return (outputs.softmax(dim=-1) * self._atoms(outputs)).sum(dim=-1)

    def _atoms(self, template: Tensor) -> Tensor:
        """[atoms] evenly spaced returns, on the template's device."""
        return formulas.atom_returns(self.settings, torch.arange(self.settings.atoms, device=template.device))

    def _projected(self, returns: Tensor, chances: Tensor) -> Tensor:
        """[batch, atoms] each return's chance, divided between the atoms beside it (Bellemare et al. 2017, eq. 7)."""
        returns = returns.clamp(*return_range(self.settings))
        distances = (returns[:, :, None] - self._atoms(returns)).abs() / formulas.atom_spacing(self.settings)
        return ((1 - distances).clamp(min=0) * chances[:, :, None]).sum(dim=1)


def _best_legal(values: Tensor, mask: Tensor) -> Tensor:
    """[batch] actions, from values and a mask [batch, actions]."""
    return torch.where(mask, values, -torch.inf).argmax(dim=1)


def _of_action(outputs: Tensor, action: Tensor) -> Tensor:
    """[batch, atoms] from outputs [batch, actions, atoms]."""
    return outputs.gather(1, action[:, None, None].expand(-1, 1, outputs.shape[2]))[:, 0]
