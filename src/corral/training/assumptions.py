"""Says in a few sentences what a run takes for granted about its env."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from corral.algorithms.config import Config
from corral.host.data.spaces import Description, Leaf, leaves
from corral.policy.readings import Reading, choose_readings, has_pictures
from corral.policy.spec import PolicySpec

_RESET_MODES = {
    "NextStep": "in the step after its end",
    "SameStep": "in the step that ends it",
    "Disabled": "when Corral asks",
}


def assumptions(config: Config, policy: PolicySpec, description: Mapping[str, Any]) -> dict[str, str]:
    """A sentence for each topic. `config` is the resolved one."""
    return {
        "observations": _observations(config, policy),
        "actions": _actions(policy),
        "episodes": f"{_time_limit(config, description)}; {_resets(description)}",
        "defaults": _changed_defaults(config, policy),
    }


def shows_pictures(config: Config, space: Description) -> bool:
    """Whether the run learns from pictures, be it with the CNN or with the user's own encoder."""
    encoder = config.encoder if config.encoder in ("cnn", "flat") else "auto"
    return has_pictures(choose_readings(space, encoder, config.read_as, config.conventions))


def _observations(config: Config, policy: PolicySpec) -> str:
    pictures = {raw.position: raw.picture for raw in policy.features().raw}
    phrases = []
    for position, (leaf, reading) in enumerate(
        zip(leaves(policy.observation_space), policy.readings, strict=True)
    ):
        if picture := pictures.get(position):
            axis = "last" if picture.channels_last else "first"
            channels = f"{picture.channels} channels ({axis})" if len(leaf.shape) > 2 else "one channel"
            shrunk = f", shrunk {picture.shrink_factor} times" if picture.shrink_factor > 1 else ""
            phrase = f"a picture of {picture.height}x{picture.width} with {channels}{shrunk}"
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
    is_normalised = config.algorithm.normalise_observations and leaf.space["kind"] != "MultiBinary"
    return f"a {'normalised' if is_normalised else 'raw'} vector of {math.prod(leaf.shape):,}"


def _actions(policy: PolicySpec) -> str:
    actions = policy.actions()
    if actions.categories:
        sizes = _span(np.array(actions.categories))
        return (
            f"one of {sizes} choices"
            if actions.width == 1
            else f"{actions.width} choices of {sizes} values each"
        )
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
    return "; ".join(phrases) + ", and rounded" * (np.dtype(actions.leaf.dtype).kind != "f")


def _span(values: np.ndarray) -> str:
    return f"{values.min():g}" if values.min() == values.max() else f"{values.min():g} to {values.max():g}"


def _time_limit(config: Config, description: Mapping[str, Any]) -> str:
    if description["time_limit"] is None:
        return "no time limit is declared, so the env must end them itself"
    origin = "max_episode_steps" if config.max_episode_steps else "the env's own limit"
    return f"at most {description['time_limit']:,} steps ({origin})"


def _resets(description: Mapping[str, Any]) -> str:
    if not description["batched"]:
        return "Corral resets an env as soon as its episode ends"
    mode = description["autoreset"]
    guess = ", which is a guess" if description["autoreset_is_guess"] else ""
    return f"the simulator resets an episode {_RESET_MODES[mode]} ({mode}{guess})"


def _changed_defaults(config: Config, policy: PolicySpec) -> str:
    algorithm = config.algorithm
    usual = type(algorithm)()
    causes = {
        "pictures": algorithm.image_defaults if shows_pictures(config, policy.observation_space) else {},
        "memory": algorithm.memory_defaults if policy.memory_width else {},
    }
    phrases = []
    for cause, defaults in causes.items():
        changed = [
            f"{algorithm.prefix}{name}={value:g}"
            for name, value in defaults.items()
            if getattr(algorithm, name) == value != getattr(usual, name)
        ]
        if changed:
            phrases.append(f"for {cause}, {', '.join(changed)}")
    if config.simulators is not config:
        phrases.append("for Atari, the standard preprocessing")
    return "; ".join(phrases) or "none changed by this env"
