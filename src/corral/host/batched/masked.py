"""Takes a batched simulator's action masks from wherever it gives them, to use them or to tell of them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Callable, Sequence

import numpy as np

from ...data import masks, spaces
from ...data.tensors import copied, is_tensor, library_of, like, sent_to, to_numpy
from ..envs import build, masking
from ..envs.masking import METHOD, MaskReader, Member
from .layers import Layer
from .vector import FINAL_OBSERVATION_KEYS, SAME_STEP, is_one_per_row


def reader_for(simulator: Any, name: Callable[[int], str], agents: Sequence[Any] = ()) -> MaskReader:
    """`name` says how a message names the env in a row. With `agents`, each row has a mask for each of them."""
    batch = (simulator.rows, len(agents)) if agents else (simulator.rows,)
    members = functools.partial(_members_of, simulator)
    return MaskReader(simulator.spaces(), members, name, batch, agents, simulator.all_layers())


def _members_of(simulator: Any) -> list[Member]:
    """The simulator's own, and then those that all the envs have which it holds."""
    own = masking.members_of(simulator.env)
    innermost = build.layers(simulator.env)[-1]
    # Before Gymnasium 1.1, which brought `autoreset_mode`, asking for what an env lacks could end its process.
    if type(innermost).__name__ == "AsyncVectorEnv" and hasattr(innermost, "autoreset_mode"):
        of_all = Member(masking.FROM_METHOD, lambda: _as_objects(innermost.call(METHOD)))
        return [*own, of_all] if all(innermost.call("has_wrapper_attr", METHOD)) else own
    each = [masking.members_of(env) for env in simulator.find("envs", [])]
    for members in zip(*each):
        own.append(Member(members[0].name, functools.partial(_ask_each, members)))
    return own


def _ask_each(members: Sequence[Member]) -> np.ndarray:
    return _as_objects([member.get() for member in members])


class Masked(Layer):
    """The innermost layer, since its reader asks the simulator itself. Its observations carry their masks."""

    def __init__(self, inner: Any, reader: MaskReader) -> None:
        super().__init__(inner)
        self._reader = reader
        self._form = reader.form
        self._own_space, self._action_space = inner.spaces()
        self._stuck: Any = None
        """[rows] which have had no legal action since the last check."""
        self._everyone = np.ones(inner.rows, bool)
        self.checks_at_once = True
        """Checking a mask on a GPU waits for it. Whoever turns this off calls `require_legal` from time to time."""
        self.use_rows(inner.rows)

    def use_rows(self, rows: int) -> None:
        """The rows after so many only idle."""
        self._used_rows = rows
        self._idle_masks = np.ones((*self._reader.batch, self._form.options), bool)[rows:]

    def spaces(self) -> tuple[spaces.Description, spaces.Description]:
        return masks.with_mask(self._own_space, self._form.options), self._action_space

    def reset(self, seed: int | None, options: Any) -> Any:
        observation, info = self._inner.reset(seed, options)
        legal = self._legal_at_reset(observation, info, checks_values=True)
        self._nothing_legal = library_of(legal).zeros_like(legal)
        self._note_idle_masks(legal, self._everyone)
        return self._with_masks(observation, legal, None), info

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        observation, info = self._inner.reset_rows(mask, options)
        legal = self._legal_at_reset(observation, info, self.checks_at_once)
        self._note_idle_masks(legal, mask)
        return self._with_masks(observation, legal, mask), info

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, info = self._inner.step(self._with_idle_rows(actions))
        given = self._reader.given(observation, info)
        # A step that ends every row's episode need not have any.
        legal = self._nothing_legal if given is None else self._reader.read(given, self.checks_at_once)
        self._note_idle_masks(legal, self._everyone)
        if self.autoreset == SAME_STEP:
            goes_on = None
            info = self._with_final_masks(info, legal)
        else:
            goes_on = ((like(legal, terminated) == 0) & (like(legal, truncated) == 0)).reshape(-1)
        return self._with_masks(observation, legal, goes_on), reward, terminated, truncated, info

    def require_legal(self) -> None:
        stuck, self._stuck = self._stuck, None
        if stuck is not None and stuck.any():
            raise self._reader.bad_mask(masking.NO_LEGAL_ACTION, int(to_numpy(stuck).argmax()))

    def _legal_at_reset(self, observation: Any, info: Mapping, checks_values: bool) -> Any:
        """[rows, ..., options] as the simulator gives them."""
        given = self._reader.given(observation, info)
        if given is None:
            raise self._reader.no_mask("at a reset")
        return self._reader.read(given, checks_values)

    def _with_masks(self, observation: Any, legal: Any, must_act: Any) -> dict[str, Any]:
        """Only the rows that `must_act` [rows] need a legal action, or all for None. One that has none may take any."""
        lacks = ~self._form.has_legal(legal)
        stuck = lacks if lacks.ndim == 1 else lacks.any(-1)
        if must_act is not None:
            stuck = stuck & (sent_to(legal.device, must_act) if is_tensor(legal) else must_act)
        self._stuck = stuck if self._stuck is None else self._stuck | stuck
        if self.checks_at_once:
            self.require_legal()
        return masks.carrying(observation, legal | lacks[..., None])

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
        legal = library_of(template).ones_like(template) if given is None else self._reader.read(given, False)
        legal = legal | ~self._form.has_legal(legal)[..., None]
        if not is_one_per_row(finals):
            return {**info, key: masks.carrying(finals, legal)}
        each = [None if own is None else masks.carrying(own, mask) for own, mask in zip(finals, legal)]
        return {**info, key: _as_objects(each)}

    def _final_masks(self, finals: Any, final_info: Any) -> Any:
        """None where they are lost, as a method's are once the simulator has reset the row."""
        holder = finals if self._reader.source == masking.IN_OBSERVATION else final_info
        if is_one_per_row(holder):
            return _as_objects([masking.mask_in(own) for own in holder])
        return masking.mask_in(holder)


class Unmasked(Layer):
    """In the place of `Masked`, where no mask is declared: it mentions any that the first reset shows."""

    def __init__(self, inner: Any, name: Callable[[int], str]) -> None:
        super().__init__(inner)
        self._name = name
        self._was_reset = False

    def reset(self, seed: int | None, options: Any) -> Any:
        observation, info = self._inner.reset(seed, options)
        if not self._was_reset:
            self._was_reset = True
            masking.mention_unused(reader_for(self._inner, self._name), info, self.say)
        return observation, info


def _as_objects(rows: list[Any]) -> np.ndarray:
    objects = np.empty(len(rows), object)
    for row, value in enumerate(rows):
        objects[row] = value
    return objects
