"""`DQN.act` in NumPy, for collecting on the fused engine. Torch would take several times as long as a small env."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from corral.algorithms.dqn.settings import HIGHEST_EPSILON, DQNConfig
from corral.policy.acting import Outputs, Weights
from corral.policy.parameters import Binder, Mlp


@dataclass(frozen=True)
class EpsilonGreedy:
    """An acting `Shortcut`."""

    own: DQNConfig
    network: Mlp
    order: np.ndarray
    """The network's parameters, in the order in which `network` has them."""
    member_settings: Sequence[str]

    def __call__(self, weights: Weights, bind: Binder, members: np.ndarray) -> Outputs:
        network = bind(self.network, weights["parameters"].take(self.order, axis=1), members)
        epsilon = self._epsilon(weights["settings"])[members, None]
        rows = np.arange(len(members))
        greedy_share = 1 - epsilon[:, 0]

        def logits(features: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
            values = self._values(network(features))
            options = values.shape[1]
            if mask is not None:
                values = np.where(mask, values, -np.inf)
                options = np.maximum(mask.sum(axis=1, keepdims=True, dtype=np.float32), 1)
            chances = (epsilon / options).repeat(values.shape[1], axis=1)
            chances[rows, values.argmax(axis=1)] += greedy_share
            return np.log(chances)

        return logits

    def _epsilon(self, settings: np.ndarray) -> np.ndarray:
        """[P] from the table of settings. It is above 0, so that every chance has a logarithm."""
        named = dict(zip((*self.member_settings, "progress"), settings.T, strict=True))
        left = np.maximum(1 - named["progress"] / named["exploration_fraction"], 0)
        epsilon = named["final_epsilon"] + left * (1 - named["final_epsilon"])
        return np.asarray(epsilon.clip(1e-30, HIGHEST_EPSILON))

    def _values(self, outputs: np.ndarray) -> np.ndarray:
        """[rows, actions], or with one atom those plus a number for each row, which changes no choice."""
        own = self.own
        if own.atoms == 1:
            return outputs[:, :-1] if own.duelling else outputs
        logits = outputs.reshape(len(outputs), -1, own.atoms)
        if own.duelling:
            advantages, state_value = logits[:, :-1], logits[:, -1:]
            logits = state_value + advantages - advantages.mean(axis=1, keepdims=True)
        shares = np.exp(logits - logits.max(axis=2, keepdims=True))
        atoms = np.linspace(own.lowest_return, own.highest_return, own.atoms)
        return np.asarray(shares @ atoms / shares.sum(axis=2))
