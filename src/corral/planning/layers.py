"""The defaults that follow from a task, as one ordered list in which each value keeps its cause."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from corral.algorithms.config import Config
from corral.config.algorithms import MANY_ROWS, AlgorithmConfig, ReplayConfig
from corral.config.networks import ENCODERS
from corral.config.presets import TaskSize
from corral.data.masks import without_mask
from corral.learning.learner import common_spec
from corral.planning import task_layers
from corral.planning.encoders import for_group, leading_group
from corral.planning.task_layers import followed
from corral.policy.actions import Actions
from corral.policy.readings import choose_readings, has_pictures
from corral.policy.spec import PolicySpec
from corral.policy.trained import GAMMA, Trained
from corral.pool.task import Task

ACTION_BOUND = 3.0
"""For open actions, which tasks scale for a standard normal policy. Squashing into wider bounds explores wildly."""


class Layer(NamedTuple):
    """Values of settings that have one cause. In a list of layers, later ones win."""

    cause: str
    values: Mapping[str, Any]
    starts_search: bool = False
    """Whether the first member starts at these values where they are searched."""


def policy_layers(config: Config, task: Task) -> list[Layer]:
    """What the task says of the policy, whose shape the algorithm's defaults then follow.

    Each part of the observation is a setting of its own, as `read_as.NAME`.
    """
    from_task = task_layers.from_task(followed(config, task))
    readings = task_layers.readings(config, task)
    return [
        Layer("for MinAtar", _minatar_readings(config, task)),
        Layer("for open actions with replay", _action_bound(config, task)),
        Layer(from_task, {f"read_as.{key}": reading for key, reading in readings.items()}),
        Layer(from_task, task_layers.run_values(config, task)),
    ]


def algorithm_layers(config: Config, task: Task) -> list[Layer]:
    """The algorithm's defaults for this task and policy, weakest first."""
    algorithm, leading = config.algorithm, leading_group(config, task)
    group = task.groups[leading]
    own = for_group(config, task, leading)
    policy = common_spec(own, group.observation_space, group.action_space)
    many_rows = _for_many_rows(config, task)
    of_task = task_layers.algorithm_values(config, task)
    # A batched simulator's defaults were chosen without those that follow the actions.
    for_actions = [] if many_rows or of_task else _for_actions(config, policy, task)
    return [
        *for_actions,
        Layer(for_preset(config), _of_preset(config, policy, task)),
        Layer("for pictures", algorithm.image_defaults if _shows_pictures(own, policy) else {}),
        Layer("for memory", algorithm.memory_defaults if config.memory != "none" else {}),
        Layer("for hindsight", algorithm.hindsight_defaults if config.hindsight else {}),
        Layer("for demonstrations", _for_demonstrations(config)),
        Layer("for symmetry", algorithm.symmetry_defaults if config.has_symmetry else {}),
        Layer("for several agents", algorithm.game_defaults if task.game else {}),
        Layer("for self-play", algorithm.self_play_defaults if config.self_play else {}),
        Layer(f"for {config.envs_per_member:,} envs", many_rows, starts_search=True),
        Layer(task_layers.from_task(followed(config, task)), of_task, starts_search=True),
    ]


def from_init(config: Config, agent: PolicySpec) -> Layer:
    """Demonstrations turn `normalise_layers` on unasked, and a preset chooses widths. The user need not repeat them."""
    values: dict[str, Any] = {}
    if "normalise_layers" in config.algorithm.demonstration_defaults:
        values["normalise_layers"] = agent.normalises_layers
    if config.preset and agent.declares_networks:
        values |= {"hidden": tuple(agent.hidden), "critic_hidden": tuple(agent.critic_hidden)}
    return Layer("from init", values)


