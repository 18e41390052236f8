"""What keeps PPO from losing in a long run what it has learned: a guarded learning rate, and a growing horizon."""

import numpy as np

SHARE = "guarded_share"
"""In the state: [P] what the guarded schedule multiplies the linear one's rate by."""
_LOWEST_SHARE = 0.01
_LARGEST_EXCESS = 4.0
_GAIN = 0.1
"""One update's KL is noisy, so the share takes about ten to follow it."""
STEPS_BEFORE_GROWTH = 1_000_000


def next_share(share: np.ndarray, kl: np.ndarray, desired_kl: float) -> np.ndarray:
    """[P] lower after an update whose mean KL was over twice the desired one, and else higher again, up to 1.

    A policy's deviation shrinks as it learns, and its weights grow. The same learning rate then moves it ever
    further, which the clip does not prevent, until each update undoes more than it gains.
    """
    excess = np.nan_to_num(kl / (2 * desired_kl), nan=1).clip(1 / _LARGEST_EXCESS, _LARGEST_EXCESS)
    return (share / excess**_GAIN).clip(_LOWEST_SHARE, 1)


def next_gamma(gamma: np.ndarray, previous_step: int, step: int, most_growth: float) -> np.ndarray:
    """[P] with the horizon, 1 / (1 - gamma), stretched by as much as it grows between the two steps.

    A short horizon learns a gait sooner. But it then goes on trading a fall that lies beyond it for speed.
    """
    before, now = (min(max(one / STEPS_BEFORE_GROWTH, 1), most_growth) for one in (previous_step, step))
    return gamma if now == before else 1 - (1 - gamma) * before / now
