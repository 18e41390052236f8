"""Checks the observations and masks that a user hands to a trained policy, and arranges them as rows."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from corral.data import games
from corral.data.masks import KEY, BadMask, MaskForm, has_mask_key
from corral.data.spaces import Leaf, categories, leaves, pick
from corral.data.tensors import is_tensor, to_numpy
from corral.errors import ConfigError
from corral.policy.spec import PolicySpec


class Rows(NamedTuple):
    """A batch of observations, with its leading axes flattened into one."""

    batch: tuple[int, ...]
    """The shape before a single observation's own."""
    leaves: list[Any]
    """By position, each leaf as [rows, *shape], or None if it is not read."""

    @property
    def size(self) -> int:
        return math.prod(self.batch)


def as_rows(
    spec: PolicySpec, observation: Any, convert: Callable[[Leaf, Any], Any], for_critic: bool = False
) -> Rows:
    """Check an observation, or a batch of them, against the spec, and arrange it as rows.

    `convert` makes an array or a tensor of each leaf. Only a critic reads the privileged ones.
    """
    if spec.wraps_observation and not isinstance(observation, Mapping):
        observation = {games.OWN: observation}
    arranged: list[Any] = []
    batch = None
    for leaf, reading in zip(leaves(spec.observation_space), spec.readings, strict=True):
        if reading.kind == "ignored" or (reading.privileged and not for_critic):
            arranged.append(None)
            continue
        try:
            given = pick(observation, leaf.path)
        except (LookupError, TypeError):
            raise _mismatch(leaf, "is missing") from None
        values = convert(leaf, _without_fractions(leaf, given) if reading.cuts_fractions else given)
        shape = tuple(values.shape)
        if batch is None:
            batch = shape[: max(len(shape) - len(leaf.shape), 0)]
        if shape != (*batch, *leaf.shape):
            raise _mismatch(leaf, f"has shape {shape}")
        arranged.append(values.reshape(math.prod(batch), *leaf.shape))
    assert batch is not None
    return Rows(batch, arranged)


def _without_fractions(leaf: Leaf, given: Any) -> Any:
    """What a Box of whole numbers makes of these values. Anything else stays, to be checked as it is."""
    if leaf.space["kind"] != "Box" or np.dtype(leaf.dtype).kind == "f":
        return given
    with contextlib.suppress(TypeError, ValueError):
        values = to_numpy(given)
        if values.dtype.kind == "f" and np.isfinite(values).all() and not is_tensor(given):
            return values != 0 if np.dtype(leaf.dtype).kind == "b" else np.trunc(values)
    return given


def checked_array(leaf: Leaf, given: Any) -> np.ndarray:
    """One leaf of a user's observation, as an array of the leaf's dtype.

    What would become another value, and so an action that looks sound, is refused.
    """
    try:
        values = to_numpy(given)
        if values.dtype.kind not in "biuf":
            values = values.astype(float)
    except (TypeError, ValueError):
        raise _mismatch(leaf, "is no array of numbers") from None
    dtype = np.dtype(leaf.dtype)
    trailing_shape = values.shape[max(values.ndim - len(leaf.shape), 0) :]
    if dtype.kind == "f":
        _require(leaf, values, np.abs(values) <= np.finfo(dtype).max, "finite")
    elif leaf.space["kind"] == "Box":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = (values >= low) & (values <= high)
        if values.dtype.kind == "f":
            fits &= values == np.trunc(values)
        _require(leaf, values, fits, f"a whole number from {low} to {high}")
    elif trailing_shape == tuple(leaf.shape):  # Else `as_rows` refuses it.
        sizes, starts = categories(leaf)
        lowest, highest = starts.reshape(leaf.shape), (starts + sizes - 1).reshape(leaf.shape)
        fits = (values >= lowest) & (values <= highest) & (values % 1 == 0)
        _require(leaf, values, fits, f"a whole number from {lowest.min()} to {highest.max()}")
    return values.astype(dtype)


def with_mask(spec: PolicySpec, rows: Rows, observation: Any, mask: Any) -> Rows:
    """The rows with a mask [rows, options] as their last leaf: the given one, or the observation's own.

    They stay as they are for a policy that was trained without masks, and is given none.
    """
    if mask is None and not spec.masked:
        return rows
    if mask is None and has_mask_key(spec.observation_space):
        mask = observation.get(KEY)
    if mask is None:
        raise ConfigError(
            "This policy was trained with action_mask, so it has not learned which actions are illegal. "
            f"Pass the env's mask, as in policy(observation, mask=env.action_masks()) or mask=info[{KEY!r}]."
        )
    legal = _legal_actions(MaskForm(spec.action_space), mask, rows.batch)
    return Rows(rows.batch, [*rows.leaves, legal])


def _legal_actions(form: MaskForm, mask: Any, batch: tuple[int, ...]) -> np.ndarray:
    """[rows, options] from a mask for each observation, or one for all."""
    if not form.options:
        raise ConfigError("mask is for discrete actions, and this policy's are continuous. Leave it out.")
    try:
        legal = form.read(mask, batch)
    except BadMask as problem:
        try:
            legal = form.read(mask)
        except BadMask:
            raise ConfigError(
                f"mask {problem}. Give {(*batch, form.options)} booleans, true for each action that is legal."
            ) from None
    legal = np.broadcast_to(to_numpy(legal), (*batch, form.options)).reshape(-1, form.options).copy()
    has_legal = form.has_legal(legal)
    if not has_legal.all():
        raise ConfigError(f"mask leaves no legal action for observation {has_legal.argmin()} of the batch.")
    return legal


def _mismatch(leaf: Leaf, problem: str) -> ConfigError:
    return ConfigError(
        f"This policy takes {leaf.label('observation')} of shape {tuple(leaf.shape)}, or a batch of those, but it "
        f"{problem}. Pass what the env returns."
    )


def _require(leaf: Leaf, values: np.ndarray, fits: np.ndarray, expected: str) -> None:
    if not fits.all():
        raise ConfigError(
            f"{leaf.label('observation')} holds {values[~fits].flat[0]}, but must be {expected}. "
            "No action is given for it."
        )
