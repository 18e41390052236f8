"""SAC's presets. docs/benchmarks.md says what they reach."""

from typing import Any

from corral.config.presets import Preset, TaskSize

_MOST_UPDATES_PER_STEP_OF_ALL_ENVS = 8
_STEPS_PER_ROUND = 128
_SMALL_TASK = 8
"""In features and actions together."""


def _fast(task: TaskSize) -> dict[str, Any]:
    """A small task gets half the width and four times the updates, which is about the same arithmetic per step."""
    is_small = task.features + task.actions <= _SMALL_TASK and not task.has_pictures
    width, updates_per_step = (64, 0.5) if is_small else (128, 0.125)
    return {
        "normalise_observations": True,
        "normalise_rewards": True,
        "normalise_layers": True,
        "critic_atoms": 48,
        "return_steps": 3,
        "policy_delay": 2,
        "hidden": (width, width),
        "batch": 128,
        "actor_learning_rate": 1e-3,
        "critic_learning_rate": 1e-3,
        "tau": 0.01,
        "initial_temperature": 0.01,
        "target_entropy": -0.5,
        "updates_per_step": min(updates_per_step, _MOST_UPDATES_PER_STEP_OF_ALL_ENVS / task.envs),
        "fragment_steps": max(_STEPS_PER_ROUND // task.envs, 1),
    }


PRESETS = {"fast": Preset(num_envs=8, settings=_fast)}
