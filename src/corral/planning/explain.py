"""Says in a few sentences what a run takes for granted about its env, from its plan."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.algorithms.config import Config
from corral.data.masks import MaskForm
from corral.data.spaces import Leaf, leaves
from corral.planning.merging import GIVEN, SEARCHED, USUAL
from corral.planning.plan import Plan
from corral.planning.task_layers import RUN_SETTINGS, followed, from_task, not_taken
from corral.policy.actions import Actions
from corral.policy.readings import Reading
from corral.policy.spec import PolicySpec
from corral.pool.task import Task
from corral.runs.stored_settings import as_flat

_RESET_MODES = {
    "NextStep": "in the step after its end",
    "SameStep": "in the step that ends it",
    "Disabled": "when Corral asks",
}


def assumptions(plan: Plan, policy: PolicySpec, workers: int) -> dict[str, str]:
    """A sentence for each topic."""
    config, task = plan.config, plan.task
    return {
        **_agents(config, task),
        "observations": _observations(config, policy),
        "actions": _actions(policy),
        **_mask_order(policy),
        "episodes": f"{_time_limit(config, task)}; {_resets(config, task)}",
        "defaults": changed_defaults(plan),
        **({"loop": _loop(plan, workers)} if task.batch else {}),
        **({"learning": _compiled(config)} if plan.groups[0].compile else {}),
    }


def settings_with_causes(plan: Plan) -> list[tuple[str, str, str]]:
    """Every setting's key, its value, and its cause. Secrets are hidden."""
    values = as_flat(plan.config) | ({"out": plan.config.out} if plan.config.out else {})
    tables = {key.partition(".")[0] for key in values if "." in key}
    unset = {key: "not set" for key in plan.causes if key not in {*values, *tables, "algo_settings"}}
    return [
        (key, str(value) if isinstance(value, float) else _shown(value), plan.cause_of(key))
        for key, value in sorted((values | unset).items(), key=lambda item: ("." in item[0], item[0]))
    ]


def _compiled(config: Config) -> str:
    why = "compile is set" if config.compile else "the run is long enough to repay that"
    return f"the gradient step is compiled, since {why}"


def _agents(config: Config, task: Task) -> dict[str, str]:
    """A sentence on who learns what. Empty for a single agent."""
    if not task.game:
        return {}
    phrases = [f"the policy {group.name} plays {_listed(group.agents)}" for group in task.groups]
    if len(task.groups) > 1:
        phrases.append(f"what follows is said of {task.groups[0].name}")
    if config.self_play:
        phrases.append(
            f"the sides are {_listed(task.game.sides)}, and the one that earns more for each agent wins"
        )
    return {"agents": "; ".join(phrases)}


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{names[0]}, {names[1]} and {len(names) - 2} more"


def _observations(config: Config, policy: PolicySpec) -> str:
    pictures = {raw.position: raw.picture for raw in policy.features().raw}
    phrases = []
    for position, (leaf, reading) in enumerate(
        zip(leaves(policy.observation_space), policy.readings, strict=True)
    ):
        if reading.kind == "ignored":
            phrases.append(f"{reading.name} is ignored")
            continue
        if picture := pictures.get(position):
            axis = "last" if picture.channels_last else "first"
            channels = f"{picture.channels} channels ({axis})" if len(leaf.shape) > 2 else "one channel"
            shrunk = f", shrunk {picture.shrink_factor} times" if picture.shrink_factor > 1 else ""
            codes = f", one-hot over {picture.codes} values" if picture.codes else ""
            kind = "grid" if reading.is_grid else "picture"
            phrase = f"a {kind} of {picture.height}x{picture.width} with {channels}{shrunk}{codes}"
        else:
            phrase = _flat_reading(config, leaf, reading)
        if reading.privileged:
            phrase += ", privileged: only critics read it"
        elif reading.actor_only:
            phrase += ", for the actor alone"
        phrases.append(f"{reading.name} is {phrase}")
    return "; ".join(phrases)


def _flat_reading(config: Config, leaf: Leaf, reading: Reading) -> str:
    if reading.kind == "encoder":
        return "given to your encoder as it is"
    if reading.kind == "one-hot":
        return "one-hot"
    algorithm, vector = config.algorithm, f"vector of {math.prod(leaf.shape):,}"
    if algorithm.normalise_observations is False or leaf.space["kind"] == "MultiBinary":
        return f"a raw {vector}"
    if algorithm.normalise_observations or getattr(algorithm, "normalises_all_features", False):
        return f"a normalised {vector}"
    return f"a {vector}, normalised where badly scaled"


def _actions(policy: PolicySpec) -> str:
    actions = policy.actions()
    if not actions.is_tree:
        return _action_leaf(actions, policy.masked)
    phrases = [
        f"{leaf.label('action')} is {_action_leaf(Actions(leaf.space, policy.scales_open_actions), policy.masked)}"
        for leaf in actions.leaves
    ]
    return "; ".join(phrases)


