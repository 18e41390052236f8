"""Takes a batched simulator's action masks from wherever it gives them, to use them or to tell of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from ...data import masks, spaces
from ...data.masks import KEY, BadMask
from ...data.tensors import copied, is_tensor, library_of, like, map_leaves, sent_to, to_numpy
from .. import masking
from ..mask_mistakes import UnusedMask, suspect_inversion
from ..masking import IN_OBSERVATION, METHOD
from .layers import Layer
from .vector import FINAL_OBSERVATION_KEYS, SAME_STEP, is_one_per_row


def mask_method(simulator: Any) -> Callable[[], Any] | None:
    """The simulator's own method, or else one that asks each of the envs that it holds."""
    if own := masking.mask_method(simulator.env):
        return own
    # Before Gymnasium 1.1, which brought partial resets, asking for what an env lacks could end its process.
    if type(simulator.env).__name__ == "AsyncVectorEnv" and simulator.partial_reset:
        ask = simulator.env.call
        return (lambda: _as_objects(ask(METHOD))) if all(ask("has_wrapper_attr", METHOD)) else None
    each = [masking.mask_method(env) for env in simulator.find("envs", [])]
    if not (each and all(each)):
        return None
    return lambda: _as_objects([method() for method in each if method])


class Masked(Layer):
    """The innermost layer, since it asks the simulator itself for its masks."""

    def __init__(self, inner: Any, name: Callable[[int], str], used_rows: int) -> None:
        """`name` says how a message names the env in a row. Rows from `used_rows` on only idle."""
        super().__init__(inner)
        observation_space, self._action_space = inner.spaces()
        self._name = name
        self._used_rows = used_rows
        self._form = masking.form_for(self._action_space)
        self._method = mask_method(inner)
        self._source = masking.source_of(observation_space, self._method is not None)
        self._stuck: Any = None
        """[rows] which have had no legal action since the last check."""
        self._everyone = np.ones(inner.rows, bool)
        self._idle_masks = np.ones((inner.rows - used_rows, self._form.options), bool)
        self._has_stepped = False
        self.checks_at_once = True
        """Checking a mask on a GPU waits for it. Whoever turns this off calls `require_legal` from time to time."""

    def reset(self, seed: int | None, options: Any) -> Any:
        observation, info = self._inner.reset(seed, options)
        legal = self._legal_at_reset(observation, info, checks_values=True)
        self._nothing_legal = library_of(legal).zeros_like(legal)
        self._note_idle_masks(legal, self._everyone)
        return self._with_masks(observation, legal, self._everyone), info

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        observation, info = self._inner.reset_rows(mask, options)
        legal = self._legal_at_reset(observation, info, self.checks_at_once)
        self._note_idle_masks(legal, mask)
        return self._with_masks(observation, legal, mask), info

    def step(self, actions: Any) -> Any:
        try:
            observation, reward, terminated, truncated, info = self._inner.step(self._with_idle_rows(actions))
        except Exception as error:
            if not self._has_stepped:
                suspect_inversion(error)
            raise
        self._has_stepped = True
        given = masking.given_mask(self._source, self._method, observation, info)
        # A step that ends every row's episode need not have any.
        legal = self._nothing_legal if given is None else self._read(given, self.checks_at_once)
        self._note_idle_masks(legal, self._everyone)
        if self.autoreset == SAME_STEP:
            goes_on = library_of(legal).ones_like(legal[:, 0])
            info = self._with_final_masks(info, legal)
        else:
            goes_on = ((like(legal, terminated) == 0) & (like(legal, truncated) == 0)).reshape(-1)
        return self._with_masks(observation, legal, goes_on), reward, terminated, truncated, info

    def require_legal(self) -> None:
        stuck, self._stuck = self._stuck, None
        if stuck is not None and stuck.any():
            name = self._name(int(to_numpy(stuck).argmax()))
            raise masking.bad_mask(name, self._source, masking.NO_LEGAL_ACTION, self._form)

    def _legal_at_reset(self, observation: Any, info: Mapping, checks_values: bool) -> Any:
        """[rows, options] as the simulator gives them."""
        given = masking.given_mask(self._source, self._method, observation, info)
        if given is None:
            raise masking.no_mask(self._name(0), "at a reset")
        return self._read(given, checks_values)

    def _read(self, given: Any, checks_values: bool) -> Any:
        try:
            return self._form.read(given, (self.rows,), checks_values)
        except BadMask as problem:
            raise masking.bad_mask(self._name(0), self._source, problem, self._form) from None

    def _with_masks(self, observation: Any, legal: Any, must_act: Any) -> dict[str, Any]:
        """Only the rows that `must_act` [rows] need a legal action. One that has none may take any."""
        lacks = ~self._form.has_legal(legal)
        must_act = sent_to(legal.device, must_act) if is_tensor(legal) else must_act
        self._stuck = lacks & must_act if self._stuck is None else self._stuck | (lacks & must_act)
        if self.checks_at_once:
            self.require_legal()
        return masks.carrying(observation, legal | lacks[:, None])

    def _note_idle_masks(self, legal: Any, rows: np.ndarray) -> None:
        if len(self._idle_masks):
            is_new = rows[self._used_rows :]
            self._idle_masks[is_new] = to_numpy(legal[self._used_rows :])[is_new]

    def _with_idle_rows(self, actions: Any) -> Any:
        """An idle row is given a copy of another's action, which may be illegal for it."""
        if not len(self._idle_masks):
            return actions
        first_legal = self._form.best(self._idle_masks)
        values = []
        for leaf in spaces.leaves(self._action_space):
            own = copied(spaces.pick(actions, leaf.path))
            if leaf.path in first_legal:
                own[self._used_rows :] = like(own, first_legal[leaf.path])
            values.append(own)
        return spaces.assemble(self._action_space, iter(values))

    def _with_final_masks(self, info: Mapping, template: Any) -> Mapping:
        key = next((key for key in FINAL_OBSERVATION_KEYS if key in info), None)
        if key is None:
            return info
        finals = info[key]
        given = self._final_masks(finals, info.get("final_info"))
        legal = library_of(template).ones_like(template) if given is None else self._read(given, False)
        legal = legal | ~self._form.has_legal(legal)[:, None]
        if not is_one_per_row(finals):
            return {**info, key: masks.carrying(finals, legal)}
        each = [None if own is None else masks.carrying(own, mask) for own, mask in zip(finals, legal)]
        return {**info, key: _as_objects(each)}

    def _final_masks(self, finals: Any, final_info: Any) -> Any:
        """None where they are lost, as a method's are once the simulator has reset the row."""
        holder = finals if self._source == IN_OBSERVATION else final_info
        if is_one_per_row(holder):
            return _as_objects([own.get(KEY) if own else None for own in holder])
        return holder.get(KEY) if isinstance(holder, Mapping) else None


