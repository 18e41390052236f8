"""SAC, for one agent. The torch engine runs these losses, and the tests hold the fused kernel to them."""

import copy
from typing import Any

import torch
from torch import Tensor, distributions, nn

from corral.algorithms.own.algorithm import Algorithm
from corral.algorithms.sac.learner import SACLearner
from corral.algorithms.sac.settings import SACConfig
from corral.policy.distributions import SquashedGaussian
from corral.policy.torch.values import lowest, value_loss, value_of


class SAC(Algorithm):
    """Soft actor-critic (Haarnoja et al. 2018). Subclass it, and override what you want to change.

    A critic has one output, which is the value, or with `critic_atoms` the logits of that many returns.
    A subclass writes for one member, though the losses here also broadcast over a first axis of members.
    """

    __module__ = "corral"  # Snapshots store the class by its import name, so it must be the public one.
    _settings_class = SACConfig
    _learner_class = SACLearner
    _broadcasts = True
    _per_sample = ("action_value",)
    learns_from = "replay"
    loss_order = ("critic_loss", "actor_loss")

    def build(self) -> None:
        self.actor = self._declared("actor")
        self.critic = self.build_critics()
        self.log_temperature = self._declared("log_temperature")
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False).eval()

    def build_critics(self) -> nn.ModuleList:
        """Two of the MLP that the settings describe, or else of the run's own `critic`."""
        return self._declared("critic")

    def gaussian(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """The means and log deviations [batch, action_size] of the actions before their tanh."""
        return SquashedGaussian.mean_and_log_std(self.actor(observation))

    def act(self, observation: Tensor) -> distributions.Distribution:
        mean, log_std = self.gaussian(observation)
        normal = distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)
        return distributions.TransformedDistribution(normal, distributions.TanhTransform(cache_size=1))

    def sample(self, observation: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions from standard normal noise, with gradients, and their log-probabilities [batch]."""
        return SquashedGaussian.draw(*self.gaussian(observation), noise)

    def value(self, critic_observation: Tensor) -> Tensor:
        mean, _ = self.gaussian(critic_observation[:, : self.observation_size])
        return self.action_value(critic_observation, mean.tanh())

    def critic_values(self, critic_observation: Tensor, action: Tensor) -> Tensor:
        """[critics, batch] each critic's value, whatever its number of outputs."""
        return value_of(_outputs(self.critic, critic_observation, action))

    def action_value(self, critic_observation: Tensor, action: Tensor) -> Tensor:
        """[batch] the lowest of the critics' values."""
        return self.critic_values(critic_observation, action).amin(dim=0)

    def temperature(self) -> Tensor:
        """The weight of the entropy, as a constant. If the setting `temperature` is given, Corral holds it there."""
        return self.log_temperature.detach().exp()

    def critic_loss(self, batch: Any) -> dict[str, Tensor]:
        settings = self.settings
        with torch.no_grad():
            next_action, next_log_probability = self.sample(batch.next_observation, batch.next_noise)
            next_outputs = self.target(batch.target_observation, next_action)
            discount = settings.gamma * batch.continuing
            reward = settings.reward_scale * batch.reward
            soft_reward = reward - discount * self.temperature() * next_log_probability
        outputs = _outputs(self.critic, batch.critic_observation, batch.action)
        errors = value_loss(outputs, soft_reward, discount, next_outputs)
        self.follow(self.target_critic, self.critic, settings.tau)
        return {"critic": _mean(errors.sum(dim=0), batch)}

    def target(self, critic_observation: Tensor, action: Tensor) -> Tensor:
        """[batch, outputs] those of whichever target critic gives a sample the lowest value."""
        return lowest(_outputs(self.target_critic, critic_observation, action))

    def actor_loss(self, batch: Any) -> dict[str, Tensor]:
        """It meets the critics after their step."""
        if not self.every(self.settings.policy_delay):
            return {}
        self.critic.eval()  # Normalised over this batch, the values would have one mean whatever the actions.
        action, log_probability = self.sample(batch.observation, batch.noise)
        if self.settings.critic_warm_up_steps:
            action = _Pulled.apply(action, batch.pull[..., None] * (action.detach() - batch.action))
        value = self.action_value(batch.critic_observation, action)
        self._log_usual(value=value * batch.valid, entropy=-log_probability * batch.valid)
        return {
            "actor": _mean(self.temperature() * log_probability - value, batch),
            "log_temperature": self.temperature_loss(log_probability.detach(), batch),
        }

    def temperature_loss(self, log_probability: Tensor, batch: Any) -> Tensor:
        """Raises the temperature while the entropy is below its target, and else lowers it."""
        target_entropy = self.settings.target_entropy * self.action_size
        return _mean(self.log_temperature * (-log_probability - target_entropy), batch)


class _Pulled(torch.autograd.Function):
    """The action as it is. Its gradient gains `offset` times its own length, which pulls it towards a replayed one.

    Critics are often wrong about actions that nobody has tried (Fujimoto and Gu 2021). Whatever the rewards' scale,
    the pull balances their slope where the offset has a length of 1.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(action: Tensor, offset: Tensor) -> Tensor:
        return action.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient + gradient.norm(dim=-1, keepdim=True) * ctx.saved_tensors[0], None


def _outputs(critics: nn.ModuleList, observation: Tensor, action: Tensor) -> Tensor:
    """[critics, batch, outputs]"""
    inputs = torch.cat([observation, action], dim=-1)
    return torch.stack([critic(inputs) for critic in critics])


def _mean(term: Tensor, batch: Any) -> Tensor:
    """Samples that are no steps, such as the slot of an episode's final observation, count as 0."""
    return (term * batch.valid).mean(dim=-1)
