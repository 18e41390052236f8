"""Decides how each leaf of an observation is read: as a vector, one-hot, as a picture, or by critics alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from corral.config.networks import ENCODERS
from corral.config.settings import suggestion
from corral.data.spaces import AS_PREPARED, CRITIC, UNBOUNDED, Description, Leaf, leaves
from corral.errors import ConfigError
from corral.policy import grids

SMALLEST_SIDE = 16
"""Nothing smaller is taken for a picture, unless the user says so."""

_LARGE_SIDE = 32
_CAMERA_SIDE = 48
_MOST_COLOURS = 4
_MOST_STACKED_COLOURS = 16
_ROOT = "observation"


@dataclass(frozen=True)
class Reading:
    """How the networks read one leaf of the observation."""

    name: str
    """The leaf's keys joined by dots, or `observation` if it is the whole observation."""
    kind: str
    """vector, one-hot, picture, ignored, or encoder: handed as it is to the user's own module."""
    channels_last: bool = False
    privileged: bool = False
    """Whether the policy does without it. Critics read it, unless it is ignored."""
    ambiguity: str = ""
    """If the shape allows another reading: a sentence that says so, and how to ask for it."""
    is_grid: bool = False
    """Whether a picture is a board or the like, whose cells are neither averaged nor skipped."""
    keeps_every_pixel: bool = True
    """Whether a picture is shrunk by averaging, and the CNN's strides reach its last row and column."""
    rounds_to_float32: bool = False
    """Whether wider numbers are rounded before their mean is taken off."""
    cuts_fractions: bool = False
    """Whether a Box of whole numbers takes fractions, and cuts them off."""
    actor_only: bool = False
    """Whether the critic of PPO does without it."""


def leaf_name(leaf: Leaf) -> str:
    return ".".join(map(str, leaf.path)) or _ROOT


def choose_readings(
    space: Description,
    encoder: object = "auto",
    read_as: Mapping[str, str] = MappingProxyType({}),
    known: Mapping[str, Reading] = MappingProxyType({}),
    critic_ignores: Sequence[str] = (),
) -> tuple[Reading, ...]:
    """One reading for each leaf of the space, by the settings `encoder`, `read_as` and `critic_ignores`.

    The leaves that `known` names keep the readings that it gives them.
    """
    preferences = _preferences_by_leaf(space, read_as)
    readings = tuple(
        known.get(leaf_name(leaf)) or _choose(leaf, preference, encoder, _is_in_critic_group(space, leaf))
        for leaf, preference in zip(leaves(space), preferences, strict=True)
    )
    if encoder in ("cnn", "residual", "spatial-softmax") and not has_pictures(readings):
        readings = _with_ambiguous_pictures(space, readings, preferences, encoder)
    if encoder == "grid" and not has_pictures(readings):
        readings = _with_ambiguous_grids(space, readings, preferences)
    if all(reading.privileged for reading in readings) and readings:
        raise ConfigError(
            "read_as makes the whole observation privileged. Leave the policy something to read."
        )
    return _without_critic(space, readings, critic_ignores, known) if critic_ignores else readings


def has_pictures(readings: Sequence[Reading]) -> bool:
    return any(reading.kind == "picture" for reading in readings)


def encoder_for(readings: Sequence[Reading]) -> str:
    """What the encoder `auto` stands for, given the readings that it chose."""
    pictures = [reading for reading in readings if reading.kind == "picture"]
    if not pictures:
        return "flat"
    return "grid" if all(picture.is_grid for picture in pictures) else "cnn"


def public_space(space: Description, readings: Sequence[Reading]) -> Description:
    """The space without its privileged groups."""
    hidden = {leaf.path for leaf, reading in zip(leaves(space), readings, strict=True) if reading.privileged}

    def pruned(part: Description, path: tuple) -> Description:
        if part["kind"] not in ("Dict", "Tuple"):
            return part
        kept = {
            key: pruned(inner, (*path, key))
            for key, inner in zip(part.get("keys", range(len(part["parts"]))), part["parts"], strict=True)
            if not leaves(inner) or any(leaf.path not in hidden for leaf in leaves(inner, (*path, key)))
        }
        keys = {"keys": list(kept)} if part["kind"] == "Dict" else {}
        return {"kind": part["kind"], **keys, "parts": list(kept.values())}

    return pruned(space, ()) if hidden else space


