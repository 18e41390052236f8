"""What keeps PPO from losing in a long run what it has learned: smaller moves, lasting noise and a growing horizon."""

import math

import numpy as np

SHARE = "guarded_share"
"""In the state: [P] what the guarded schedule multiplies the linear one's rate by, for all but critics."""
_LOWEST_SHARE = 0.01
_LARGEST_EXCESS = 4.0
_GAIN = 0.1
"""One update's KL is noisy, so the share takes about ten to follow it."""
FLOOR = "least_log_std"
"""In the state: [P, actions] what the guarded schedule holds the log deviations at or above, in a long run."""
LONG_RUN_UPDATES = 500
LONG_RUN_STEPS = 1_000_000


def allowed_kl(desired_kl: float, number: int) -> float:
    """The mean KL that the `number`th update may have: twice the desired one, and ever less in a long run.

    Advantages are standardised, so an update moves the policy as far on noise as on a signal, and such moves add up.
    """
    return 2 * desired_kl * math.sqrt(LONG_RUN_UPDATES / max(number, LONG_RUN_UPDATES))


def next_share(share: np.ndarray, kl: np.ndarray, allowed: float) -> np.ndarray:
    """[P] lower after an update whose mean KL was over the allowed one, and else higher again, up to 1.

    A policy's deviation shrinks as it learns, and its weights grow. The same learning rate then moves it ever
    further, which the clip does not prevent, until each update undoes more than it gains.
    """
    excess = np.nan_to_num(kl / allowed, nan=1).clip(1 / _LARGEST_EXCESS, _LARGEST_EXCESS)
    return (share / excess**_GAIN).clip(_LOWEST_SHARE, 1)


def first_floor(initial_deviation: float) -> float:
    """The log of an eighth of it. Where a task needs less noise before its run is long, the floor follows that down.

    With next to no noise a policy drifts to the brink of failing, and cannot find out which way leads back.
    """
    return math.log(initial_deviation / 8)


def next_gamma(gamma: np.ndarray, previous_step: int, step: int, most_growth: float) -> np.ndarray:
    """[P] with the horizon, 1 / (1 - gamma), stretched by as much as it grows between the two steps.

    A short horizon learns a gait sooner. But it then goes on trading a fall that lies beyond it for speed.
    """
    before, now = (min(max(one / LONG_RUN_STEPS, 1), most_growth) for one in (previous_step, step))
    return gamma if now == before else 1 - (1 - gamma) * before / now
