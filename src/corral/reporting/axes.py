"""A chart's frame, as SVG: its scales, ticks and labels."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from corral.reporting.page import text

_PIXELS_PER_INCH = 80
_CHARACTER_PIXELS = 6.6
_MOST_LANE_LABELS = 32
_SUFFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


class Scale(NamedTuple):
    """The values that an axis spans, from its start to its end, and its labelled ticks."""

    start: float
    end: float
    ticks: dict[float, str]
    is_log: bool = False

    @classmethod
    def around(cls, arrays: Iterable[np.ndarray], most_ticks: int, margin: float = 0.04) -> Self:
        low, high = _extent(arrays)
        if high - low <= max(1e-9 * abs(high), 1e-200):
            room = 0.1 * abs(high) if abs(high) > 1e-200 else 1
            low, high = low - room, high + room
        low, high = low - margin * (high - low), high + margin * (high - low)
        unit = 10.0 ** math.floor(math.log10((high - low) / most_ticks))
        step = next(
            unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= most_ticks
        )
        places = [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return cls(low, high, {place: _label(place, max(-low, high)) for place in places})

    @classmethod
    def logarithmic(cls, arrays: Sequence[np.ndarray], most_ticks: int) -> Self:
        """A linear one, if a value is not positive, or all lie within a factor of five."""
        low, high = _extent(arrays)
        if low <= 0 or high < 5 * low:
            return cls.around(arrays, most_ticks)
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        factors = (1, 2, 5) if high < 100 * low else (1,)
        places = [factor * 10.0**power for power in powers for factor in factors]
        low, high = low / 1.15, high * 1.15
        inside = [place for place in places if low <= place <= high]
        return cls(low, high, {one: f"{one:g}" for one in inside[:: len(inside) // 9 + 1]}, is_log=True)

    @classmethod
    def of_lanes(cls, names: Sequence[str]) -> Self:
        """The values 0, 1, ... from the top down."""
        every = math.ceil(len(names) / _MOST_LANE_LABELS)
        return cls(len(names) - 0.5, -0.5, {lane: names[lane] for lane in range(0, len(names), every)})

    def share(self, values: np.ndarray | float) -> np.ndarray:
        """How far along the axis the values lie, from 0 to 1."""
        if self.is_log:
            return np.log(np.divide(values, self.start)) / math.log(self.end / self.start)
        return np.subtract(values, self.start) / (self.end - self.start)


class Frame:
    def __init__(self, x: Scale, y: Scale, x_label: str, size: tuple[float, float]) -> None:
        """`size` is in inches."""
        self._x = x
        self._y = y
        self._x_label = x_label
        self._width, self._height = (round(side * _PIXELS_PER_INCH) for side in size)
        self._left = round(max(40, 12 + _CHARACTER_PIXELS * max(map(len, y.ticks.values()), default=0)))
        self._right = self._width - 16
        self._top = 8
        self.bottom = self._height - 38

    def across(self, values: np.ndarray | float) -> np.ndarray:
        return self._left + self._x.share(values) * (self._right - self._left)

    def down(self, values: np.ndarray | float) -> np.ndarray:
        return self.bottom - self._y.share(values) * (self.bottom - self._top)

    def points(self, x: np.ndarray, y: np.ndarray) -> str:
        """As a path lists them."""
        pixels = np.column_stack([self.across(x), self.down(y)]).ravel().tolist()
        return " ".join(["%.1f,%.1f"] * len(x)) % tuple(pixels)

    def svg(self, shapes: Iterable[str]) -> str:
        lines = [f"M{self._left},{self.down(place):.1f}H{self._right}" for place in self._y.ticks]
        lines += [f"M{self.across(place):.1f},{self._top}V{self.bottom}" for place in self._x.ticks]
        labels = [
            *(
                _text(self._left - 6, self.down(place) + 4, "end", one)
                for place, one in self._y.ticks.items()
            ),
            *(
                _text(self.across(place), self.bottom + 16, "middle", one)
                for place, one in self._x.ticks.items()
            ),
            _text((self._left + self._right) / 2, self._height - 6, "middle", self._x_label),
        ]
        return (
            f"<svg viewBox='0 0 {self._width} {self._height}' role='img'>"
            f"<path class='rules' d='{''.join(lines)}'/>"
            f"<path class='axis' d='M{self._left},{self._top}V{self.bottom}H{self._right}'/>"
            f"{''.join(labels)}{''.join(shapes)}</svg>"
        )


def _text(x: np.ndarray | float, y: np.ndarray | float, anchor: str, words: str) -> str:
    return f"<text x='{x:.1f}' y='{y:.1f}' text-anchor='{anchor}'>{text(words)}</text>"


def _extent(arrays: Iterable[np.ndarray]) -> tuple[float, float]:
    values = np.concatenate([np.zeros(0), *arrays])
    return (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)


def _label(value: float, largest: float) -> str:
    """All labels of an axis have the suffix that suits its `largest` value."""
    for size, suffix in _SUFFIXES:
        if value and max(size, 1e4) <= largest < 1e12:
            return f"{value / size:.10g}{suffix}"
    return f"{value:.10g}"
