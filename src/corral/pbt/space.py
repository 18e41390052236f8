"""Spreads members over a search space, and moves them in it. Each range is mapped onto [0, 1] by its scale."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from corral.config.search import Range, Space

MUTATION_RATE = 0.5
STEP = (0.05, 0.25)
"""The shortest and the longest mutation, as shares of a range."""

_Warp = Callable[[float], float]
_WARPS: dict[str, tuple[_Warp, _Warp]] = {
    "linear": (float, float),
    "log": (math.log, math.exp),
    "one-minus-log": (lambda value: -math.log1p(-value), lambda warped: -math.expm1(-warped)),
}


def latin_hypercube(space: Space, members: int, generator: np.random.Generator) -> dict[str, list[float]]:
    """Each member's first settings: each range is cut into `members` equal parts, and each part gets one member."""
    return {
        name: [
            _value(bounds, (part + generator.random()) / members) for part in generator.permutation(members)
        ]
        for name, bounds in space.items()
    }


def mutate(space: Space, settings: Mapping[str, float], generator: np.random.Generator) -> dict[str, float]:
    """The space's settings, of which at least one has moved. All are in range, even if they were not before."""
    moves = generator.random(len(space)) < MUTATION_RATE
    if not moves.any():
        moves[generator.integers(len(space))] = True
    mutated = {}
    for (name, bounds), moved in zip(space.items(), moves, strict=True):
        place = _place(bounds, settings[name])
        if moved:
            to_neighbour = 1 / _count(bounds) if _count(bounds) else 0
            step = max(generator.uniform(*STEP), to_neighbour) * generator.choice([-1, 1])
            mutated[name] = _value(bounds, place + step if 0 <= place + step <= 1 else place - step)
        else:
            mutated[name] = _value(bounds, place) if _count(bounds) else _clipped(bounds, settings[name])
    return mutated


def _count(bounds: Range) -> int:
    """How many values the range has, or 0 if it is continuous."""
    if bounds["scale"] == "integer":
        return int(bounds["high"] - bounds["low"]) + 1
    return len(bounds.get("choices", ()))


def _clipped(bounds: Range, value: float) -> float:
    return float(min(max(value, bounds["low"]), bounds["high"]))


def _place(bounds: Range, value: float) -> float:
    """Where in [0, 1] a value lies. In a discrete range, it has the middle of its part."""
    if bounds["scale"] == "choice":
        return (int(np.abs(np.subtract(bounds["choices"], value)).argmin()) + 0.5) / _count(bounds)
    if bounds["scale"] == "integer":
        return (round(_clipped(bounds, value)) - bounds["low"] + 0.5) / _count(bounds)
    warp, _ = _WARPS[bounds["scale"]]
    low, here, high = map(warp, (bounds["low"], _clipped(bounds, value), bounds["high"]))
    return (here - low) / (high - low)


def _value(bounds: Range, place: float) -> float:
    """The value at a place in [0, 1]."""
    if count := _count(bounds):
        index = min(max(int(place * count), 0), count - 1)
        return float(bounds["choices"][index] if "choices" in bounds else bounds["low"] + index)
    warp, unwarp = _WARPS[bounds["scale"]]
    low, high = warp(bounds["low"]), warp(bounds["high"])
    return _clipped(bounds, unwarp(low + place * (high - low)))
