"""Checks what the user hands to a `Training`: settings, metrics, state and callbacks."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from corral.config import values
from corral.config.literals import to_literal
from corral.config.population import checked_member
from corral.config.search import SHAPING, setting_parser
from corral.config.settings import checked, suggestion
from corral.data.tensors import to_numpy
from corral.errors import ConfigError
from corral.learning.learner import Learner, Metrics
from corral.policy.factories import find


def settings_by_member(
    learner: Learner, given: Mapping[str, Any], member: int | None
) -> dict[int, dict[str, float]]:
    """Each setting has one value for all the members that are meant, or one for each."""
    algorithm = learner.config.algorithm
    members = range(learner.members) if member is None else [checked_member(member, learner.members)]
    changes: dict[int, dict[str, float]] = {one: {} for one in members}
    for key, value in given.items():
        name = key.removeprefix(algorithm.prefix)
        _require_changeable(learner, name)
        parsed = checked(key, value, values.listed(setting_parser(algorithm, name)))
        if len(parsed) not in (1, len(members)):
            raise ConfigError(
                f"{key} has {len(parsed)} values for {len(members)} members. Give one, or one for each."
            )
        is_common = member is None and len(set(parsed)) == 1
        if learner.config.share_replay and name.startswith(SHAPING) and not is_common:
            raise ConfigError(f"Members that share replay must have the same rewards. Give all one {key}.")
        for one, own in zip(members, np.broadcast_to(parsed, len(members)).tolist(), strict=True):
            changes[one][name] = float(own)
    return changes


def _require_changeable(learner: Learner, name: str) -> None:
    known = sorted(learner.settings_of(0).keys() - learner.fixed_settings)
    if name in known:
        return
    algorithm = learner.config.algorithm
    field = algorithm.fields_by_key().get(algorithm.prefix + name)
    if name in learner.fixed_settings:
        problem = "the algorithm's build reads it."
    elif field and field.metadata["item"]:
        problem = "it is off in this run. Give it a first value in the Config."
    elif field or name in learner.config.fields_by_key():
        problem = "it is fixed for the whole run."
    else:
        problem = f"there is no such setting.{suggestion(name, known)}"
    raise ConfigError(f"set cannot change {name}: {problem} It can change {', '.join(known)}.")


def as_metrics(given: Mapping[str, Any], members: int) -> Metrics:
    metrics = {}
    for name, value in given.items():
        array = to_numpy(value)
        if array.dtype.kind not in "biuf" or array.shape not in ((), (1,), (members,)):
            raise ConfigError(
                f"log got {name}={value!r}. Give a number, or one for each of the {members} members."
            )
        metrics[name] = np.broadcast_to(array, members).astype(float if array.dtype.kind == "f" else int)
    return metrics


def state_as_text(state: Any) -> str:
    if not isinstance(state, dict):
        raise ConfigError(f"training.state is a {type(state).__name__}. Keep it a dict.")
    text = to_literal(state)
    if text is None:
        culprits = [f"[{key!r}]" for key, value in state.items() if to_literal(value) is None]
        raise ConfigError(
            f"training.state{''.join(culprits[:1])} cannot be kept in a snapshot. Use at most 2 MB of ordinary data, "
            "such as numbers, text, lists, dicts and NumPy arrays."
        )
    return text


def find_callback(source: Any) -> Callable[..., Any]:
    callback = find(source, "callback")
    try:
        inspect.signature(callback).bind("training", "run")
    except TypeError:
        raise ConfigError(f"The callback {source} must be a function of (training, run).") from None
    return callback
