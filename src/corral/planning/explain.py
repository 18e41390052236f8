"""Says in a few sentences what a run takes for granted about its env."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.algorithms.config import Config
from corral.collection.device.choice import loops_in_workers, why_in_main
from corral.config.networks import ENCODERS
from corral.data.masks import MaskForm
from corral.data.spaces import Description, Leaf, leaves
from corral.planning.batched_defaults import followed_task, suggested
from corral.planning.games import game_assumptions, game_defaults
from corral.planning.sized_defaults import sized_defaults
from corral.policy.actions import Actions
from corral.policy.readings import Reading, choose_readings, has_pictures
from corral.policy.spec import PolicySpec
from corral.pool.supervisor import Pool

_RESET_MODES = {
    "NextStep": "in the step after its end",
    "SameStep": "in the step that ends it",
    "Disabled": "when Corral asks",
}


def assumptions(config: Config, policy: PolicySpec, pool: Pool) -> dict[str, str]:
    """A sentence for each topic. `config` is the resolved one."""
    description = pool.description
    loop = {"loop": _loop(config, pool)} if description["batched"] else {}
    return {
        **game_assumptions(config, description),
        "observations": _observations(config, policy),
        "actions": _actions(policy),
        **_mask_order(policy),
        "episodes": f"{_time_limit(config, description)}; {_resets(config, description)}",
        "defaults": _changed_defaults(config, policy, description),
        **loop,
    }


def shows_pictures(config: Config, space: Description) -> bool:
    """Whether the run learns from pictures, be it with the CNN or with the user's own encoder."""
    encoder = config.encoder if config.encoder in ENCODERS else "auto"
    return has_pictures(choose_readings(space, encoder, config.read_as))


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
        phrases.append(
            f"{reading.name} is {phrase}" + ", privileged: only critics read it" * reading.privileged
        )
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
        return choices + ", as far as the env's mask allows" * is_masked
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
    return "; ".join(phrases) + ", and rounded" * bool(actions.rounded.any())


def _span(values: np.ndarray) -> str:
    return f"{values.min():g}" if values.min() == values.max() else f"{values.min():g} to {values.max():g}"


def _time_limit(config: Config, description: Mapping[str, Any]) -> str:
    if description["time_limit"] is None:
        return "no time limit is declared, so the env must end them itself"
    origin = "max_episode_steps" if config.max_episode_steps else "the env's own limit"
    return f"at most {description['time_limit']:,} steps ({origin})"


def _resets(config: Config, description: Mapping[str, Any]) -> str:
    if not description["batched"]:
        return "Corral resets an env as soon as its episode ends"
    mode = description["autoreset"]
    has_ages = config.random_ages and description["has_ages"]
    ages = "; first episodes start at random ages, and scores begin after them" if has_ages else ""
    return f"the simulator resets an episode {_RESET_MODES[mode]} ({mode}){ages}"


def _loop(config: Config, pool: Pool) -> str:
    if loops_in_workers(config, pool):
        workers = len(pool.rows)
        where = (
            "in the simulator's worker"
            if workers == 1
            else f"in {workers} workers, each beside its simulator"
        )
        place = where + ", which average their gradients" * (workers > config.population)
    else:
        place = (
            f"in this process, since {'loop is main' if config.loop == 'main' else why_in_main(config, pool)}"
        )
    if pool.description["differs_by_position"] and config.population > len(pool.rows):
        return f"{place}; the members' rows take turns"
    return place


def _changed_defaults(config: Config, policy: PolicySpec, description: Mapping[str, Any]) -> str:
    algorithm = config.algorithm
    usual = type(algorithm)()
    batched = suggested(config, description)
    causes = {
        "for pictures": algorithm.image_defaults if shows_pictures(config, policy.observation_space) else {},
        "for memory": algorithm.memory_defaults if policy.memory_width else {},
        **game_defaults(config, description),
        "for hindsight": algorithm.hindsight_defaults if config.hindsight else {},
        batched.cause: {
            name: getattr(type(algorithm)(**{name: one}), name) for name, one in batched.settings.items()
        },
    }
    causes |= sized_defaults(config, description)
    phrases = []
    for cause, defaults in causes.items():
        changed = [
            f"{algorithm.prefix}{name}={_shown(value)}"
            for name, value in defaults.items()
            if getattr(algorithm, name) == value != getattr(usual, name)
        ]
        if changed:
            phrases.append(f"{cause}, {', '.join(changed)}")
    phrases += [
        f"Corral has no {name}={_shown(value)}, which the task asks for"
        for name, value in batched.unknown.items()
    ]
    if clip := followed_task(config, description).get("action_clip"):
        phrases.append(f"actions are clipped to {clip:g}, as the task asks")
    if config.simulators is not config:
        phrases.append(
            "for Atari, the standard preprocessing"
            if config.is_atari
            else "for MiniGrid, the mission is read as the choice of its variable words, if it has any"
        )
    return "; ".join(phrases) or "none changed by this env"


def _shown(value: Any) -> str:
    """As a flag takes it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value).lower()
