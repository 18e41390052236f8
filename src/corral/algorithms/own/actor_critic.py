"""Declares the networks of PPO and A3C: an actor, its deviations, and a critic of the state's value."""

import dataclasses
import math

import numpy as np

from corral.algorithms.own.fragments_learner import FragmentsLearner
from corral.data.shared import Arrays
from corral.learning.learner import Metrics
from corral.learning.policy_learner import initial_parameters
from corral.policy.distributions import scored_for
from corral.policy.parameters import Mlp, Network
from corral.policy.spec import PolicySpec

_ACTOR_GAIN = 0.01
"""A small last layer starts every action equally likely, whatever the observation."""
_SMALL_GAIN = 0.01
"""On raw inputs, a critic's first values could otherwise be far larger than the rewards, and drown the advantages."""


class ActorCriticLearner(FragmentsLearner):
    joins_networks = True

    def _declare(self, common: PolicySpec) -> PolicySpec:
        return dataclasses.replace(common, distribution=scored_for(common.actions()))

    def _declared_values(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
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

    def _deviation_metrics(self) -> Metrics:
        if not self.parts.sizes["log_std"]:
            return {}
        return {"action_deviation": np.exp(self.part("log_std")).mean(axis=1)}
