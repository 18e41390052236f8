"""ManiSkill's tasks ship no configuration. These are the settings of its PPO baselines and their example commands."""

from __future__ import annotations

from typing import Any

_SHORT_EPISODE_STEPS = 50
_NEAR_SIGHTED = {"gamma": 0.8, "gae_lambda": 0.9}
"""Dense rewards lead an arm from one stage to the next, so it need not look far."""
_FAR_SIGHTED = {"gamma": 0.99, "gae_lambda": 0.95}
_BY_NAME = {
    ("TwoRobot", "TriFinger", "OpenCabinet", "PegInsertionSide", "UnitreeG1PlaceApple"): _NEAR_SIGHTED,
    ("PushT-",): {**_NEAR_SIGHTED, "gamma": 0.99},
    ("RollBall",): {**_NEAR_SIGHTED, "gamma": 0.95},
    ("MS-Ant", "MS-Humanoid"): {**_NEAR_SIGHTED, "gamma": 0.97, "entropy_weight": 1e-3},
}
"""By the start of a task's name, for those whose commands do not go by the length of an episode."""
_SHARED = {
    "fragment_steps": 50,
    "epochs": 8,
    "minibatches": 32,
    "learning_rate": 3e-4,
    "learning_rate_schedule": "constant",
    "target_kl": 0.1 / 1.5,  # Corral stops at 1.5 times its target.
    "value_weight": 0.25,
    "entropy_weight": 0.0,
    "max_gradient_norm": 0.5,
    "hidden": (256,) * 3,
    "activation": "tanh",
}


def of_maniskill(task: str, own_limit: int | None) -> dict[str, Any]:
    """`own_limit` is the time limit with which the task is registered."""
    is_short = own_limit is not None and own_limit <= _SHORT_EPISODE_STEPS
    named = (values for starts, values in _BY_NAME.items() if task.startswith(starts))
    horizon = next(named, _NEAR_SIGHTED if is_short else _FAR_SIGHTED)
    return {
        "origin": "ManiSkill",
        "cause": "from ManiSkill's baselines",
        "ppo": {**_SHARED, **horizon},
        "minibatch_rows": 16,
    }
