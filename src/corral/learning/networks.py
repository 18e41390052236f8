"""An actor and a critic applied to a minibatch in torch, on a shared trunk if there is one."""

from typing import Any, NamedTuple

from torch import Tensor

from corral.learning.batches import FROM_FRAGMENTS, fragment_fields, raw_leaves
from corral.learning.extra_loss import ExtraLoss
from corral.policy.architecture import Architecture
from corral.policy.distributions import SCORED, masked
from corral.policy.torch.networks import Tensors, run


class Predictions(NamedTuple):
    """What the networks make of a minibatch. [P, B] each, unless noted."""

    log_probability: Tensor
    entropy: Tensor
    value: Tensor
    extra_loss: Tensor | None
    """[P] the user's, if there is one."""


class ActorCriticNetworks:
    def __init__(
        self, architecture: Architecture, sequence_steps: int, extra_loss: Any, members: int
    ) -> None:
        """A minibatch is whole sequences of `sequence_steps`, each from the memory that acting recorded."""
        self._actor = architecture.actor
        self._critic = architecture.critic
        self._trunk = architecture.trunk
        self._parts = architecture.parts
        self._actions = architecture.actions
        self._score = SCORED[architecture.spec.distribution].score
        self._sequence_steps = sequence_steps
        self._extra_loss = extra_loss and ExtraLoss(extra_loss, architecture, members, FROM_FRAGMENTS)

    def __call__(self, parameters: Tensor, batch: Tensors) -> Predictions:
        parts = self._parts.split(parameters)
        inputs = batch["features"]
        if self._trunk:
            inputs, _ = self._trunk.remember(
                parts["trunk"],
                self._trunk.encode(parts["trunk"], inputs, raw_leaves(batch)),
                batch["memory"][:, :: self._sequence_steps],
                batch["starts"].unflatten(1, (-1, self._sequence_steps)),
            )
        outputs = masked(run(self._actor, parts["actor"], inputs), batch.get("mask"))
        value = run(self._critic, parts["critic"], inputs)[..., 0]
        log_probability, entropy = self._score(self._actions, outputs, parts["log_std"], batch["actions"])
        extra_loss = None
        if self._extra_loss:
            extra_loss = self._extra_loss(parts, *fragment_fields(batch, inputs))
        return Predictions(log_probability, entropy, value, extra_loss)
