"""What can be asked of a single env beside stepping it: its methods, attributes and wrappers."""

from __future__ import annotations

from typing import Any, Callable

from ...data import spaces
from ..envs import build
from ..envs.call_effects import READ, READING_METHODS, CallWatch
from ..goals import goal_functions, goal_watch

CALLING = CALL, CALL_AGAIN, STEER, STEER_AGAIN = "call", "call again", "steer", "steer again"
"""The operations that call a method: for a vector env, for the training loop, and their repeats on a new env.

Their argument is (positional, keywords, whether the env must have been reset), and their result is
(the method's, one of `call_effects`).
"""
STEERING = STEER, STEER_AGAIN
SET_AGAIN = "set again"
"""Repeats the setting of an attribute that came after the env's first reset."""


def require_method(name: str, is_method: bool, arguments: tuple) -> None:
    if not is_method and (arguments[0] or arguments[1]):
        raise build.Refusal(
            f"{name} is an attribute and no method, so it takes no arguments. Give the env a method that sets it, "
            "or on a vector env use set_attr."
        )


def _call(env: Any, name: str, arguments: tuple) -> tuple[Any, str]:
    found = env.get_wrapper_attr(name)
    require_method(name, callable(found), arguments)
    if not callable(found):
        return found, READ
    positional, keywords = arguments[:2]
    if name in READING_METHODS:
        return found(*positional, **keywords), READ
    watch = CallWatch(build.layers(env))
    result = found(*positional, **keywords)
    return result, watch.effect([*positional, *keywords.values()], result is not None)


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
    **dict.fromkeys(CALLING, _call),
    "call_each": _call_each,
    "get": lambda env, name, _: env.get_wrapper_attr(name),
    "has": lambda env, name, _: env.get_wrapper_attr(name) is not NotImplemented,
    **dict.fromkeys(("set", SET_AGAIN), lambda env, name, value: env.set_wrapper_attr(name, value)),
    "is_wrapped": _is_wrapped,
    "describe": lambda env, name, _: spaces.describe(getattr(env, name)),
    "update": _update,
    goal_functions.JUDGE: goal_functions.judge,
    goal_watch.WATCH: goal_watch.watch,
}
"""By name, a function of the env, the name that is asked for, and that env's argument."""
