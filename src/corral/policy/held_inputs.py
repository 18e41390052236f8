"""Makes a trained policy read an input that is not normalised, and never varied in training, as it was then.

Nothing has taught the networks what a change in it means. The normaliser does the same for its own features, by a
scale of 0. Training need not hold anything, since the inputs in question have those values anyway.
"""

import numpy as np

from corral.data.shared import Arrays
from corral.policy.features import Features
from corral.policy.normaliser import NO_LIMIT, Moments, has_varied, is_normalised
from corral.policy.seats import own_arrays, prefix_of
from corral.policy.spec import PolicySpec

VARIATION = "variation"
"""Names the features' `Moments` in a learner's state, which count until all have varied."""


def is_watching(state: Arrays, features: Features) -> bool:
    """Whether the `VARIATION` must take in further features."""
    if f"{VARIATION}.count" not in state:
        return False
    moments = Moments.within(state, VARIATION)
    return not (moments.count.all() and has_varied(moments, features)[:, features.continuous].all())


def holding_constants(weights: Arrays, state: Arrays, spec: PolicySpec, for_critic: bool = False) -> Arrays:
    """One group's acting weights, with any such inputs `held`. Those `for_critic` cover privileged features too."""
    if f"{VARIATION}.count" not in state:
        return weights
    features, moments = spec.features(with_privileged=True), Moments.within(state, VARIATION)
    width = features.size if for_critic else features.size - features.privileged
    is_held = features.continuous & ~is_normalised(state, features) & ~has_varied(moments, features)
    if not is_held[:, :width].any():
        return weights
    past_selves = len(weights.get("parameters", is_held)) - len(is_held)  # A game's, which hold nothing.
    is_held, values = (np.pad(one[:, :width], ((0, past_selves), (0, 0))) for one in (is_held, moments.mean))
    zeros = np.zeros(is_held.shape, np.float32)
    if "mean" not in weights:
        weights = weights | {"mean": zeros, "scale": zeros + 1, "limit": zeros + NO_LIMIT}
    held = np.where(is_held, values.astype(np.float32), zeros)
    return weights | {"scale": np.where(is_held, zeros, weights["scale"]), "held": held}


def holding_in_all_groups(weights: Arrays, state: Arrays, spec: PolicySpec) -> Arrays:
    """The same for a whole learner's weights and state."""
    return weights | {
        prefix_of(group) + name: array
        for group, own in enumerate(spec.groups)
        for name, array in holding_constants(
            own_arrays(weights, group), own_arrays(state, group), own
        ).items()
    }
