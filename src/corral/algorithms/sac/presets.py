"""SAC's presets. docs/benchmarks.md says what they reach."""

from typing import Any

from corral.config.algorithms import MANY_ROWS
from corral.config.presets import Preset, TaskSize

_MOST_UPDATES_PER_STEP_OF_ALL_ENVS = 8
_STEPS_PER_ROUND = 128
_FEWEST_UPDATES = 150_000
"""A run with few steps gets more updates on each, up to one, so as to make this many."""
_LARGE_TASK = 48
"""In features and actions together."""
_DECISION_S = 0.05
"""So long an action must last for a critic to tell it from another by one step's outcome."""
_LONG_EPISODE = 500
_GPU_ROWS = 512
"""From so many envs on a GPU, batches are large enough that wide layers take little more time."""


def _fast(task: TaskSize) -> dict[str, Any]:
    return {
        "normalise_observations": True,
        "normalise_rewards": True,
        "normalise_layers": True,
        "normalise_weights": True,
        "critic_atoms": 48,
        "second_critic": "auto",
        "favour_recent_steps": True,
        "policy_delay": 2,
        "batch": 128,
        "actor_learning_rate": 1e-3,
        "critic_learning_rate": 1e-3,
        "learning_rate_schedule": "linear",
        "tau": 0.01,
        "initial_temperature": 0.01,
        **_networks(task),
        **_horizons(task),
        **_exploration(task),
        **_pace(task),
    }


def _networks(task: TaskSize) -> dict[str, Any]:
    if task.is_on_gpu and task.envs >= _GPU_ROWS:
        return {"hidden": (256, 256, 256)}
    is_large = task.features + task.actions > _LARGE_TASK or task.has_pictures
    return {"hidden": (128 if is_large else 96,) * 3}


def _steps_per_decision(task: TaskSize) -> int:
    """For how many steps an action would best be held. An env that does not say counts as having short steps."""
    return round(min(max(_DECISION_S / task.step_s, 1), 3)) if task.step_s else 3


def _horizons(task: TaskSize) -> dict[str, Any]:
    """Short steps get longer targets and discounting, as if each action were held for a few of them."""
    steps = _steps_per_decision(task)
    looks_far = steps > 1 and (task.time_limit or _LONG_EPISODE) >= _LONG_EPISODE and task.envs < MANY_ROWS
    return {"return_steps": steps, "gamma": 0.995 if looks_far else 0.99}


def _exploration(task: TaskSize) -> dict[str, Any]:
    """Far sight favours standing still, so the noise starts wide. With many joints, less on each is enough."""
    steps = _steps_per_decision(task)
    if steps == 1:
        return {"target_entropy": -0.5}
    extra = round(min(0.25 + 1.8 / task.actions, 0.95), 2)
    return {"target_entropy": -0.75, "extra_entropy": extra, "noise_steps": 4 ** (steps - 1)}


def _pace(task: TaskSize) -> dict[str, Any]:
    """With many envs, each still needs time to fall over in the warm-up, and room in replay for an episode."""
    steps, envs = task.steps * task.members_per_replay, task.envs * task.members_per_replay
    most_updates = min(1, _MOST_UPDATES_PER_STEP_OF_ALL_ENVS / task.envs)
    return {
        "updates_per_step": min(max(round(_FEWEST_UPDATES / steps, 2), 0.25), most_updates),
        **({"most_updates_per_step": most_updates} if task.is_timed else {}),
        "fragment_steps": max(_STEPS_PER_ROUND // envs, 1),
        "warm_up_steps": min(max(5000, 64 * envs), steps // 4),
        "replay_steps": max(1_000_000, 512 * envs),
    }


PRESETS = {"fast": Preset(num_envs=8, settings=_fast)}