def _without_critic(
    space: Description, readings: Sequence[Reading], keys: Sequence[str], known: Mapping[str, Reading]
) -> tuple[Reading, ...]:
    """The readings, with those under these keys of the observation left to the actor."""
    present = space.get("keys", [])
    if lacking := [key for key in keys if key not in present]:
        raise ConfigError(
            f"critic_ignores names {lacking[0]!r}, which is no key of the observation."
            f"{suggestion(lacking[0], present)} It has: {', '.join(present) or 'none'}."
        )
    marked = tuple(
        replace(reading, actor_only=True) if leaf.path[0] in keys and reading.name not in known else reading
        for leaf, reading in zip(leaves(space), readings, strict=True)
    )
    if all(reading.actor_only or reading.kind == "ignored" for reading in marked):
        raise ConfigError("critic_ignores leaves the critic nothing to read. Take a key out of it.")
    return marked


def _preferences_by_leaf(space: Description, read_as: Mapping[str, str]) -> list[str | None]:
    """What `read_as` says of each leaf. A name covers all that lies under it, and a longer name wins."""
    preferences: list[str | None] = [None] * len(leaves(space))
    for given in sorted(read_as, key=len):
        is_known = False
        for position, leaf in enumerate(leaves(space)):
            for depth in range(len(leaf.path) + 1):
                group = ".".join(map(str, leaf.path[:depth]))
                if given not in (group, f"{_ROOT}.{group}".rstrip(".")):
                    continue
                is_in_tuple = depth > 0 and not isinstance(leaf.path[depth - 1], str)
                if is_in_tuple and read_as[given] in ("privileged", "ignored"):
                    raise ConfigError(
                        f"read_as.{given} is a part of a Tuple. Only a Dict's can be {read_as[given]}."
                    )
                preferences[position] = read_as[given]
                is_known = True
        if not is_known:
            names = [leaf_name(leaf) for leaf in leaves(space)]
            raise ConfigError(
                f"read_as names {given!r}, which the observation does not have.{suggestion(given, names)} "
                f"It has: {', '.join(names)}."
            )
    return preferences


def _is_in_critic_group(space: Description, leaf: Leaf) -> bool:
    """Whether the leaf lies in a `critic` group that has other groups beside it."""
    for key in leaf.path:
        if key == CRITIC and len(space["parts"]) > 1:
            return True
        space = space["parts"][space["keys"].index(key) if "keys" in space else key]
    return False


def _choose(leaf: Leaf, preference: str | None, encoder: object, is_for_critics: bool) -> Reading:
    """One leaf's reading. `preference` is what `read_as` says of it, and wins over its shape and bounds."""
    is_choice = leaf.space["kind"] in ("Discrete", "MultiDiscrete")
    flat = Reading(leaf_name(leaf), "one-hot" if is_choice else "vector")
    if preference == "ignored":
        return replace(flat, kind=preference, privileged=True)
    if preference == "privileged" or (is_for_critics and preference is None):
        return replace(flat, privileged=True)
    if encoder not in ENCODERS:
        return replace(flat, kind="encoder")
    if preference == "one-hot" and not is_choice:
        raise ConfigError(f"read_as.{flat.name} is one-hot, but that is a {leaf.space['kind']}. Use vector.")
    if preference in ("vector", "one-hot"):
        return replace(flat, kind=preference)
    if preference is not None:
        is_grid = grids.may_be_grid(leaf) and _preferences_for_grid(leaf, preference, encoder)
        return _as_grid(leaf, preference) if is_grid else _preferred_picture(leaf, preference, encoder)
    if encoder == "flat":
        return flat
    if encoder in ("auto", "grid") and grids.is_clearly_grid(leaf):
        if encoder == "auto" and grids.layout_of(leaf.shape).is_tied:
            return replace(flat, ambiguity=f"{_tied_layout(leaf)} Until then it is flattened.")
        return _as_grid(leaf)
    reading = _by_shape_and_bounds(leaf, flat)
    return _as_grid(leaf) if encoder == "grid" and reading.kind == "picture" else reading


