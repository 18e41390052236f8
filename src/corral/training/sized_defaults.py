"""The defaults that follow from an env's spaces: those of a preset, and those for bounded actions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from corral.algorithms.config import Config
from corral.config.presets import TaskSize
from corral.learning.learner import common_spec
from corral.policy.spec import PolicySpec
from corral.training.batched_defaults import suggested
from corral.training.games import space_for_encoder


def sized_defaults(config: Config, description: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Settings of the algorithm for simulators of this description, by their cause."""
    agents = description.get("game") or [description]
    policy = common_spec(config, space_for_encoder(config, description), agents[0]["action_space"])
    causes = {}
    if config.preset:
        causes[f"for the preset {config.preset}"] = _of_preset(config.preset, config, policy)
    # A trained agent brings its own deviation, and a batched simulator's defaults were chosen without these.
    if config.conventions > 1 and config.init is None and not suggested(config, description).settings:
        each = [dataclasses.replace(policy, action_space=one["action_space"]).actions() for one in agents]
        if all(not actions.categories and actions.bounded.all() for actions in each):
            causes["for bounded actions"] = config.algorithm.bounded_action_defaults
    return causes


def _of_preset(name: str, config: Config, policy: PolicySpec) -> Mapping[str, Any]:
    features = policy.features()
    task = TaskSize(
        features=features.size,
        has_pictures=bool(features.raw),
        actions=policy.actions().width,
        envs=config.envs_per_member,
    )
    return config.algorithm.presets[name].settings(task)
