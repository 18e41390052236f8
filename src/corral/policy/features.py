"""Turns a tree of observations into one vector of features, and leaves for an encoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.data.spaces import Description, Leaf, categories, inside, leaves
from corral.data.tensors import library_of, like, loaded_torch, torch_dtype
from corral.errors import ConfigError
from corral.policy.pictures import Picture, as_picture
from corral.policy.readings import Reading


@dataclass(frozen=True)
class OneHot:
    """Per feature: which of a leaf's choices it shows, and for which value of that choice it is 1."""

    choices: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class FlatLeaf:
    """A leaf that becomes features."""

    position: int
    leaf: Leaf
    one_hot: OneHot | None
    privileged: bool

    @property
    def width(self) -> int:
        return len(self.one_hot.values) if self.one_hot else math.prod(self.leaf.shape)

    @property
    def is_continuous(self) -> bool:
        return self.one_hot is None and self.leaf.space["kind"] != "MultiBinary"


@dataclass(frozen=True)
class RawLeaf:
    """A leaf that an encoder reads. `leaf` has the shape and dtype in which the encoder gets it."""

    position: int
    leaf: Leaf
    picture: Picture | None


class Features:
    """The flat leaves side by side: first the public ones, then those that only critics read."""

    def __init__(self, space: Description, readings: Sequence[Reading], with_privileged: bool) -> None:
        self.leaves = leaves(space)
        self.flat: list[FlatLeaf] = []
        self.raw: list[RawLeaf] = []
        for position, (leaf, reading) in enumerate(zip(self.leaves, readings, strict=True)):
            _require_fixed_size(leaf)
            if reading.kind == "ignored":
                continue
            if reading.kind == "encoder":
                self.raw.append(RawLeaf(position, leaf, None))
            elif reading.kind == "picture":
                picture = as_picture(leaf, reading)
                shrunk = leaf._replace(shape=picture.shape, dtype=picture.dtype)
                self.raw.append(RawLeaf(position, shrunk, picture))
            elif with_privileged or not reading.privileged:
                one_hot = _one_hot(leaf) if reading.kind == "one-hot" else None
                self.flat.append(FlatLeaf(position, leaf, one_hot, reading.privileged))
        self.flat.sort(key=lambda part: part.privileged)

        widths = [part.width for part in self.flat]
        self.size = sum(widths)
        self.privileged = sum(part.width for part in self.flat if part.privileged)
        """How many of the features only a critic may read."""
        self.continuous = np.repeat([part.is_continuous for part in self.flat], widths).astype(bool)
        """[F] which features are worth normalising."""
        are_wide = [not np.can_cast(part.leaf.dtype, "f4") for part in self.flat]
        self.is_wide = self.continuous & np.repeat(are_wide, widths).astype(bool)
        """[F] which of those the env gives with more digits than float32 holds."""
        is_rounded = any(reading.rounds_to_float32 for reading in readings)
        self.exact_dtype = np.dtype("f8" if self.is_wide.any() and not is_rounded else "f4")
        """What holds the features without loss, until their mean has been taken off."""
        self.raw_bytes = sum(
            math.prod(raw.leaf.shape) * np.dtype(raw.leaf.dtype).itemsize for raw in self.raw
        )
        if self.size - self.privileged + self.raw_bytes == 0:
            raise ConfigError("The observation space is empty. Give the env something to observe.")

    def encode(self, observations: Sequence[Any], dtype: Any = np.float32) -> Any:
        """Leaves [..., *shape] become a new array [..., F]. Tensors stay on their device."""
        if not self.flat:
            position = self.raw[0].position
            given = observations[position]
            batch = given.shape[: given.ndim - len(self.leaves[position].shape)]
            return like(given, np.zeros((*batch, 0), dtype))
        pieces: list[Any] = []
        for part in self.flat:
            values = observations[part.position]
            shape = part.leaf.shape
            if len(shape) != 1:
                values = values.reshape(*values.shape[: values.ndim - len(shape)], math.prod(shape))
            if part.one_hot:
                values = values[..., part.one_hot.choices] == like(values, part.one_hot.values)
            pieces.append(values)
        if not isinstance(pieces[0], np.ndarray):
            return loaded_torch().cat([piece.to(torch_dtype(dtype)) for piece in pieces], dim=-1)
        joined = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=-1, dtype=dtype)
        return joined.astype(dtype, order="C")

    def decode(self, features: Any, raw: Sequence[Any] = ()) -> list[Any]:
        """The leaves [..., *shape] that gave features [..., F], and the `raw` ones. All others are made up."""
        batch = tuple(features.shape[:-1])
        found = {leaf.position: values for leaf, values in zip(self.raw, raw, strict=False)}
        start = 0
        for part in self.flat:
            values = features[..., start : start + part.width]
            start += part.width
            found[part.position] = (_chosen(part, values) if part.one_hot else values).reshape(
                *batch, *part.leaf.shape
            )
        for position, leaf in enumerate(self.leaves):
            if position not in found:
                made_up = like(features, np.full(leaf.shape, inside(leaf), leaf.dtype))
                found[position] = library_of(features).tile(made_up, (*batch, *[1] * len(leaf.shape)))
        return [found[position] for position in range(len(self.leaves))]

    def label(self, feature: int) -> str:
        """Where a feature comes from, such as observation['arm'][3]."""
        for part in self.flat:
            if feature < part.width:
                return part.leaf.label("observation") + (f"[{feature}]" if part.leaf.shape else "")
            feature -= part.width
        raise IndexError(feature)


def _require_fixed_size(leaf: Leaf) -> None:
    if leaf.dtype != "O":
        return
    fix = "Drop or encode it with a wrapper, such as Gymnasium's FilterObservation."
    if type(leaf.space.get("space")).__name__ == "MissionSpace" or leaf.path == ("mission",):
        fix += " For MiniGrid, set wrappers to minigrid.wrappers:ImgObsWrapper."
    raise ConfigError(
        f"{leaf.label('observation')} is a {leaf.space['kind']} space, which no network here can read. {fix}"
    )


def _chosen(part: FlatLeaf, one_hot: Any) -> Any:
    """The values [..., choices] that one-hot features [..., width] show."""
    sizes, starts = categories(part.leaf)
    positions = np.concatenate([np.arange(size) for size in sizes])
    totals = (one_hot * like(one_hot, positions)).cumsum(-1)[..., like(one_hot, sizes.cumsum() - 1)]
    totals[..., 1:] = totals[..., 1:] - totals[..., :-1]
    return totals + like(one_hot, starts)


def _one_hot(leaf: Leaf) -> OneHot:
    sizes, starts = categories(leaf)
    values = [start + np.arange(size) for size, start in zip(sizes, starts, strict=True)]
    return OneHot(choices=np.repeat(np.arange(len(sizes)), sizes), values=np.concatenate(values))
