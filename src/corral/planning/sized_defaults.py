"""The defaults that follow from an env's spaces: those of a preset, and those for bounded actions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from corral.algorithms.config import Config
from corral.config.presets import TaskSize
from corral.learning.learner import common_spec
from corral.planning.batched_defaults import suggested
from corral.planning.games import space_for_encoder
from corral.policy.actions import Actions
from corral.policy.spec import PolicySpec

_FEWEST_JOINTS = 6
"""The defaults for bounded actions help with this many. They cost Pendulum, with one, and Hopper, with three."""


def sized_defaults(config: Config, description: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Settings of the algorithm for simulators of this description, by their cause."""
    agents = description.get("game") or [description]
    policy = common_spec(config, space_for_encoder(config, description), agents[0]["action_space"])
    causes = {}
    if config.preset:
        causes[f"for the preset {config.preset}"] = _of_preset(config.preset, config, policy)
    # A batched simulator's defaults were chosen without these.
    if not suggested(config, description).settings:
        each = [dataclasses.replace(policy, action_space=one["action_space"]).actions() for one in agents]
        if all(map(_are_like_joints, each)):
            causes["for six or more bounded actions"] = _for_bounded_actions(config)
    return causes


def _are_like_joints(actions: Actions) -> bool:
    return not actions.categories and actions.width >= _FEWEST_JOINTS and bool(actions.bounded.all())


def _for_bounded_actions(config: Config) -> Mapping[str, Any]:
    defaults = dict(config.algorithm.bounded_action_defaults)
    if config.init is not None:  # A trained agent brings its own deviation.
        defaults.pop("initial_deviation", None)
    return defaults


def _of_preset(name: str, config: Config, policy: PolicySpec) -> Mapping[str, Any]:
    features = policy.features()
    task = TaskSize(
        features=features.size,
        has_pictures=bool(features.raw),
        actions=policy.actions().width,
        envs=config.envs_per_member,
    )
    return config.algorithm.presets[name].settings(task)
