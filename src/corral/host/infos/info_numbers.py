"""Reads the numbers in an info, for every kind of env.

A number is a real scalar, or an array or tensor of one element. In a batch it may also be one of those for each row.
A flag is a number of a boolean type. NaN stands for a number that is missing.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from ...data.tensors import is_tensor, library_of, like, loaded_torch, sent_to

AS_GIVEN = "corral/as given"
"""Holds what the env itself gave, in an info whose numbers Corral has replaced by an episode's or a game's."""
FINAL_KEYS = ("final_obs", "final_observation", "final_info", AS_GIVEN)
"""The keys of an info that hold no numbers of the step itself."""
FLAG = "corral/flag/"
"""A flag travels under its name with this in front, since its value becomes a float, or a mean over agents."""
TABLES = "corral/tables"
"""In a batch's info, maps tuples of names to tables [rows, names] that nobody overwrites. Each column is an entry."""
_USUAL = frozenset((float, np.float64, np.float32, int))
"""These types skip the slower checks."""


class Number(NamedTuple):
    value: Any
    """A float, or in a batch an array or tensor. None if what the info has is no number."""
    is_flag: bool


def name_of(key: Any) -> str:
    """A key as text that any file or terminal can hold. What is not printable is escaped as in Python."""
    text = str(key)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def marked(numbers: Mapping[str, Number]) -> dict[str, Any]:
    """The values under the names by which they travel."""
    return {
        FLAG + name if number.is_flag else name: number.value
        for name, number in numbers.items()
        if number.value is not None
    }


def mask_keys(info: Mapping) -> set[str]:
    """The keys `_key` that say which rows have `key`."""
    candidates = {key for key in info if isinstance(key, str) and key[:1] == "_"}
    if not candidates:
        return candidates
    return {key for key in candidates & {f"_{key}" for key in info} if _holds_flags(info[key])}


def with_tables_spread(info: Mapping, convert: Callable[[Any], Any] = lambda table: table) -> Mapping:
    """The info with each column of its `TABLES` under its own name. Each table is converted first."""
    if TABLES not in info:
        return info
    columns = {
        name: values for names, table in info[TABLES].items() for name, values in zip(names, convert(table).T)
    }
    return {**columns, **{key: value for key, value in info.items() if key != TABLES}}


def entries(info: Mapping, nested: bool) -> Iterator[tuple[str, Any, tuple]]:
    """Each name, its value, and Gymnasium's masks for it and for the dicts that it is in.

    What is about the episode before is left out. With `nested`, the keys of dicts are joined by a slash.
    """
    info = with_tables_spread(info)
    own_masks = mask_keys(info)
    for key, value in info.items():
        if key in own_masks or key in FINAL_KEYS:
            continue
        masks = (info[f"_{key}"],) if own_masks and f"_{key}" in own_masks else ()
        if type(value) in _USUAL or not isinstance(value, Mapping):
            yield name_of(key), value, masks
        elif nested:
            for name, inner, inner_masks in entries(value, nested):
                yield f"{name_of(key)}/{name}", inner, masks + inner_masks


def of_one(info: Mapping, wanted: Callable[[str], Any] | None = None) -> dict[str, Number]:
    """The numbers of one env or agent: those at the top of its info, or those at any depth that are `wanted`."""
    return {
        name: _number(value)
        for name, value, masks in entries(info, nested=wanted is not None)
        if (wanted is None or wanted(name)) and (not masks or all(_number(mask).value != 0 for mask in masks))
    }


def scalars(info: Mapping) -> dict[str, float]:
    """All that training keeps of an episode's last info."""
    return marked(of_one(info))


def of_batch(
    info: Mapping, shape: tuple[int, ...], wanted: Callable[[str], Any] | None = None
) -> dict[str, Number]:
    """The same for a batch of the shape [rows] or [rows, agents], to which each value broadcasts.

    Values stay on their device, and may be the simulator's own buffers.
    """
    return {
        name: column(value, masks, shape)
        for name, value, masks in entries(info, nested=wanted is not None)
        if wanted is None or wanted(name)
    }


def of_step(
    info: Mapping, ended: Any, shape: tuple[int, ...], wanted: Callable[[str], Any] | None = None
) -> dict[str, Number]:
    """As `of_batch`, but beside `ended`, and for those rows from `final_info` if there is one.

    Their other values are then about the next episode. `ended` has as many axes as `shape`.
    """
    final_info = final_info_of(info)
    usual = _moved(of_batch(info, shape, wanted), ended)
    if final_info is None:
        return usual
    final = _moved(of_batch(final_info, shape, wanted), ended)
    missing = Number(filled(ended, np.nan), False)
    joined = {}
    for name in {**usual, **final}:
        over, under = final.get(name, missing), usual.get(name, missing)
        if over.value is None or under.value is None:
            joined[name] = Number(None, False)
        else:
            values = library_of(ended).where(ended, over.value, under.value)
            joined[name] = Number(values, over.is_flag or under.is_flag)
    return joined


