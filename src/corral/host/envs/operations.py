"""What can be asked of a single env beside stepping it: its methods, attributes and wrappers."""

from __future__ import annotations

from typing import Any, Callable

from ..data import spaces
from . import build, goals

STEERING = STEER, STEER_AGAIN = "steer", "steer again"
"""The operations of a call by the training loop, and of its repeat on a new env.

Their argument is (positional, keywords, whether the call came after the run's first reset).
"""


def _call(env: Any, name: str, arguments: tuple) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*arguments[0], **arguments[1]) if callable(found) else found


def _call_each(env: Any, name: str, values: dict[str, float]) -> None:
    env.get_wrapper_attr(name)(dict(values))


def _update(env: Any, _: str, update: Any) -> Any:
    """The env that is to take this one's place, if any."""
    result = (build.look_up(update) if isinstance(update, str) else update)(env)
    return result if hasattr(result, "observation_space") else None


def _is_wrapped(env: Any, name: str, _: None) -> bool:
    """Classes are compared by name, so that the worker need not import the wrapper's package."""
    return any(f"{c.__module__}.{c.__qualname__}" == name for e in build.layers(env) for c in type(e).__mro__)


OPERATIONS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "call": _call,
    **dict.fromkeys(STEERING, _call),
    "call_each": _call_each,
    "get": lambda env, name, _: env.get_wrapper_attr(name),
    "has": lambda env, name, _: env.get_wrapper_attr(name) is not NotImplemented,
    "set": lambda env, name, value: env.set_wrapper_attr(name, value),
    "is_wrapped": _is_wrapped,
    "describe": lambda env, name, _: spaces.describe(getattr(env, name)),
    "update": _update,
    goals.JUDGE: goals.judge,
}
"""By name, a function of the env, the name that is asked for, and that env's argument."""
