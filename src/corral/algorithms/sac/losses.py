"""SAC's losses and its update in torch. B is the size of a batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from corral.algorithms.sac.columns import Settings, Totals
from corral.learning.batches import FROM_REPLAY, raw_leaves, replay_fields
from corral.learning.extra_loss import ExtraLoss
from corral.learning.gradients import gradient_of
from corral.learning.optimisers import Trainable, adam
from corral.learning.replay import Outcomes
from corral.learning.shards import ProcessGroup
from corral.policy.architecture import Architecture
from corral.policy.distributions import SquashedGaussian
from corral.policy.torch.networks import Tensors, run
from corral.policy.torch.values import action_values, critic_outputs, value_loss, value_of

_ADAM_EPSILON = 1e-8


class Groups(NamedTuple):
    """The stretches of the parameters that have a loss and a learning rate each."""

    actor: Any
    critics: Any
    """Both critics, and then the trunk. Only their loss trains it (Yarats et al. 2021), and it has a target too."""
    log_temperature: Any


class Backup(NamedTuple):
    """What the critics should say: `shift` plus `discount` times the return after the next observation, [P, B]."""

    shift: Tensor
    discount: Tensor
    next_outputs: Tensor


class Update:
    """The step of the torch engine: the critics, then the actor against the new critics, then the rest."""

    def __init__(
        self,
        architecture: Architecture,
        extra_loss: Any,
        members: int,
        process_group: ProcessGroup,
        policy_delay: int,
    ) -> None:
        self._process_group = process_group
        self._policy_delay = policy_delay
        self._actor = architecture.actor
        self._critic = architecture.critic
        self._trunk = architecture.trunk
        sizes = architecture.parts.sizes
        self._critic_sizes = [sizes["critic"], sizes["trunk"]]
        self._group_sizes = list(Groups(sizes["actor"], sum(self._critic_sizes), sizes["log_temperature"]))
        self._extra_loss = extra_loss and ExtraLoss(extra_loss, architecture, members, FROM_REPLAY)

    def __call__(self, state: Tensors, batch: dict[str, Any]) -> tuple[Tensors, Tensor]:
        """The actor and the temperature stay as they are unless the batch says `trains_actor`."""
        settings = Settings(*batch["settings"].unbind(-1))
        outcomes = Outcomes(*batch["outcomes"].unbind(-1))
        count = state["optimiser_steps"] + 1
        pieces = [state[name].split(self._group_sizes, dim=1) for name in Trainable._fields]
        old = Groups(*[Trainable(*group) for group in zip(*pieces, strict=True)])
        temperature = old.log_temperature.parameters.exp()

        _, next_inputs = self._encode(old.critics.parameters, batch, "next_")
        next_outputs = run(self._actor, old.actor.parameters, next_inputs)
        next_actions, next_log_probability = SquashedGaussian.draw(next_outputs, batch["next_noise"])
        discount = settings.gamma[:, None] * outcomes.continuing
        reward = settings.reward_scale[:, None] * outcomes.reward
        backup = Backup(
            shift=reward - discount * temperature * next_log_probability,
            discount=discount,
            next_outputs=self._lower_target(state["targets"], batch, next_actions),
        )
        gradient, (critic_loss, inputs) = gradient_of(
            self._critic_loss, old.critics.parameters, batch, backup
        )
        critics = adam(
            old.critics, self._process_group.mean(gradient), count, settings.critic_rate, _ADAM_EPSILON
        )

        actor, log_temperature = old.actor, old.log_temperature
        totals = Totals(*[torch.zeros_like(critic_loss)] * len(Totals._fields))
        if batch["trains_actor"]:
            actor_count = (count - 1) // self._policy_delay + 1
            heads = critics.parameters[:, : self._critic_sizes[0]]
            gradient, totals = gradient_of(
                self._actor_loss, actor.parameters, heads, temperature, batch, inputs, next_inputs
            )
            actor = adam(
                actor, self._process_group.mean(gradient), actor_count, settings.actor_rate, _ADAM_EPSILON
            )

            # The loss is log(temperature) * (entropy - target entropy), so its gradient is the second factor.
            gradient = (totals.entropy - settings.target_entropy * outcomes.valid.mean(dim=1))[:, None]
            log_temperature = adam(
                log_temperature,
                self._process_group.mean(gradient),
                actor_count,
                settings.temperature_rate,
                _ADAM_EPSILON,
            )

        by_array = zip(Trainable._fields, actor, critics, log_temperature, strict=True)
        changed = {name: torch.cat(groups, dim=1) for name, *groups in by_array}
        changed["optimiser_steps"] = count
        changed["targets"] = state["targets"].lerp(critics.parameters, settings.tau[:, None])
        return changed, torch.stack(list(totals._replace(critic_loss=critic_loss)), dim=1)

    def _lower_target(self, targets: Tensor, batch: Tensors, next_actions: Tensor) -> Tensor:
        """[P, B, outputs] of whichever target network gives a sample the lower value."""
        heads, inputs = self._encode(targets, batch, "next_")
        first, second = critic_outputs(self._critic, heads, inputs, next_actions).unbind(1)
        return torch.where((value_of(first) < value_of(second))[..., None], first, second)

    def _encode(self, critics: Tensor, batch: Tensors, prefix: str = "") -> tuple[Tensor, Tensor]:
        """The critics' own parameters without the trunk's, and the networks' inputs [P, B, width]."""
        features = batch[f"{prefix}features"]
        if self._trunk is None:
            return critics, features
        heads, trunk = critics.split(self._critic_sizes, dim=1)
        return heads, self._trunk.encode(trunk, features, raw_leaves(batch, prefix))

    def _critic_loss(
        self, critics: Tensor, batch: Tensors, backup: Backup
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The sum of the members' losses; each one's [P], and the networks' inputs."""
        valid = Outcomes(*batch["outcomes"].unbind(-1)).valid
        heads, inputs = self._encode(critics, batch)
        outputs = critic_outputs(self._critic, heads, inputs, batch["actions"])
        for_both = [field[:, None] for field in backup]
        losses = (value_loss(outputs, *for_both).sum(dim=1) * valid).mean(dim=1)
        return losses.sum(), (losses, inputs)

    def _actor_loss(
        self,
        actor: Tensor,
        heads: Tensor,
        temperature: Tensor,
        batch: Tensors,
        inputs: Tensor,
        next_inputs: Tensor,
    ) -> tuple[Tensor, Totals]:
        """The sum of the members' losses, and metrics [P]."""
        valid = Outcomes(*batch["outcomes"].unbind(-1)).valid
        actions, log_probability = SquashedGaussian.draw(run(self._actor, actor, inputs), batch["noise"])
        value = action_values(self._critic, heads, inputs, actions).amin(dim=1)
        terms = torch.stack([temperature * log_probability - value, -log_probability, value], dim=1)
        loss, entropy, mean_value = (terms * valid[:, None]).mean(dim=2).unbind(1)
        extra_loss = zeros = torch.zeros_like(loss)
        if self._extra_loss:
            parts = {"actor": actor, "log_std": actor[:, :0], "critic": heads}
            extra_loss = self._extra_loss(parts, *replay_fields(batch, inputs, next_inputs))
        totals = Totals(
            critic_loss=zeros, actor_loss=loss, entropy=entropy, value=mean_value, extra_loss=extra_loss
        )
        return (loss + extra_loss).sum(), totals