def final_info_of(info: Mapping) -> Mapping | None:
    """A batch's `final_info`, as a batch. Before Gymnasium 1.0 it was an info or None for each row."""
    given = info.get("final_info")
    if given is None or isinstance(given, Mapping):
        return given
    return _stacked(given)


def column(value: Any, masks: Sequence[Any], shape: tuple[int, ...]) -> Number:
    """One entry of a batch's info. What has one element is about the whole simulator."""
    values, is_flag = _numeric(value, shape)
    values = None if values is None else _fitted(values, shape)
    if values is None:
        return Number(None, False)
    for mask in masks:
        present = _fitted(beside(values, mask), shape)
        if present is not None:
            values = library_of(values).where(present, values, np.nan)
    return Number(values, is_flag)


def beside(template: Any, value: Any) -> Any:
    """As `like`, but it does not wait for a GPU."""
    return sent_to(template.device, value).detach() if is_tensor(template) else like(template, value)


def filled(template: Any, value: float) -> Any:
    if is_tensor(template):
        return loaded_torch().full(template.shape, value, device=template.device)
    return np.full(template.shape, value)


def without_bfloat16(value: Any) -> Any:
    """NumPy has no such type, so a tensor of it is widened."""
    return value.float() if is_tensor(value) and value.dtype == loaded_torch().bfloat16 else value


def _number(value: Any) -> Number:
    if type(value) in _USUAL or isinstance(value, (Real, np.bool_)):
        try:
            return Number(float(value), isinstance(value, (bool, np.bool_)))
        except (OverflowError, TypeError):  # An int such as a board as bits, or NumPy's time span.
            return Number(math.nan, False)
    array = _array(value) if _has_one_element(value) else None
    return Number(None, False) if array is None else _number(array.item())


def _has_one_element(value: Any) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and all(size == 1 for size in shape)


def _array(value: Any) -> Any:
    """An array or tensor of real numbers, in a type that NumPy has. None for anything else."""
    if is_tensor(value):
        return None if value.is_complex() else without_bfloat16(value.detach())
    if not hasattr(value, "__array__"):
        return None
    try:
        array = np.asarray(value)
    except TypeError:  # CuPy's arrays refuse to leave their device unasked.
        return None
    return array if array.dtype.kind in "biuf" else None


def _holds_flags(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_holds_flags, value))
    if is_tensor(value):
        return value.dtype == loaded_torch().bool
    return isinstance(value, bool) or getattr(getattr(value, "dtype", None), "kind", None) == "b"


def _numeric(value: Any, shape: tuple[int, ...]) -> Number:
    """A value of a batch's info as an array or tensor of any shape."""
    if isinstance(value, Real):
        number = _number(value)
        return Number(np.asarray(number.value), number.is_flag)
    holds_objects = isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim == 1
    if holds_objects or isinstance(value, (list, tuple)):
        return _of_objects(value) if len(value) == shape[0] else Number(None, False)
    own = getattr(value, "shape", None)
    # A larger one is not worth fetching from a device.
    if not isinstance(own, tuple) or math.prod(own) > math.prod(shape):
        return Number(None, False)
    return Number(_array(value), _holds_flags(value))


def _of_objects(values: Sequence[Any]) -> Number:
    """Gymnasium's vector envs keep tensors and NumPy's own booleans as an object for each row."""
    given = {row: _number(value) for row, value in enumerate(values) if value is not None}
    if given and all(number.value is None for number in given.values()):
        return Number(None, False)
    found = np.full(len(values), np.nan)
    for row, number in given.items():
        found[row] = np.nan if number.value is None else number.value
    return Number(found, any(number.is_flag for number in given.values()))


def _fitted(values: Any, shape: tuple[int, ...]) -> Any:
    """With no axes, or with as many as `shape`. None if they do not fit it."""
    own = tuple(values.shape)
    if own == shape or not own:
        return values
    for axes in range(len(shape), 0, -1):
        if own[:axes] == shape[:axes] and all(size == 1 for size in own[axes:]):
            return values.reshape(shape[:axes] + (1,) * (len(shape) - axes))
    return values.reshape(()) if _has_one_element(values) else None


def _moved(numbers: Mapping[str, Number], template: Any) -> dict[str, Number]:
    """As floats for every row, where `template` is."""
    zeros = filled(template, 0.0)
    return {
        name: Number(None if value is None else zeros + beside(template, value), is_flag)
        for name, (value, is_flag) in numbers.items()
    }


def _stacked(infos: Sequence[Any]) -> dict[Any, Any]:
    """One info or None for each row, as a list for each key."""
    own = [info if isinstance(info, Mapping) else {} for info in infos]
    batch = {}
    for key in dict.fromkeys(key for info in own for key in info):
        values = [info.get(key) for info in own]
        batch[key] = _stacked(values) if any(isinstance(value, Mapping) for value in values) else values
    return batch
