"""Initial parameters of one member's network, flat."""

import numpy as np

from corral.policy.parameters import Mlp


def orthogonal(mlp: Mlp, last_gain: float, generator: np.random.Generator) -> np.ndarray:
    """Orthogonal weights (Saxe et al. 2014) with a gain of the root of 2 in hidden layers, and zero biases."""
    pieces = []
    for index, (inputs, outputs) in enumerate(mlp.layers, 1):
        basis, triangle = np.linalg.qr(
            generator.standard_normal((max(inputs, outputs), min(inputs, outputs)))
        )
        basis *= np.sign(np.diag(triangle)) * (last_gain if index == len(mlp.layers) else np.sqrt(2))
        pieces += [(basis if inputs >= outputs else basis.T).ravel(), np.zeros(outputs)]
    return np.concatenate(pieces)


def uniform(mlp: Mlp, generator: np.random.Generator) -> np.ndarray:
    """Weights and biases within 1 / sqrt(inputs) of zero."""
    return np.concatenate(
        [generator.uniform(-1, 1, (inputs + 1) * outputs) / np.sqrt(inputs) for inputs, outputs in mlp.layers]
    )
