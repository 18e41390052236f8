"""The guarded schedule, which keeps PPO's updates from growing as a run goes on.

A policy's deviation shrinks as it learns, and its weights grow. The same learning rate then moves it ever further,
which the clip does not prevent, until each update undoes more than it gains.
"""

import numpy as np

SHARE = "guarded_share"
"""In the state: [P] what the linear schedule's rate is multiplied by."""
_LOWEST_SHARE = 0.01
_LARGEST_EXCESS = 4.0
_GAIN = 0.1
"""One update's KL is noisy, so the share takes about ten to follow it."""


def next_share(share: np.ndarray, kl: np.ndarray, desired_kl: float) -> np.ndarray:
    """[P] lower after an update whose mean KL was over twice the desired one, and else higher again, up to 1."""
    excess = np.nan_to_num(kl / (2 * desired_kl), nan=1).clip(1 / _LARGEST_EXCESS, _LARGEST_EXCESS)
    return (share / excess**_GAIN).clip(_LOWEST_SHARE, 1)