def _mask_order(policy: PolicySpec) -> dict[str, str]:
    """Gymnasium sorts the keys of a Dict, so the parts may not come in the order in which the user wrote them."""
    orders = [MaskForm(group.action_space).order for group in policy.groups if group.masked]
    phrases = [f"a flat mask is read in this order: {order}" for order in dict.fromkeys(orders) if order]
    return {"masks": "; ".join(phrases)} if phrases else {}


def _action_leaf(actions: Actions, is_masked: bool) -> str:
    if actions.categories:
        sizes = _span(np.array(actions.categories))
        choices = (
            f"one of {sizes} choices"
            if actions.width == 1
            else f"{actions.width} choices of {sizes} values each"
        )
        return f"{choices}, as far as the env's mask allows" if is_masked else choices
    bounded = actions.bounded
    phrases = []
    if bounded.any():
        bounds = f"[{actions.low[bounded].min():g}, {actions.high[bounded].max():g}]"
        are_alike = np.ptp(actions.low[bounded]) == np.ptp(actions.high[bounded]) == 0
        target = bounds if are_alike else f"their own bounds, within {bounds}"
        phrases.append(f"{bounded.sum()} continuous, mapped from [-1, 1] onto {target}")
    if not bounded.all():
        phrases.append(
            f"{(~bounded).sum()} continuous with an open side, starting around {_span(actions.centre[~bounded])} "
            f"with a deviation of {_span(actions.radius[~bounded])}"
        )
    sentence = "; ".join(phrases)
    return f"{sentence}, and rounded" if actions.rounded.any() else sentence


def _span(values: np.ndarray) -> str:
    return f"{values.min():g}" if values.min() == values.max() else f"{values.min():g} to {values.max():g}"


def _time_limit(config: Config, task: Task) -> str:
    if task.time_limit is None:
        return "no time limit is declared, so the env must end them itself"
    origin = "max_episode_steps" if config.max_episode_steps else "the env's own limit"
    return f"at most {task.time_limit:,} steps ({origin})"


def _resets(config: Config, task: Task) -> str:
    if not task.batch:
        return "Corral resets an env as soon as its episode ends"
    mode = task.batch.autoreset
    has_ages = config.random_ages is not False and task.batch.has_ages
    ages = "; first episodes start at random ages, and scores begin after them" if has_ages else ""
    return f"the simulator resets an episode {_RESET_MODES[mode]} ({mode}){ages}"


def _loop(plan: Plan, workers: int) -> str:
    members, batch = plan.config.population, plan.task.batch
    if plan.site.loop == "main":
        place = f"in this process, since {plan.site.why}"
    elif workers == 1:
        place = "in the simulator's worker"
    else:
        place = f"in {workers} workers, each beside its simulator"
        if workers > members:
            place += ", which average their gradients"
    if batch and batch.differs_by_position and members > workers:
        return f"{place}; the members' rows take turns"
    return place


def changed_defaults(plan: Plan) -> str:
    config, algorithm, own = plan.config, plan.config.algorithm, followed(plan.config, plan.task)
    values = {key: getattr(config, key) for key in RUN_SETTINGS}
    values |= {algorithm.prefix + name: value for name, value in algorithm.as_dict().items()}
    declared = {**Config.fields_by_key(), **algorithm.fields_by_key()}
    changed: dict[str, list[str]] = {}
    for key, cause in plan.causes.items():
        is_default = key in values and cause not in (GIVEN, USUAL, SEARCHED)
        if key in RUN_SETTINGS and key not in ("memory", "memory_size") and cause != from_task(own):
            continue  # The sentence on the observations tells of a usual CNN.
        if is_default and values[key] != declared[key].metadata["default"]:
            changed.setdefault(cause, []).append(f"{key}={_shown(values[key])}{_source(plan, key)}")
    phrases = [f"{cause}, {', '.join(settings)}" for cause, settings in changed.items()]
    if lacking := [f"{key}={_shown(value)}" for key, value in not_taken(config, plan.task).items()]:
        phrases.append(f"Corral has no {', '.join(lacking)}, which the task asks for")
    if own.sections and algorithm.task_section not in own.sections:
        phrases.append(f"the task's {own.origin} settings and networks are for PPO, so they are not taken")
    if clip := own.action_clip:
        phrases.append(f"actions are clipped to {clip:g}, as the task asks")
    if config.simulators is not config:
        phrases.append(
            "for Atari, the standard preprocessing"
            if config.is_atari
            else "for MiniGrid, the mission is read as the choice of its variable words, if it has any"
        )
    return "; ".join(phrases) or "none changed by this env"


def _source(plan: Plan, key: str) -> str:
    """In brackets, the key of the task's configuration from which a setting comes, if its name is another."""
    own, algorithm = followed(plan.config, plan.task), plan.config.algorithm
    name = key.removeprefix(algorithm.prefix)
    source = own.sources.get(key if name == key else f"{algorithm.task_section}.{name}", name)
    their_name = source.rpartition(".")[2]
    return f" [{their_name}]" if plan.causes[key] == from_task(own) and their_name != name else ""


def _shown(value: Any) -> str:
    """As a flag takes it."""
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
