"""Keeps an env's own state, such as its curriculum's level, in the step arrays, which outlive the worker."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ...data.shared import Arrays
from ...data.steps import AT_RESET, LATEST, MOST_STATE_BYTES
from ..envs import build

GET = "get_training_state"
SET = "set_training_state"


def keeps_state(env: Any) -> bool:
    """Whether the env, or one of its wrappers, has the pair of methods."""
    has = {name: method(env, name) is not None for name in (GET, SET)}
    if has[GET] != has[SET]:
        present, missing = (GET, SET) if has[GET] else (SET, GET)
        raise build.Refusal(f"The env has {present}, but no {missing}. To keep its state, it needs both.")
    keepers = [type(layer).__name__ for layer in build.layers(env) if hasattr(type(layer), GET)]
    if len(keepers) > 1:
        raise build.Refusal(
            f"Both {keepers[0]} and {keepers[1]} have {GET}, but only one state is kept for an env. "
            "Give the inner one's methods other names, and call them from the outer one's."
        )
    return has[GET]


class OwnStates:
    """Stores the state of each of a worker's envs, and gives it back to one that is new or resumed."""

    def __init__(self, arrays: Arrays) -> None:
        self._copies = arrays["env_state"]
        self._is_given = arrays["env_state_is_given"]
        self._is_new = np.ones(len(self._copies), bool)
        """Such an env may be taking the place of one that crashed."""

    def give_if_due(self, index: int, env: Any) -> None:
        if self._awaits_state(index):
            text = self._read(index, LATEST) or self._read(index, AT_RESET)
            if text and (give := method(env, SET)):
                give(json.loads(text))
            self._is_new[index] = self._is_given[index] = False

    def before_reset(self, index: int, env: Any) -> None:
        self.give_if_due(index, env)
        self._note(index, env, (AT_RESET, LATEST))

    def after_call(self, index: int, env: Any) -> None:
        if not self._awaits_state(index):
            self._note(index, env, (LATEST,))

    def _awaits_state(self, index: int) -> bool:
        return bool(self._is_new[index] or self._is_given[index])

    def _read(self, index: int, copy: int) -> bytes:
        return self._copies[index, copy].tobytes().partition(b"\0")[0]

    def _note(self, index: int, env: Any, copies: tuple[int, ...]) -> None:
        take = method(env, GET)
        if take is None:  # A list of envs may hold some with a state and some without.
            return
        text = np.frombuffer(as_json(take(), MOST_STATE_BYTES) + b"\0", np.uint8)
        for copy in copies:
            # The first byte comes last, so that a kill leaves an empty copy and never half of one.
            row = self._copies[index, copy]
            row[0] = 0
            row[1 : len(text)] = text[1:]
            row[0] = text[0]


def method(env: Any, name: str) -> Any:
    """The method of the outermost layer whose class has it, or None."""
    layers = build.layers(env)
    return next((getattr(layer, name) for layer in layers if hasattr(type(layer), name)), None)


def as_json(state: Any, most_bytes: int) -> bytes:
    try:
        text = json.dumps(state, default=_as_list).encode()
    except (TypeError, ValueError) as error:
        raise build.Refusal(
            f"{GET}() must return what JSON can hold: numbers, text, lists, dicts and arrays. {error}"
        ) from None
    if len(text) > most_bytes:
        raise build.Refusal(f"{GET}() gave {len(text):,} bytes of JSON. Keep it within {most_bytes:,}.")
    return text


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"It has a {type(value).__name__}.")
    return value.tolist()
