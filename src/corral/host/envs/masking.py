"""Takes a single env's action mask from wherever it gives it, and adds it to the observation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from ..data import masks, spaces
from ..data.masks import KEY, BadMask, MaskForm
from ..data.spaces import Description
from ..data.tensors import to_numpy
from ..refusal import Refusal
from . import build

METHOD = "action_masks"
USE = "use"
MENTION = "mention"
"""What a run may ask of its hosts, as `learning["masks"]`: to use masks, or to say so if the env has one."""

IN_OBSERVATION = f"observation[{KEY!r}]"
IN_INFO = f"info[{KEY!r}]"
FROM_METHOD = f"{METHOD}()"
NO_LEGAL_ACTION = "leaves no legal action, though the episode goes on"
IF_INVERTED = "If the mask is true where an action is illegal, invert it."


def mask_usage(action_mask: bool | None) -> dict[str, Any]:
    """The entry of a pool's `learning` for the setting of that name. With None, the user has not said."""
    return {"masks": {True: USE, None: MENTION, False: None}[action_mask]}


def wish_in(placement: Mapping[str, Any]) -> str | None:
    return placement.get("learning", {}).get("masks")


def mask_method(env: Any) -> Callable[[], Any] | None:
    """That of the outermost layer that has one. An array or a property of that name is none."""
    for layer in build.layers(env):
        # A wrapper of the old `gym` hands on every attribute, with a warning.
        if callable(vars(layer).get(METHOD, getattr(type(layer), METHOD, None))):
            return getattr(layer, METHOD)
    return None


def source_of(observation_space: Description, has_method: bool) -> str:
    """Where the mask is taken from. Only a reset can show whether the info has one."""
    if masks.has_mask_key(observation_space):
        return IN_OBSERVATION
    return FROM_METHOD if has_method else IN_INFO


def unused_mask(
    observation_space: Description, action_space: Description, has_method: bool, info: Any
) -> str | None:
    """After a reset, the notice for an env that offers a mask."""
    source = source_of(observation_space, has_method)
    if (source == IN_INFO and not has_key(info)) or not MaskForm(action_space).options:
        return None
    return (
        f"The env says in {source} which actions are legal, but this run does not use that, and will also choose "
        "illegal ones. Start it with --action-mask, or with --no-action-mask to go without this warning."
    )


def given_mask(source: str, method: Callable[[], Any] | None, observation: Any, info: Any) -> Any:
    """The mask as the env gives it, or None."""
    if method and source == FROM_METHOD:
        return method()
    holder = info if source == IN_INFO else observation
    return holder.get(KEY) if type(holder) is dict or isinstance(holder, Mapping) else None


def has_key(info: Any) -> bool:
    return isinstance(info, Mapping) and info.get(KEY) is not None


def form_for(action_space: Description) -> MaskForm:
    form = MaskForm(action_space)
    if not form.options:
        raise Refusal(
            f"action_mask is for discrete actions, but this env's are a {spaces.summary(action_space)}. "
            "Leave it out."
        )
    return form


def no_mask(env_name: str, moment: str) -> Refusal:
    return Refusal(
        f"action_mask is on, but {env_name} gave no mask {moment}. Give it as {IN_INFO} from both reset() and "
        f"step(), as {IN_OBSERVATION}, or from a method {FROM_METHOD}."
    )


def bad_mask(env_name: str, source: str, problem: Any, form: MaskForm) -> Refusal:
    hint = f" {IF_INVERTED}" if problem == NO_LEGAL_ACTION else ""
    return Refusal(
        f"In {source}, {env_name} gave a mask that {problem}. Give {form.options:,} booleans for each env, true "
        f"where an action is legal. Where none is, end the episode, or add an action that passes.{hint}"
    )


class MaskedEnv:
    """An env whose observations carry its mask. In all else it is the env."""

    def __init__(self, env: Any, name: Callable[[], str]) -> None:
        """`name` says how a message names the env."""
        self.env = env
        self._name = name
        self._form = form_for(spaces.describe(env.action_space))
        self._method = mask_method(env)
        own_space = spaces.describe(env.observation_space)
        self._source = source_of(own_space, self._method is not None)
        self._anything = np.ones(self._form.options, bool)
        self.observation_space = masks.with_mask(own_space, self._form.options)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        observation, info = self.env.reset(**arguments)
        return self._with_mask(observation, info, "at a reset", has_ended=False), info

    def step(self, action: Any) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated:  # Nothing follows, and a finished game may have no moves to list.
            return masks.carrying(observation, self._anything), reward, terminated, truncated, info
        return self._with_mask(observation, info, "in a step", truncated), reward, terminated, truncated, info

    def _with_mask(self, observation: Any, info: Any, moment: str, has_ended: bool) -> dict[str, Any]:
        given = given_mask(self._source, self._method, observation, info)
        usual = self._form.read_usual(given)
        if usual is not None:
            return masks.carrying(observation, usual)
        if given is None and not has_ended:
            raise no_mask(self._name(), moment)
        try:
            legal = to_numpy(self._form.read(given))
        except BadMask as problem:
            raise bad_mask(self._name(), self._source, problem, self._form) from None
        if self._form.has_legal(legal):
            return masks.carrying(observation, legal)
        if has_ended:
            return masks.carrying(observation, self._anything)
        raise bad_mask(self._name(), self._source, NO_LEGAL_ACTION, self._form)


def own_env(env: Any) -> Any:
    return env.env if isinstance(env, MaskedEnv) else env
