"""The inputs of an exported policy, and the batches of them on which it is traced and checked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from corral.data.masks import KEY, MaskForm
from corral.data.spaces import UNBOUNDED, Leaf, categories, leaves
from corral.policy.spec import PolicySpec

Seen = Mapping[int, np.ndarray]
"""Observations from training: some or all of the leaves [rows, *shape] and any mask, by their positions."""

PROBABILITIES = "probabilities"
_SMALL_SIZES = (1, 1, 1, 1, 2, 7)
_USUAL_ROWS = 64
_MOST_ROWS = 4097
_FEWEST_ROWS = 9
_MOST_BYTES = 1 << 20
_REACHES = (1.0, 255.0, math.inf)
"""How far from zero, or from the bound nearest to it, made-up values go."""
_OPEN_REACH = 5e4
"""Stands for a bound where there is none. Every type of float holds it."""


class Inputs(NamedTuple):
    """One batch."""

    arrays: list[np.ndarray]
    """The public leaves, and any mask that is an input of its own."""
    is_real: bool

    @property
    def rows(self) -> int:
        return len(self.arrays[0])

    def taken(self, rows: np.ndarray) -> "Inputs":
        """These rows. Past the last comes the first again."""
        return Inputs([array[rows % self.rows] for array in self.arrays], self.is_real)


def mask_leaves(spec: PolicySpec) -> list[int]:
    """Which of the public leaves make up the mask that the policy goes by."""
    public = leaves(spec.public_space) if spec.masked else []
    return [index for index, leaf in enumerate(public) if leaf.path[:1] == (KEY,)]


def takes_mask(spec: PolicySpec) -> bool:
    """Whether the mask is an input of its own."""
    return spec.masked and not mask_leaves(spec)


def about_memory(spec: PolicySpec) -> str:
    width = spec.memory_width
    return f"Its memory has the shape [batch, {width}]. Pass zeros at an episode's start." if width else ""


def names_of(root: str, tree_leaves: Sequence[Leaf]) -> list[str]:
    """Such as `observation.arm.0`."""
    return [".".join([root, *map(str, leaf.path)]) for leaf in tree_leaves]


def example(spec: PolicySpec, seen: Seen, rows: int = 3) -> list[np.ndarray]:
    """All inputs for a small batch at an episode's start."""
    inputs = next(_pools(spec, seen, _FEWEST_ROWS, np.random.default_rng(0))).taken(np.arange(rows))
    memory = [np.zeros((rows, spec.memory_width), np.float32)] if spec.memory_width else []
    return [*inputs.arrays, *memory]


def checked_batches(spec: PolicySpec, seen: Seen) -> Iterator[Inputs]:
    """Batches of several sizes: first of what the run saw, and then from all over the observation space."""
    generator = np.random.default_rng(1)
    row_bytes = sum(
        math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in leaves(spec.public_space)
    )
    most = int(np.clip(_MOST_BYTES // row_bytes, _FEWEST_ROWS, _MOST_ROWS))
    for number, pool in enumerate(_pools(spec, seen, min(_USUAL_ROWS, most), generator)):
        yield pool
        for size in _SMALL_SIZES:
            yield pool.taken(generator.integers(pool.rows, size=size))
        if number == 0:
            yield pool.taken(np.arange(most))


def _pools(spec: PolicySpec, seen: Seen, rows: int, generator: np.random.Generator) -> Iterator[Inputs]:
    if seen and (real := _real(spec, seen, generator)).rows:
        yield real
    for reach in _REACHES:
        yield Inputs(_made_up(spec, rows, reach, generator), is_real=False)
    yield Inputs(_made_up(spec, rows, math.inf, generator, on_bounds=True), is_real=False)


def _real(spec: PolicySpec, seen: Seen, generator: np.random.Generator) -> Inputs:
    """The rows in which there was something to choose. What the sample lacks is made up."""
    positions = [position for position, reading in enumerate(spec.readings) if not reading.privileged]
    if takes_mask(spec):
        positions.append(spec.mask_position)
    rows = len(next(iter(seen.values())))
    made_up = _made_up(spec, rows, math.inf, generator)
    arrays = [seen.get(position, other) for position, other in zip(positions, made_up, strict=True)]
    if spec.masked and spec.mask_position in seen:
        has_legal = MaskForm(spec.action_space).has_legal(seen[spec.mask_position])
        arrays = [array[has_legal] for array in arrays]
    return Inputs(arrays, is_real=True)


def _made_up(
    spec: PolicySpec, rows: int, reach: float, generator: np.random.Generator, on_bounds: bool = False
) -> list[np.ndarray]:
    arrays = []
    for leaf in leaves(spec.public_space):
        shares = generator.random((rows, *leaf.shape))
        if on_bounds:
            shares = shares.round()
            shares[0], shares[1] = 0, 1
        arrays.append(within_range(leaf, shares, reach))
    if not spec.masked:
        return arrays
    scores = [generator.random((rows, size)) for size in spec.actions().categories]
    mask = np.concatenate([own >= own.mean(axis=1, keepdims=True) for own in scores], axis=1)
    if takes_mask(spec):
        return [*arrays, mask]
    for index in mask_leaves(spec):
        own, mask = np.split(mask, [arrays[index][0].size], axis=1)
        arrays[index][:] = own.reshape(arrays[index].shape)
    return arrays


def within_range(leaf: Leaf, shares: np.ndarray, reach: float) -> np.ndarray:
    """Values that lie these `shares` of the way through a leaf's range. float32 holds them exactly."""
    if leaf.space["kind"] == "Box":
        low, high = (leaf.space[end].astype(float) for end in ("low", "high"))
        centre = np.clip(0, low, high)
        far = min(reach, _OPEN_REACH)
        low = np.maximum(low, centre - np.where(low > -UNBOUNDED, reach, far))
        high = np.minimum(high, centre + np.where(high < UNBOUNDED, reach, far))
    else:
        sizes, low = (own.reshape(leaf.shape) for own in categories(leaf))
        high = low + sizes - 1
    if np.dtype(leaf.dtype).kind == "f":
        values = low + shares * (high - low)
    else:
        values = np.minimum(np.floor(low + shares * (high - low + 1)), high)
    return values.astype(np.float32).astype(leaf.dtype)
