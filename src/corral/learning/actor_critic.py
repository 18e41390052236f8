"""An on-policy learner with an actor and a critic of the state's value, as PPO and A3C have."""

import dataclasses
import math
from typing import Any

import numpy as np

from corral.config.algorithms import ActorCriticConfig
from corral.data.shared import Arrays
from corral.data.tensors import contiguous, is_tensor, like
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.learning.on_policy import FromFragments, PreparedFragment
from corral.learning.policy_learner import PolicyLearner, initial_parameters
from corral.policy.distributions import SCORED, masked
from corral.policy.parameters import Mlp, Network
from corral.policy.spec import PolicySpec

_ACTOR_GAIN = 0.01
"""A small last layer starts every action equally likely, whatever the observation."""
_SMALL_GAIN = 0.01
"""On raw inputs, a critic's first values could otherwise be far larger than the rewards, and drown the advantages."""


class ActorCritic(PolicyLearner):
    algorithm: ActorCriticConfig
    experience: FromFragments
    corrects_lag = False
    """Whether targets are V-trace's, for fragments that older weights collected."""

    def prepare(self, fragment: Fragment) -> PreparedFragment:
        present = self._log_probability if self.corrects_lag else None
        return self.experience.prepare(fragment, self._values, present)

    def _specify(self, common: PolicySpec) -> PolicySpec:
        actions = common.actions()
        distribution = "categorical" if actions.categories else "gaussian"
        critic_hidden = self.algorithm.critic_hidden
        return dataclasses.replace(
            common,
            distribution="mixed" if actions.is_mixed else distribution,
            hidden=self.algorithm.hidden,
            critic_hidden=self.algorithm.hidden if critic_hidden is None else critic_hidden,
            activation=self.algorithm.activation,
        )

    def _initial_parts(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        return {
            "actor": self._initial_network(self.architecture.actor, generator, _ACTOR_GAIN),
            "log_std": np.array(math.log(self.algorithm.initial_deviation or 1)),
            "critic": self._initial_network(self.architecture.critic, generator, 1.0),
        }

    def _initial_network(
        self, network: Network, generator: np.random.Generator, last_gain: float
    ) -> np.ndarray:
        if self.algorithm.initial_weights == "small" and isinstance(network, Mlp):
            return network.uniform(generator, _SMALL_GAIN)
        return initial_parameters(network, generator, last_gain)

    def start_from(self, changes: Arrays) -> None:
        """Take over another agent's state, with an `initial_deviation` in the place of its deviations."""
        parameters = changes["parameters"].copy()
        if self.algorithm.initial_deviation is not None:
            parameters[:, self.parts.columns("log_std")] = math.log(self.algorithm.initial_deviation)
        super().start_from(changes | {"parameters": parameters})

    def _values(self, inputs: Any, members: np.ndarray) -> Any:
        return self.engine.run(self.architecture.critic, self.part("critic"), members, inputs)[:, 0]

    def _log_probability(self, inputs: Any, samples: Any, mask: Any) -> Any:
        actor = self.architecture.actor
        owners = np.repeat(np.arange(self.members), inputs.shape[1] * inputs.shape[2])
        rows = contiguous(inputs[..., : actor.inputs]).reshape(len(owners), -1)
        outputs = like(samples, self.engine.run(actor, self.part("actor"), owners, rows))
        outputs = outputs.reshape(*inputs.shape[:-1], -1)[:, :, :-1]
        outputs = masked(outputs, None if mask is None else like(outputs, mask))
        distribution = SCORED[self.policy.distribution]
        log_std = like(samples, self.part("log_std"))
        if is_tensor(samples):
            return distribution.score(self.actions, outputs, log_std[:, None], samples)[0]
        return distribution.log_probability(self.actions, outputs, log_std[:, None, None], samples)

    def _deviation_metrics(self) -> Metrics:
        if not self.actions.continuous:
            return {}
        return {"action_deviation": np.exp(self.part("log_std")).mean(axis=1)}

    def _torch_networks(self, sequence_steps: int) -> Any:
        from corral.learning.networks import ActorCriticNetworks

        return ActorCriticNetworks(self.architecture, sequence_steps, self.config.extra_loss, self.members)
