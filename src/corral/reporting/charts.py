"""Charts, as SVG."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from corral.reporting.axes import CHARACTER_PIXELS, PIXELS_PER_INCH, Chart, Frame, Scale
from corral.reporting.markup import text
from corral.reporting.statistics import Estimate

Curve = tuple[np.ndarray, np.ndarray]

MOST_POINTS = 300
SMALL, HALF, WIDE = (4.6, 2.7), (7.0, 3.6), (14.2, 4.4)
"""Sizes in inches, for three, two or one chart in a row."""
PANEL = (4.6, 3.0)
"""For one task of a study. Its labels can still be read in a paper's column."""
_COLOURS = (
    *("#1f6fc0", "#e8710a", "#1e9150", "#c9303c", "#8657c4"),
    *("#8c5a3c", "#d957a8", "#5f6b76", "#a3a000", "#10a4b8"),
    *("#14213d", "#7fcf5a"),
)
COLOUR_COUNT = len(_COLOURS)
_INCIDENT = "crimson"


class Band(NamedTuple):
    """A statistic over seeds, and its interval, at each of `x`."""

    x: np.ndarray
    estimate: Estimate


def line_chart(
    groups: Mapping[str, Sequence[Curve]],
    x_label: str = "steps per member",
    marks: Sequence[float] = (),
    size: tuple[float, float] = SMALL,
    legend: bool = False,
    bands: Mapping[str, Band] | None = None,
    y_label: str = "",
) -> Chart:
    """Each group has one colour. One that has a band has its curves faintly behind it.

    `marks` are incidents, drawn as ticks on the axis.
    """
    bands = bands or {}
    groups = {name: [thinned(curve) for curve in curves] for name, curves in groups.items()}
    drawn = [curve for curves in groups.values() for curve in curves]
    drawn += [(band.x, edge) for band in bands.values() for edge in band.estimate]
    x = _along([*(x for x, _ in drawn), np.array(marks)], size)
    frame = Frame(x, Scale.around([y for _, y in drawn], round(size[1] * 2)), x_label, size, y_label)

    colours = {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(groups)}
    shapes = []
    for name, curves in groups.items():
        width, opacity = (0.8, 0.3) if name in bands else (1.5, 1) if len(curves) == 1 else (1, 0.55)
        shapes += [_line(frame, curve, colours[name], width, opacity, name) for curve in curves]
    shapes += [_band(frame, band, colours[name], name) for name, band in bands.items()]
    keys = {name: colour for name, colour in colours.items() if groups[name] or name in bands}
    note = ""
    if len(groups) > COLOUR_COUNT:
        keys = {}
        note = "<span>Colours repeat. Point at a line for its name.</span>"
    if len(marks):
        ticks = "".join(
            f"M{place},{frame.bottom} {place},{frame.bottom - 9}"
            for place in np.unique(frame.across(np.array(marks)).round())
        )
        shapes.append(f"<path d='{ticks}' stroke='{_INCIDENT}'/>")
        keys["incident"] = _INCIDENT
    chart = dataclasses.replace(frame.chart(shapes), legend=_legend(keys, note) * legend)
    return dataclasses.replace(chart, keys=keys) if len(keys) > 1 or legend else chart


def interval_chart(
    names: Sequence[str],
    estimates: Mapping[str, Estimate],
    x_label: str,
    samples: Mapping[str, np.ndarray] = {},
) -> Chart:
    """A lane for each name: a dot for its estimate, on a line for the interval, with its samples faintly below."""
    room = CHARACTER_PIXELS * max(map(len, names)) / PIXELS_PER_INCH
    size = (max(PANEL[0], room + 2.5), 0.7 + 0.35 * len(names))
    values = np.concatenate([np.zeros(0), *estimates.values(), *samples.values()])
    frame = Frame(Scale.around([values[np.isfinite(values)]], 5), Scale.of_lanes(names), x_label, size)

    def along(lane: float, x: ArrayLike) -> Curve:
        known = np.extract(np.isfinite(x), x)
        return known, np.full(len(known), lane)

    shapes = []
    for lane, name in enumerate(names):
        colour = _COLOURS[lane % COLOUR_COUNT]
        value, *ends = map(float, estimates.get(name, np.full(3, np.nan)))
        shapes.append(_dots(frame, along(lane + 0.28, samples.get(name, [])), colour, 0.3))
        shapes += [_line(frame, along(lane, ends), colour, 2.2), _dots(frame, along(lane, [value]), colour)]
    return frame.chart(shapes)


