"""The uniformly random actions with which a learner from replay begins, as arrays or as tensors."""

from typing import Any

import numpy as np

from corral.data.tensors import library_of, like
from corral.policy.actions import Actions
from corral.policy.distributions import Categorical, masked
from corral.policy.noise import Draws


def warm_up_noise(actions: Actions, draws: Draws, is_masked: bool) -> Any:
    """[rows, steps, ...] the noise from which `warm_up_samples` makes random actions."""
    if is_masked:
        return draws.uniform(actions.options)
    unit = draws.uniform(actions.width)
    if not actions.categories:
        return 2 * unit - 1
    return library_of(unit).floor(unit * like(unit, np.array(actions.categories)))


def warm_up_samples(actions: Actions, noise: Any, mask: Any) -> Any:
    """[..., width] uniform over the legal actions, from one step's noise. Without a mask, that is the noise."""
    return noise if mask is None else Categorical.mode(actions, masked(noise, mask))
