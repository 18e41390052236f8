"""What a run takes from the agent configuration that its task ships, and what it has to leave."""

from collections.abc import Mapping
from typing import Any

from corral.algorithms.config import Config
from corral.config.settings import Settings, checked
from corral.data.masks import without_mask
from corral.data.spaces import CRITIC
from corral.errors import ConfigError
from corral.policy.readings import choose_readings, has_pictures
from corral.pool.task import Task, TaskDefaults

_MEMORY = ("memory", "memory_size", "memory_layers")
_CNN = ("encoder", "channels", "kernel_sizes", "strides")
RUN_SETTINGS = (*_MEMORY, *_CNN, "precision", "symmetry")
"""What a task may set, besides its algorithm's settings."""
_FEWEST_MINIBATCHES = 4


def followed(config: Config, task: Task) -> TaskDefaults:
    """The task's own defaults, or none if the run ignores them."""
    return task.batch.defaults if task.batch and config.task_defaults else TaskDefaults()


def from_task(own: TaskDefaults) -> str:
    return own.cause or f"from the task's own {own.origin} configuration"


def observation_keys(task: Task) -> list[str]:
    """Those of the env's Dict, which a task's own configuration calls groups. A game has none."""
    return [] if task.game else without_mask(task.groups[0].observation_space).get("keys", [])


def readings(config: Config, task: Task) -> dict[str, str]:
    """A part of the observation that the task's actor does not read is for the critic, or for nobody."""
    own, keys = followed(config, task), observation_keys(task)
    if not own.actor_groups or not {*own.actor_groups} <= {*keys}:
        return {}
    unread = [key for key in keys if key not in own.actor_groups]
    kinds = {key: "privileged" if key in own.critic_groups else "ignored" for key in unread}
    return {key: kind for key, kind in kinds.items() if (key, kind) != (CRITIC, "privileged")}


def run_values(config: Config, task: Task) -> dict[str, Any]:
    """The task's networks and precision, as far as they go with what the user chose."""
    own, chosen = followed(config, task), config.chosen()
    if not config.algorithm.task_section:
        return {}
    unfit: set[str] = set()
    if chosen.get("memory") == "none":
        unfit |= {*_MEMORY}
    if any(chosen.get(name) for name in _CNN[:2]) or not _shows_pictures(config, task):
        unfit |= {*_CNN}
    if not (task.device or "").startswith("cuda") or config.device == "cpu":
        unfit.add("precision")
    if not config.algorithm.symmetry_defaults:  # It is a part of the task's PPO.
        unfit.add("symmetry")
    return {name: value for name, value in _taken(config, own.settings).items() if name not in unfit}


def algorithm_values(config: Config, task: Task) -> dict[str, Any]:
    own = followed(config, task)
    if config.algorithm.task_section not in own.sections:
        return {}
    wanted = {**_critic_ignores(config, task), **_section(config, own)}
    if not config.has_symmetry:
        wanted.pop("mirror_weight", None)
    if own.minibatch_rows and "minibatches" in wanted:
        most = max(config.envs_per_member // own.minibatch_rows, _FEWEST_MINIBATCHES)
        wanted["minibatches"] = min(wanted["minibatches"], most)
    return _taken(config.algorithm, wanted)


def not_taken(config: Config, task: Task) -> dict[str, Any]:
    """What the task asks for, and Corral does not have, by the keys of the task's own configuration."""
    own, section = followed(config, task), config.algorithm.task_section
    if own.sections and section not in own.sections:
        return {}
    lacking = {}
    for prefix, settings, wanted in (
        ("", config, own.settings),
        (f"{section}.", config.algorithm, _section(config, own)),
    ):
        for name in wanted.keys() - _taken(settings, wanted).keys():
            lacking[own.sources.get(prefix + name, name)] = wanted[name]
    return dict(sorted(lacking.items())) | dict(own.not_taken)


def _section(config: Config, own: TaskDefaults) -> dict[str, Any]:
    """The task's values that concern the run's algorithm. A trained agent brings its own deviation."""
    algorithm = config.algorithm
    return {
        name: value
        for name, value in own.sections.get(algorithm.task_section, {}).items()
        if name in (algorithm.task_settings or {name})
        and (config.init is None or name != "initial_deviation")
    }


def _taken(settings: Settings, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that these settings have a place for, and accept."""
    declared = {field.name: field.metadata["parse"] for field in settings._declared()}
    names = RUN_SETTINGS if isinstance(settings, Config) else declared
    taken = {}
    for name, value in wanted.items():
        try:
            if name in names and name in declared:
                checked(name, value, declared[name])
                taken[name] = value
        except ConfigError:
            continue
    return taken


def _shows_pictures(config: Config, task: Task) -> bool:
    if task.game:
        return False
    space = without_mask(task.groups[0].observation_space)
    return has_pictures(choose_readings(space, "auto", readings(config, task) | dict(config.read_as)))


def _critic_ignores(config: Config, task: Task) -> dict[str, list[str]]:
    """The task's critic reads only its own groups, provided that it gets all of them."""
    own = followed(config, task)
    present = {key for key in observation_keys(task) if config.read_as.get(key) != "ignored"}
    if not own.critic_groups or not {*own.critic_groups} <= present:
        return {}
    unread = [key for key in own.actor_groups if key in present and key not in own.critic_groups]
    return {"critic_ignores": unread} if unread else {}