def _preferences_for_grid(leaf: Leaf, preference: str, encoder: object) -> bool:
    """Whether a leaf that `read_as` makes a picture gets the network for grids."""
    if encoder != "auto":
        return encoder == "grid"
    is_small = min(sides_of(leaf.shape, _planes_last(leaf, preference))) < SMALLEST_SIDE
    return is_small or grids.is_clearly_grid(leaf)


def _planes_last(leaf: Leaf, preference: str) -> bool:
    if preference == "picture":
        return grids.layout_of(leaf.shape).planes_last
    return preference == "channels-last" and len(leaf.shape) > 2


def _as_grid(leaf: Leaf, preference: str = "picture") -> Reading:
    name = leaf_name(leaf)
    grid = Reading(name, "picture", _planes_last(leaf, preference), is_grid=True)
    layout = grids.layout_of(leaf.shape)
    if preference != "picture" or layout.is_clear:
        return grid
    if layout.is_tied:
        raise ConfigError(_tied_layout(leaf))
    return replace(grid, ambiguity=_axis_ambiguity(leaf, "a grid", grid.channels_last))


def _tied_layout(leaf: Leaf) -> str:
    name = leaf_name(leaf)
    return (
        f"{name} has the shape {leaf.shape}, which does not show where a grid's planes are. "
        f"For a CNN, set read_as {name}=channels-first or {name}=channels-last."
    )


def _axis_ambiguity(leaf: Leaf, read_as: str, channels_last: bool) -> str:
    name = leaf_name(leaf)
    taken, other = ("last", "first") if channels_last else ("first", "last")
    return (
        f"{name} has the shape {leaf.shape}, which is read as {read_as} with its channels {taken}. "
        f"If that is wrong, set read_as {name}=channels-{other}, or {name}=vector."
    )


def _preferred_picture(leaf: Leaf, preference: str, encoder: object) -> Reading:
    name = leaf_name(leaf)
    if encoder == "flat":
        raise ConfigError(f"read_as.{name} is {preference}, but encoder is flat. Leave encoder out.")
    if leaf.space["kind"] not in ("Box", "MultiBinary") or not 2 <= len(leaf.shape) <= 4:
        raise ConfigError(
            f"read_as.{name} is {preference}, but that is a {leaf.space['kind']} of shape {leaf.shape}. "
            "A picture is a Box with two to four axes."
        )
    channels_last = (
        _channel_axis(leaf.shape).is_last if preference == "picture" else preference == "channels-last"
    )
    return Reading(name, "picture", channels_last and len(leaf.shape) > 2)


def _by_shape_and_bounds(leaf: Leaf, flat: Reading) -> Reading:
    """Read a leaf as a picture if it looks like one, and else as `flat`. A close call gets an `ambiguity`."""
    channels_last, axis_is_clear = _channel_axis(leaf.shape)
    if not _has_picture_shape(leaf, channels_last):
        return flat
    subject = f"{flat.name} has the shape {leaf.shape}"
    if not _has_picture_values(leaf, channels_last):
        ambiguity = f"{subject}, but not the values of an image, so it is read as a table of numbers."
        return replace(flat, ambiguity=f"{ambiguity} For a CNN, set read_as {flat.name}=picture.")
    if not axis_is_clear:
        ambiguity = _axis_ambiguity(leaf, "an image", channels_last)
        return Reading(flat.name, "picture", channels_last, ambiguity=ambiguity)
    height, width = sides_of(leaf.shape, channels_last)
    if not _holds_pixels(leaf) and height != width and min(height, width) < _CAMERA_SIDE:
        ambiguity = f"{subject}, which is read as an image. If it is a table, set read_as {flat.name}=vector."
        return Reading(flat.name, "picture", channels_last, ambiguity=ambiguity)
    return Reading(flat.name, "picture", channels_last)


