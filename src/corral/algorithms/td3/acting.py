"""`TD3.act` in NumPy, for collecting on the fused engine. Torch would take several times as long as a small env."""

from dataclasses import dataclass

import numpy as np

from corral.policy.acting import Outputs, Weights
from corral.policy.parameters import Mlp, NetworkLoader


@dataclass(frozen=True)
class NoisyActor:
    """An acting `NumpyActor`."""

    network: Mlp
    order: np.ndarray
    """The actor's parameters, in the order in which `network` has them."""
    noise_column: int
    """Where the table of settings has `exploration_noise`."""

    def __call__(self, weights: Weights, bind: NetworkLoader, members: np.ndarray) -> Outputs:
        network = bind(self.network, weights["parameters"].take(self.order, axis=1), members)
        deviations = weights["settings"][members, self.noise_column, None].repeat(
            self.network.outputs, axis=1
        )
        return lambda features, _: np.concatenate([np.tanh(network(features)), deviations], axis=1)
