"""Declares the networks of PPO, A3C and students: an actor, its deviations, and a critic of the state's value."""

import dataclasses
import math
from typing import Any

import numpy as np

from corral.algorithms.own.fragments_learner import FragmentsLearner
from corral.data.shared import Arrays
from corral.learning.engines import FusedEngine
from corral.learning.learner import Metrics, StepSize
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

    def step_size(self) -> StepSize:
        samples = self.experience.samples
        minibatch = self.experience.copies * min(self._minibatch(samples), samples)
        return StepSize(self.members * minibatch, self.parts.size)

    def _kernel_arguments(self, engine: FusedEngine, tables: Arrays, order: np.ndarray) -> dict[str, Any]:
        """What every kernel for these networks takes, to step once for each minibatch of `order` [P, epochs, n]."""
        actor, critic, memory = (
            self.architecture.actor,
            self.architecture.critic,
            self.architecture.lone_memory,
        )
        assert isinstance(actor, Mlp) and isinstance(critic, Mlp)
        minibatch = self._minibatch_in(order)
        threads = engine.threads_for(self.members, minibatch, self.parts.size)
        trained = ("parameters", "first_moments", "second_moments", "optimiser_steps")
        return {
            "actor": actor.sizes,
            "critic": critic.sizes,
            "activation": actor.activation,
            "categories": self.actions.categories,
            "memory": self.policy.memory,
            "memory_sizes": memory.sizes if memory else (),
            "sequence_steps": self.experience.sequence_steps,
            "states": tables.get("memory"),
            "starts": tables.get("starts"),
            **{name: self.state[name] for name in trained},
            "features": tables["features"],
            "critic_features": self.architecture.for_critic(tables["features"]),
            "actions": tables["actions"],
            "masks": tables["mask"].astype(np.float32) if "mask" in tables else None,
            "samples": tables["samples"],
            "order": order,
            "minibatch": minibatch,
            # A member's threads wait for each other, which is slow while actors hold the cores.
            "threads": min(threads, self.members) if self.overlaps else threads,
        }

    def _deviation_metrics(self) -> Metrics:
        if not self.parts.sizes["log_std"]:
            return {}
        return {"action_deviation": np.exp(self.part("log_std")).mean(axis=1)}