def _with_ambiguous_pictures(
    space: Description, readings: Sequence[Reading], preferences: Sequence[str | None], encoder: object
) -> tuple[Reading, ...]:
    """Read whatever has a picture's shape as one, since the user asks for a CNN and nothing clearly is one."""
    chosen = tuple(
        _preferred_picture(leaf, "picture", encoder) if reading.ambiguity and preference is None else reading
        for leaf, reading, preference in zip(leaves(space), readings, preferences, strict=True)
    )
    if not has_pictures(chosen):
        raise ConfigError(
            f"encoder is {encoder}, but the observation has no image: no Box with two sides of at least "
            f"{SMALLEST_SIDE}. Leave encoder out, or for a board set it to grid."
        )
    return chosen


def _with_ambiguous_grids(
    space: Description, readings: Sequence[Reading], preferences: Sequence[str | None]
) -> tuple[Reading, ...]:
    """Read whatever has a grid's axes as one, since the user asks for grids and nothing clearly is one."""

    def could_be_grid(leaf: Leaf, reading: Reading) -> bool:
        return grids.may_be_grid(leaf) and reading.kind in ("vector", "one-hot") and not reading.privileged

    chosen = tuple(
        _as_grid(leaf) if preference is None and could_be_grid(leaf, reading) else reading
        for leaf, reading, preference in zip(leaves(space), readings, preferences, strict=True)
    )
    if not has_pictures(chosen):
        raise ConfigError(
            "encoder is grid, but the observation has no grid: no array with two to four axes. "
            "Leave encoder out, or reshape the board in a wrapper."
        )
    return chosen


class _ChannelAxis(NamedTuple):
    """Where an image's channels lie, going by its shape."""

    is_last: bool
    is_clear: bool
    """Whether the shape leaves no doubt of that."""


def _channel_axis(shape: Sequence[int]) -> _ChannelAxis:
    if len(shape) < 3:
        return _ChannelAxis(is_last=False, is_clear=True)
    first, middle, last = shape[-3:]
    if min(first, last) <= _MOST_COLOURS:
        return _ChannelAxis(is_last=last < first, is_clear=True)
    if (first == middle) != (middle == last):  # Boards are square, and may have more planes than rows.
        is_stack_of_images = min(first, last) <= _MOST_STACKED_COLOURS and middle >= _LARGE_SIDE
        return _ChannelAxis(is_last=first == middle, is_clear=is_stack_of_images)
    return _ChannelAxis(is_last=last < first, is_clear=False)


def _has_picture_shape(leaf: Leaf, channels_last: bool) -> bool:
    if leaf.space["kind"] != "Box" or not 2 <= len(leaf.shape) <= 4:
        return False
    return min(sides_of(leaf.shape, channels_last)) >= SMALLEST_SIDE


def _has_picture_values(leaf: Leaf, channels_last: bool) -> bool:
    """Whether the dtype and bounds are those of pixels, and not of a table that has the same shape."""
    height, width = sides_of(leaf.shape, channels_last)
    picture_axes = (-3, -2) if channels_last else (-2, -1)
    low, high = (np.broadcast_to(leaf.space[end], leaf.shape) for end in ("low", "high"))
    if any((bound.min(picture_axes) != bound.max(picture_axes)).any() for bound in (low, high)):
        return False  # Each of a table's columns has a range of its own.
    if _holds_pixels(leaf):
        return True
    is_large = min(height, width) >= _LARGE_SIDE
    has_floor = float(low.min()) > -UNBOUNDED
    if len(leaf.shape) == 2:
        return is_large and float(low.min()) == 0 and math.isfinite(float(high.max()))
    return has_floor or (is_large and height == width)


def _holds_pixels(leaf: Leaf) -> bool:
    return np.dtype(leaf.dtype).kind in "ub" or AS_PREPARED in leaf.space


def sides_of(shape: Sequence[int], channels_last: bool) -> tuple[int, int]:
    """A picture's height and width."""
    return (shape[-3], shape[-2]) if channels_last else (shape[-2], shape[-1])