def horizon_from_init(config: Config, agent: Trained, earlier: Sequence[Layer]) -> Layer:
    """A horizon that grows by default starts where the agent's had come to. A short one would undo its gait."""
    most = {name: one for layer in earlier for name, one in layer.values.items()}.get("horizon_growth", 1)
    usual = AlgorithmConfig.usual("gamma")
    gamma = min(float(np.squeeze(agent.state.get(GAMMA, usual))), 1 - (1 - usual) / most)
    values = {"gamma": round(gamma, 6), "horizon_growth": round(most * (1 - gamma) / (1 - usual), 6)}
    return Layer("from init", values if most > 1 and gamma > usual else {})


def for_preset(config: Config) -> str:
    return f"for the preset {config.preset}"


def _minatar_readings(config: Config, task: Task) -> dict[str, str]:
    """Its shapes do not tell: Seaquest has as many planes as rows."""
    shape = without_mask(task.groups[0].observation_space).get("shape", ())
    is_minatar = "MinAtar" in config.env_id and not config.wrappers and len(shape) == 3
    return (
        {"read_as.observation": "channels-last"} if is_minatar and config.encoder in ("auto", "grid") else {}
    )


def _action_bound(config: Config, task: Task) -> dict[str, float]:
    if not (task.batch and isinstance(config.algorithm, ReplayConfig)):
        return {}
    actions = Actions(task.groups[0].action_space)
    if actions.categories or actions.bounded.all():
        return {}
    return {"action_bound": min(followed(config, task).action_clip or ACTION_BOUND, ACTION_BOUND)}


def _for_many_rows(config: Config, task: Task) -> dict[str, Any]:
    """A task's values are laid over these. Its `minibatch` and its `learning_rate` each displace a rival."""
    algorithm, envs = config.algorithm, config.envs_per_member
    if not task.batch or envs < MANY_ROWS:
        return {}
    of_task = task_layers.algorithm_values(config, task)
    rivals = {"minibatches": "minibatch", "learning_rate_schedule": "learning_rate"}
    return {
        name: one for name, one in algorithm.for_many_rows(envs).items() if rivals.get(name) not in of_task
    }


def _for_actions(config: Config, policy: PolicySpec, task: Task) -> list[Layer]:
    """A game's groups share their settings, so the one with the fewest actions decides their size."""
    each = [dataclasses.replace(policy, action_space=group.action_space).actions() for group in task.groups]
    algorithm, count = config.algorithm, min(one.width for one in each)
    are_bounded = all(not one.categories and one.bounded.all() for one in each)
    sized = algorithm.for_bounded_actions(count) if are_bounded else {}
    if config.init is not None:  # A trained agent brings its own deviation.
        sized.pop("initial_deviation", None)
    is_continuous = any(one.continuous for one in each)
    continuous = {**algorithm.continuous_defaults}
    decided = {*algorithm.chosen(), *algorithm.authors, *config.search_space, *config.varied}
    if not task.game and "gamma" not in decided:
        continuous |= algorithm.horizon_defaults
    return [
        Layer("for continuous actions", continuous if is_continuous else {}),
        Layer(f"for {count} bounded actions", sized),
    ]


def _for_demonstrations(config: Config) -> Mapping[str, Any]:
    applies = config.demonstrations and not config.preset  # A preset's values were chosen together.
    return config.algorithm.demonstration_defaults if applies else {}


def _of_preset(config: Config, policy: PolicySpec, task: Task) -> Mapping[str, Any]:
    if not config.preset:
        return {}
    features = policy.features()
    size = TaskSize(
        features=features.size,
        has_pictures=bool(features.raw),
        actions=policy.actions().width,
        envs=config.envs_per_member,
        members_per_replay=config.members_per_replay,
        is_on_gpu=str(task.device).startswith("cuda"),
        step_s=task.step_s,
        time_limit=task.time_limit,
        steps=config.step_limit,
        is_timed=bool(config.minutes),
    )
    return config.algorithm.presets[config.preset].settings(size)


def _shows_pictures(config: Config, policy: PolicySpec) -> bool:
    """Whether the run learns from pictures, be it with the CNN or with the user's own encoder."""
    if config.encoder in ENCODERS:
        return has_pictures(policy.readings)
    return has_pictures(choose_readings(policy.observation_space, "auto", config.read_as))
