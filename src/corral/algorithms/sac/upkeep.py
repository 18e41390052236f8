"""What SAC does to its weights once a round of updates, beside Adam's steps. Each takes arrays or tensors [P, size]."""

import math
from typing import Any

import numpy as np

from corral.data.tensors import library_of, like
from corral.policy.parameters import Mlp


def normalise_weights(mlp: Mlp, parameters: Any) -> None:
    """Scale each hidden layer of one or more such networks, so that its units' weights have a mean square length of 1.

    Normalised layers give the same outputs at any scale. But Adam lets their weights grow, and so turns them ever more
    slowly, whatever the learning rate (Lyle et al. 2024).
    """
    for start in range(0, parameters.shape[1], mlp.size):
        for inputs, units in mlp.layers[:-1]:
            layer = parameters[:, start : start + (inputs + 1) * units]
            layer *= math.sqrt(units) / library_of(layer).sqrt((layer * layer).sum(1))[:, None]
            start += layer.shape[1]


def copy_first_critic(critics: Any, members: np.ndarray) -> None:
    """Make the second of two critics the same as the first, for the `members` [P] that are true."""
    size = critics.shape[1] // 2
    first, second = critics[:, :size], critics[:, size:]
    second[:] = library_of(critics).where(like(critics, members[:, None]), first, second)
