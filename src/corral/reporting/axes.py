"""A chart's frame, as SVG: its scales, ticks and labels."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from corral.reporting.markup import text

PIXELS_PER_INCH = 80
CHARACTER_PIXELS = 6.8
FONT = "font-family='Helvetica, Arial, sans-serif' font-size='11.5'"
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
        return cls(low, high, {place: _tick_label(place, max(-low, high)) for place in places})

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chart:
    """As text, it is a piece of HTML."""

    width: int
    height: int
    shapes: str
    """SVG elements that need no style sheet: paths of straight lines, polygons, circles and texts."""
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The colour of each name in its legend."""
    legend: str = ""
    """As the page shows it, if it does."""

    def __str__(self) -> str:
        return f"<svg viewBox='0 0 {self.width} {self.height}' role='img' {FONT}>{self.shapes}</svg>{self.legend}"


class Frame:
    def __init__(
        self, x: Scale, y: Scale, x_label: str, size: tuple[float, float], y_label: str = ""
    ) -> None:
        """`size` is in inches."""
        self._x = x
        self._y = y
        self._x_label = x_label
        self._y_label = y_label
        self._width, self._height = (round(side * PIXELS_PER_INCH) for side in size)
        self._left = round(max(40, 12 + CHARACTER_PIXELS * max(map(len, y.ticks.values()), default=0)))
        self._left += 16 * bool(y_label)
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

    def chart(self, shapes: Iterable[str]) -> Chart:
        left, right, top, bottom = self._left, self._right, self._top, self.bottom
        rows = {f"{self.down(place):.1f}": words for place, words in self._y.ticks.items()}
        columns = {f"{self.across(place):.1f}": words for place, words in self._x.ticks.items()}
        rules = [*(f"M{left},{y} {right},{y}" for y in rows), *(f"M{x},{top} {x},{bottom}" for x in columns)]
        labels = [
            *(label(left - 6, float(y) + 4, "end", words) for y, words in rows.items()),
            *(label(float(x), bottom + 16, "middle", words) for x, words in columns.items()),
            label((left + right) / 2, self._height - 6, "middle", self._x_label),
        ]
        if self._y_label:
            middle = (top + bottom) / 2
            labels.append(label(12, middle, "middle", self._y_label, f"transform='rotate(-90 12 {middle})'"))
        frame = [
            f"<path d='{''.join(rules)}' stroke='#eaeef2'/>",
            f"<path d='M{left},{top} {left},{bottom} {right},{bottom}' stroke='#8c959f' fill='none'/>",
        ]
        return Chart(width=self._width, height=self._height, shapes="".join([*frame, *labels, *shapes]))


def label(x: float, y: float, anchor: str, words: str, more: str = "") -> str:
    """`more` are attributes."""
    return f"<text x='{x:.1f}' y='{y:.1f}' text-anchor='{anchor}' fill='#424a53' {more}>{text(words)}</text>"


def _extent(arrays: Iterable[np.ndarray]) -> tuple[float, float]:
    values = np.concatenate([np.zeros(0), *arrays])
    return (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)


def _tick_label(value: float, largest: float) -> str:
    """All labels of an axis have the suffix that suits its `largest` value."""
    for size, suffix in _SUFFIXES:
        if value and max(size, 1e4) <= largest < 1e12:
            return f"{value / size:.10g}{suffix}"
    return f"{value:.10g}"
