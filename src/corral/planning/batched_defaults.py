"""The defaults that a batched simulator brings: its task's own agent configuration, or those for many rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from corral.algorithms.config import Config
from corral.config.algorithms import MANY_ROWS, AlgorithmConfig, ReplayConfig
from corral.config.search import contains
from corral.data.masks import without_mask
from corral.data.spaces import CRITIC
from corral.errors import ConfigError
from corral.policy.actions import Actions
from corral.terminal import printable

ACTION_BOUND = 3.0
"""For open actions, which tasks scale for a standard normal policy. Squashing into wider bounds explores wildly."""
_TASK_KEYS = ("origin", "ppo", "actor_groups", "critic_groups", "memory", "memory_size", "action_clip")


class Suggested(NamedTuple):
    cause: str
    settings: dict[str, Any]
    """Of the algorithm."""
    unknown: dict[str, Any]
    """What the task asks for, and Corral does not offer."""


def suggested(config: Config, description: Mapping[str, Any]) -> Suggested:
    algorithm, task = config.algorithm, followed_task(config, description)
    unknown = {name: value for name, value in task.items() if name not in _TASK_KEYS}
    if algorithm.task_section in task:
        wanted = task[algorithm.task_section]
        known = {name: value for name, value in wanted.items() if _takes(algorithm, name, value)}
        unknown |= {name: value for name, value in wanted.items() if name not in known}
        return Suggested(f"from the task's own {task.get('origin', 'agent')} configuration", known, unknown)
    envs = config.envs_per_member
    has_many = description["batched"] and envs >= MANY_ROWS
    return Suggested(f"for {envs:,} envs", algorithm.for_many_rows(envs) if has_many else {}, unknown)


def with_batched_defaults(config: Config, description: Mapping[str, Any]) -> Config:
    """What the user has chosen stays. A config that was resolved before takes nothing more."""
    if config.algorithm.is_spelt_out:
        return config
    task = followed_task(config, description)
    readings = _group_readings(task, without_mask(description["observation_space"]), config.read_as)
    config = dataclasses.replace(
        config,
        read_as=readings | dict(config.read_as),
        action_bound=config.action_bound or _action_bound(config, description),
    )
    if config.memory == "none" and config.algorithm.task_section in task and "memory" in task:
        size = task.get("memory_size", config.memory_size)
        config = dataclasses.replace(config, memory=task["memory"], memory_size=size)

    def with_fitting(defaults: Mapping[str, Any]) -> AlgorithmConfig:
        fitting = config.algorithm.fitting(defaults, config.envs_per_member, memory=config.memory != "none")
        return config.algorithm.with_values(fitting)

    # The user's own search beats a default that would override it. PBT's default search gives way instead.
    defaults = dict(suggested(config, description).settings)
    for name, overrider in with_fitting(defaults).overridden().items():
        if name in config.search:
            defaults.pop(overrider, None)
    overridden = with_fitting(defaults).overridden().keys() - config.search.keys()
    # PBT leaves alone what the user chose, but not what the task did.
    search = {name: bounds for name, bounds in config.search_space.items() if name not in overridden}
    in_range = {
        name: value for name, value in defaults.items() if name not in search or contains(search[name], value)
    }
    return dataclasses.replace(config, search=search).with_algorithm(with_fitting(in_range))


def followed_task(config: Config, description: Mapping[str, Any]) -> Mapping[str, Any]:
    """The task's own defaults, or none if the run ignores them."""
    return description.get("task_defaults", {}) if config.task_defaults else {}


def _takes(settings: Any, name: str, value: Any) -> bool:
    try:
        settings.from_mapping({name: value})
    except ConfigError:
        return False
    return True


def _group_readings(
    task: Mapping[str, Any], space: Mapping[str, Any], read_as: Mapping[str, str]
) -> dict[str, str]:
    """A group that the task's actor does not read is for the critic, or for nobody."""
    groups, actors = space.get("keys", []), task.get("actor_groups", [])
    if not (groups and actors):
        return {}
    if lacking := [group for group in actors if group not in groups]:
        if not read_as:
            message = (
                f"The task's actor is to read {', '.join(lacking)}, but the observation's groups are "
                f"{', '.join(groups)}. Some of those may hold what only a critic should see. "
                "Correct the task's groups, or say with read_as how each is read."
            )
            raise ConfigError(printable(message))
        return {}
    readings = {
        group: "privileged" if group in task.get("critic_groups", []) else "ignored"
        for group in groups
        if group not in actors
    }
    return {
        group: reading for group, reading in readings.items() if (group, reading) != (CRITIC, "privileged")
    }


def _action_bound(config: Config, description: Mapping[str, Any]) -> float | None:
    actions = Actions(description["action_space"])
    if actions.categories or actions.bounded.all() or not isinstance(config.algorithm, ReplayConfig):
        return None
    return min(followed_task(config, description).get("action_clip", ACTION_BOUND), ACTION_BOUND)
