"""Finds the wrappers that keep running statistics, which stay in their worker and are in no snapshot."""

from __future__ import annotations

import re
from typing import Any

from .build import layers

_BY_NAME = {"NormalizeObservation": "observation", "NormalizeReward": "reward"}


def running_statistics(*envs: Any) -> list[list[str]]:
    """Each as [the wrapper's class name, "observation" or "reward"], outermost first."""
    found: list[list[str]] = []
    for layer in [layer for env in envs for layer in layers(env)]:
        found += [[type(layer).__name__, subject] for subject in _subjects(layer)]
        inner = vars(layer).get("envs")
        if isinstance(inner, (list, tuple)):
            found += running_statistics(*[own for own in inner if hasattr(own, "step")])
        elif type(layer).__name__ == "AsyncVectorEnv" and hasattr(layer, "call"):
            # Its envs are in other processes, but each prints as the names of its wrappers.
            names = re.findall(r"<(\w+)", " ".join(layer.call("__str__")))
            found += [[name, _BY_NAME[name]] for name in names if name in _BY_NAME]
    return [list(one) for one in dict.fromkeys(map(tuple, found))]


def _subjects(layer: Any) -> list[str]:
    if vars(layer).get("_update_running_mean") is False:  # Frozen statistics are the same in every copy.
        return []
    named = [_BY_NAME[base.__name__] for base in type(layer).__mro__ if base.__name__ in _BY_NAME]
    held = [name for name, value in vars(layer).items() if _is_running_mean(value)]
    if named and held:
        return named[:1]
    is_for_rewards = "reward" in type(layer).__name__.lower()
    return [
        "reward" if re.search("ret|rew", name) or (is_for_rewards and "ob" not in name) else "observation"
        for name in held
    ]


def _is_running_mean(value: Any) -> bool:
    if type(value) is dict:  # One for each key of an observation.
        return any(_is_running_mean(part) for part in value.values() if type(part) is not dict)
    if re.search("Running(Mean|Stat|Norm|Moment)", type(value).__name__):
        return True
    if str(type(value).__module__).startswith(("gymnasium.", "gym.")):
        return False  # Asking a space for its `__dict__` would slow every later use of it.
    fields = {str(name).strip("_") for name in getattr(value, "__dict__", ())}
    is_data = not callable(value) and type(value).__name__ != "module"
    return is_data and {"mean", "count"} <= fields and bool({"var", "std", "m2"} & fields)