class Unmasked(Layer):
    """In the place of `Masked`, for a run that was told nothing: it mentions a mask, and blames it for a failure."""

    def __init__(self, inner: Any, name: Callable[[int], str]) -> None:
        super().__init__(inner)
        self._name = name
        self._was_reset = False
        self._unused: UnusedMask | None = None
        self._legal: np.ndarray
        """[rows, options] the latest masks, for as long as they are watched."""

    def reset(self, seed: int | None, options: Any) -> Any:
        observation, info = self._inner.reset(seed, options)
        if not self._was_reset:
            self._was_reset = True
            self._mention_mask(info)
        if self._unused:
            self._legal = self._unused.read(self._method, observation, info, (self.rows,))
        return observation, info

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        observation, info = self._inner.reset_rows(mask, options)
        if self._unused:
            self._legal[mask] = self._unused.read(self._method, observation, info, (self.rows,))[mask]
        return observation, info

    def step(self, actions: Any) -> Any:
        if self._unused and self._unused.is_watched:
            return self._watched_step(self._unused, actions)
        self._unused = None
        return self._inner.step(actions)

    def _mention_mask(self, info: Mapping) -> None:
        self._method = mask_method(self._inner)
        has_method = self._method is not None
        observation_space, action_space = self._inner.spaces()
        if notice := masking.unused_mask(observation_space, action_space, has_method, info):
            self.say(notice)
            self._unused = UnusedMask(observation_space, action_space, has_method)

    def _watched_step(self, unused: UnusedMask, actions: Any) -> Any:
        illegal_rows = np.flatnonzero(~unused.form.allows(self._legal, actions))
        try:
            observation, reward, terminated, truncated, info = self._inner.step(actions)
        except Exception as error:
            if len(illegal_rows):
                row = int(illegal_rows[0])
                unused.blame(error, self._name(row), map_leaves(lambda leaf: leaf[row].tolist(), actions))
            raise
        if len(illegal_rows):
            self._unused = None
        else:
            self._legal = unused.read(self._method, observation, info, (self.rows,))
            if self.autoreset != SAME_STEP:  # A row that has ended ignores its next action.
                self._legal[np.logical_or(to_numpy(terminated), to_numpy(truncated)).reshape(-1)] = True
        return observation, reward, terminated, truncated, info


def _as_objects(rows: list[Any]) -> np.ndarray:
    objects = np.empty(len(rows), object)
    for row, value in enumerate(rows):
        objects[row] = value
    return objects
