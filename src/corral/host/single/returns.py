"""Brings what a half-ported env takes and returns into Gymnasium's forms, or says what it should be."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from ...data.refusal import Refusal
from ...data.tensors import to_numpy

Say = Callable[[str], None]
"""Takes a warning for the user."""

RESET_FORM = "Write it as `def reset(self, *, seed=None, options=None)`, and return (observation, info)."
STEP_FORM = "Return (observation, reward, terminated, truncated, info)."

_NO_INFO = f"The env's reset() returns only an observation, so Corral adds an empty info. {RESET_FORM}"
_FOUR_VALUES = (
    "The env's step() returns four values, as in the old gym. Corral takes `done` for terminated, or for "
    f"truncated where info['TimeLimit.truncated'] is true. {STEP_FORM}"
)


def as_info(info: Any, say: Say) -> dict:
    if isinstance(info, dict):
        return info
    if isinstance(info, Mapping):
        return dict(info)
    say(
        f"The env returns {kind_of(info)} as its info, so Corral uses an empty one. Return a dict, such as {{}}."
    )
    return {}


def as_reset_result(result: Any, space: Any, say: Say) -> tuple[Any, dict]:
    """(observation, info). `space` is the env's observation space."""
    if result is None:
        raise Refusal(f"The env's reset() returned None. {RESET_FORM}")
    if _has_info(result, space):
        return result[0], as_info(result[1], say)
    is_step_result = isinstance(result, tuple) and len(result) > 2 and isinstance(result[-1], Mapping)
    if is_step_result and type(space).__name__ != "Tuple":
        raise Refusal(f"The env's reset() returned {kind_of(result)}. {RESET_FORM}")
    say(_NO_INFO)
    return result, {}


def _has_info(result: Any, space: Any) -> bool:
    if not _is_pair(result):
        return False
    first, second = result
    parts: Any = space.spaces if type(space).__name__ == "Tuple" else ()
    if isinstance(second, Mapping):
        # An observation may itself be a pair that ends in a dict.
        could_be_observation = len(parts) == 2 and type(parts[1]).__name__ == "Dict"
        return not could_be_observation or (_is_pair(first) and isinstance(first[1], Mapping))
    is_empty = isinstance(second, (str, list, tuple)) and not second
    return second is None or (is_empty and len(parts) != 2)


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def as_step_result(result: Any, say: Say, takes_four: bool = True) -> tuple:
    """(observation, reward, terminated, truncated, info)."""
    count = len(result) if isinstance(result, (tuple, list)) else 0
    if count == 5 and type(result[4]) is dict and dict not in (type(result[2]), type(result[3])):
        return tuple(result)
    if count == 4 and takes_four and (result[3] is None or isinstance(result[3], Mapping)):
        say(_FOUR_VALUES)
        observation, reward, done, info = result
        info = as_info(info, say)
        timed_out = bool(done and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not timed_out, timed_out, info
    if count != 5:
        raise Refusal(f"The env's step() returned {kind_of(result)}. {STEP_FORM}")
    for name, flag in (("terminated", result[2]), ("truncated", result[3])):
        if isinstance(flag, dict):
            raise Refusal(f"The env's step() returned a dict as {name}, which must be a bool. {STEP_FORM}")
    return (*result[:4], as_info(result[4], say))


def kind_of(value: Any) -> str:
    """What a message calls a value that has the wrong form."""
    if isinstance(value, tuple):
        return f"{len(value)} values"
    name = type(value).__name__
    article = "an" if name[0] in "aeioAEIO" else "a"
    return "None" if value is None else f"{article} {name}"


def call_reset(env: Any, reset: Callable[..., Any], arguments: dict[str, Any], say: Say) -> Any:
    """Call `reset`, a bound method of `env`, with those of the arguments that it takes."""
    lacking = arguments_not_taken(getattr(reset, "__func__", reset))
    if not lacking:
        return reset(**arguments)
    if "options" in lacking and arguments.get("options"):
        raise Refusal(f"The env's reset() takes no options, but was given some. {RESET_FORM}")
    if "seed" in lacking and arguments.get("seed") is not None:
        say(
            "The env's reset() takes no seed, so Corral seeds it through its seed() method or np_random, "
            f"if it has them. {RESET_FORM}"
        )
        _seed(getattr(env, "unwrapped", env), arguments["seed"])
    return reset(**{name: value for name, value in arguments.items() if name not in lacking})


@functools.lru_cache(maxsize=64)
def arguments_not_taken(reset: Callable[..., Any]) -> set[str]:
    """Which of `seed` and `options` this function has no parameter for."""
    try:
        parameters = inspect.signature(reset).parameters
    except ValueError:  # Native code.
        return set()
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return set() if takes_any else {"seed", "options"} - set(parameters)


def _seed(env: Any, seed: int) -> None:
    for base in type(env).__mro__:
        if (base.__module__, base.__name__) == ("gymnasium.core", "Env"):
            vars(base)["reset"](env, seed=seed)
    if callable(getattr(env, "seed", None)):
        env.seed(seed)


class _Mended:
    """Stands in for a method of one env, until a call shows that there is nothing to mend.

    It is no closure, so that a deep copy of the env calls the copy.
    """

    def __init__(self, env: Any, name: str, say: Say) -> None:
        self._env = env
        self._name = name
        self._say = say
        self._is_needed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # Gymnasium's checker looks for the name kwargs.
        env = self._env
        function = getattr(type(env), self._name)
        if self._name == "step":
            result = as_step_result(function(env, *args, **kwargs), self._note)
        else:
            method = function.__get__(env)
            given = method(*args, **kwargs) if args else call_reset(env, method, kwargs, self._note)
            result = as_reset_result(given, env.observation_space, self._note)
            self._is_needed = self._is_needed or bool(arguments_not_taken(function))
        if not self._is_needed and vars(env).get(self._name) is self:
            delattr(env, self._name)
        return result

    def _note(self, text: str) -> None:
        self._is_needed = True
        self._say(text)


def mend(layers: list[Any], say: Say) -> None:
    """Mend the outermost `reset` and `step` that are not Gymnasium's own. `layers` are outermost first.

    Gymnasium's wrappers need today's forms. A wrapper of the user's may be what ports the env inside it.
    """
    for name in ("reset", "step"):
        for layer in layers:
            method = getattr(type(layer), name, None)
            if name in vars(layer) or not inspect.isfunction(inspect.getattr_static(layer, name, None)):
                break
            if not str(method.__module__).startswith("gymnasium."):
                setattr(layer, name, _Mended(layer, name, say))
                break
            if not any(base.__name__ == "Wrapper" for base in type(layer).__mro__):
                break


def as_flag(name: str, flag: Any, reward: Any) -> bool:
    """`terminated` or `truncated`, given as anything but a bool. A list of one false value would count as true."""
    values = np.ravel(to_numpy(flag)) if flag is not None else np.zeros(1)
    if values.size != 1 or values.dtype.kind not in "biuf":
        raise Refusal(f"The env's step() returned {flag!r} as {name}, which must be one bool. {STEP_FORM}")
    is_count = values[0] >= 0 and values[0] % 1 == 0
    is_plain_flag = values.dtype.kind != "f" and values[0] in (0, 1)
    if not is_count or (isinstance(reward, (bool, np.bool_)) and not is_plain_flag):
        raise Refusal(
            f"The env's step() returned {flag!r} as {name} and {reward!r} as reward. Are its values swapped? "
            f"Give the reward as a float and the flags as bools. {STEP_FORM}"
        )
    return bool(values[0])
