"""The defaults that a run's preset gives for its env."""

from collections.abc import Mapping
from typing import Any

from corral.algorithms.config import Config
from corral.config.presets import TaskSize
from corral.learning.learner import common_spec


def preset_defaults(config: Config, description: Mapping[str, Any]) -> Mapping[str, Any]:
    """Settings of the algorithm, for simulators of this description. None without a preset."""
    if not config.preset:
        return {}
    policy = common_spec(config, description["observation_space"], description["action_space"])
    task = TaskSize(
        features=policy.features().size, actions=policy.actions().width, envs=config.envs_per_member
    )
    return config.algorithm.presets[config.preset].settings(task)
