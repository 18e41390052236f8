"""SAC's presets. docs/learning.md says how their values were chosen, and what they reach."""

from typing import Any

from corral.config.presets import Preset, TaskSize

_UPDATES_PER_STEP = 0.25
_MOST_UPDATES_PER_STEP_OF_ALL_ENVS = 8
_STEPS_PER_ROUND = 128


def _fast(task: TaskSize) -> dict[str, Any]:
    return {
        "normalise_observations": True,
        "normalise_rewards": True,
        "normalise_layers": True,
        "critic_atoms": 48,
        "return_steps": 3,
        "policy_delay": 2,
        "hidden": (128, 128),
        "batch": 128,
        "actor_learning_rate": 1e-3,
        "critic_learning_rate": 1e-3,
        "tau": 0.01,
        "initial_temperature": 0.01,
        "target_entropy": -0.5,
        "updates_per_step": min(_UPDATES_PER_STEP, _MOST_UPDATES_PER_STEP_OF_ALL_ENVS / task.envs),
        "fragment_steps": max(_STEPS_PER_ROUND // task.envs, 1),
    }


PRESETS = {"fast": Preset(num_envs=8, settings=_fast)}
