"""`DQN.act` in NumPy, for collecting on the fused engine. Torch would take several times as long as a small env."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.algorithms.dqn import formulas
from corral.algorithms.dqn.settings import DQNConfig
from corral.policy.acting import Outputs, Weights
from corral.policy.parameters import Mlp, NetworkLoader

_LOWEST_EPSILON = 1e-30
"""Stands for 0, so that every chance has a logarithm."""


@dataclass(frozen=True)
class EpsilonGreedy:
    """An acting `NumpyActor`."""

    algorithm: DQNConfig
    network: Mlp
    order: np.ndarray
    """The network's parameters, in the order in which `network` has them."""
    member_settings: Sequence[str]

    def __call__(self, weights: Weights, bind: NetworkLoader, members: np.ndarray) -> Outputs:
        network = bind(self.network, weights["parameters"].take(self.order, axis=1), members)
        epsilon = self._epsilon(weights["settings"])[members, None]
        actions = np.arange(self.network.outputs // self.algorithm.atoms - self.algorithm.duelling)

        def log_chances(options: Any) -> tuple[np.ndarray, np.ndarray]:
            """[rows, 1] that of the best action, and that of each other, among so many legal `options`."""
            of_best, of_others = formulas.greedy_chances(epsilon, options)
            return np.log(of_best), np.log(of_others)

        among_all = log_chances(len(actions))

        def logits(features: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
            values = self._values(network(features))
            chances = among_all
            if mask is not None:
                values = np.where(mask, values, -np.inf)
                chances = log_chances(np.maximum(mask.sum(axis=1, keepdims=True, dtype=np.float32), 1))
            return np.where(actions == values.argmax(axis=1, keepdims=True), *chances)

        return logits

    def _epsilon(self, settings: np.ndarray) -> np.ndarray:
        """[P] from the table of settings."""
        named = dict(zip((*self.member_settings, "progress"), settings.T, strict=True))
        epsilon = formulas.epsilon(named["progress"], named["exploration_fraction"], named["final_epsilon"])
        return np.asarray(epsilon.clip(min=_LOWEST_EPSILON))

    def _values(self, outputs: np.ndarray) -> np.ndarray:
        """[rows, actions], or with one atom those plus a number for each row, which changes no choice."""
        algorithm = self.algorithm
        if algorithm.atoms == 1:
            return outputs[:, :-1] if algorithm.duelling else outputs
        logits = outputs.reshape(len(outputs), -1, algorithm.atoms)
        if algorithm.duelling:
            logits = formulas.with_state_value(logits)
        shares = np.exp(logits - logits.max(axis=2, keepdims=True))
        atoms = formulas.atom_returns(algorithm, np.arange(algorithm.atoms))
        return np.asarray(shares @ atoms / shares.sum(axis=2))