def path_chart(
    paths: Sequence[Curve],
    winner: Curve,
    links: Sequence[Curve] = (),
    lanes: Sequence[str] = (),
    scale: str = "linear",
    size: tuple[float, float] = SMALL,
) -> Chart:
    """Grey `paths` behind the `winner`'s. Each of `links` ends in a dot, and `lanes` name the values 0, 1, ..."""
    curves = [*paths, *links, winner]
    y_scale = Scale.logarithmic if scale == "log" else Scale.around
    y = Scale.of_lanes(lanes) if lanes else y_scale([y for _, y in curves], round(size[1] * 2))
    frame = Frame(_along([x for x, _ in curves], size), y, "steps per member", size)
    return frame.chart(
        [
            *(_line(frame, path, "#b4bcc4", 1) for path in paths),
            *(_line(frame, link, _COLOURS[0], 1) for link in links),
            *(_dots(frame, (x[-1:], y[-1:]), _COLOURS[0]) for x, y in links),
            _line(frame, winner, _COLOURS[1], 2.6),
        ]
    )


def thinned(curve: Curve) -> Curve:
    """Means over equal stretches, so that a page's size does not grow with a run's length."""
    if len(curve[0]) <= MOST_POINTS:
        return curve
    starts = np.linspace(0, len(curve[0]), MOST_POINTS, endpoint=False).astype(int)
    counts = np.diff(starts, append=len(curve[0]))
    return np.add.reduceat(curve[0], starts) / counts, np.add.reduceat(curve[1], starts) / counts


def _along(arrays: Sequence[np.ndarray], size: tuple[float, float]) -> Scale:
    """Steps and time begin at 0."""
    values = np.concatenate([[0], *arrays])
    return Scale.around([values if values.any() else np.array([0, 1])], round(2 + size[0] * 0.8), margin=0)


def _line(frame: Frame, curve: Curve, colour: str, width: float, opacity: float = 1, name: str = "") -> str:
    if len(curve[0]) < 2:
        return _dots(frame, curve, colour, opacity)
    style = (
        f"stroke='{colour}' stroke-width='{width}' opacity='{opacity}' fill='none' stroke-linejoin='round'"
    )
    title = f"<title>{text(name)}</title>" * bool(name)
    return f"<path d='M{frame.points(*curve)}' {style}>{title}</path>"


def _dots(frame: Frame, curve: Curve, colour: str, opacity: float = 1) -> str:
    places = zip(frame.across(curve[0]), frame.down(curve[1]), strict=True)
    return "".join(
        f"<circle cx='{x:.1f}' cy='{y:.1f}' r='3' fill='{colour}' opacity='{opacity}'/>" for x, y in places
    )


def _band(frame: Frame, band: Band, colour: str, name: str) -> str:
    value, low, high = band.estimate
    outline = frame.points(np.append(band.x, band.x[::-1]), np.append(low, high[::-1]))
    edge = f"stroke='{colour}' stroke-width='8'" * (len(band.x) == 1)  # It would have no width.
    area = f"<polygon class='band' points='{outline}' fill='{colour}' opacity='0.2' {edge}/>"
    return area + _line(frame, (band.x, value), colour, 2.2, name=name)


def _legend(keys: Mapping[str, str], note: str) -> str:
    entries = (
        f"<span><i style='background: {colour}'></i>{text(name)}</span>" for name, colour in keys.items()
    )
    return f"<p class='legend'>{note}{''.join(entries)}</p>"
