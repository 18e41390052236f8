"""A figure as a file of its own, with its title and its legend: SVG, or PDF for LaTeX."""

import io
import textwrap
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np

from corral.reporting.axes import CHARACTER_PIXELS, FONT, PIXELS_PER_INCH, label
from corral.reporting.page import Figure

_LINE_PIXELS = 16
_KEY_PIXELS = 24
_POINTS_PER_PIXEL = 72 / PIXELS_PER_INCH
_ALIGNMENTS = {"start": "left", "middle": "center", "end": "right"}


def as_svg(figure: Figure) -> str:
    chart = figure.chart
    room = int((chart.width - 2 * _KEY_PIXELS) / CHARACTER_PIXELS)
    title = textwrap.wrap(figure.caption, room)
    above = len(title) * _LINE_PIXELS + 4
    shapes = [
        label(chart.width / 2, (line + 1) * _LINE_PIXELS - above, "middle", words, "font-weight='bold'")
        for line, words in enumerate(title)
    ]
    x, y = chart.width, chart.height - 4
    for name, colour in chart.keys.items():
        lines = textwrap.wrap(name, room) or [""]
        width = _KEY_PIXELS + round(CHARACTER_PIXELS * max(map(len, lines))) + 14
        if x + width > chart.width or len(lines) > 1:
            x, y = _KEY_PIXELS, y + _LINE_PIXELS
        shapes.append(f"<path d='M{x},{y - 4} {x + 18},{y - 4}' stroke='{colour}' stroke-width='3'/>")
        shapes += [
            label(x + _KEY_PIXELS, y + line * _LINE_PIXELS, "start", one) for line, one in enumerate(lines)
        ]
        x, y = x + width, y + (len(lines) - 1) * _LINE_PIXELS
    height = above + y + 8
    return (
        f"<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 {-above} {chart.width} {height}' {FONT} "
        f"width='{chart.width / PIXELS_PER_INCH:g}in' height='{height / PIXELS_PER_INCH:g}in'>"
        f"{chart.shapes}{''.join(shapes)}</svg>\n"
    )


def as_pdf(figure: Figure) -> bytes:
    """The same shapes through matplotlib, which embeds the font as publishers ask."""
    import matplotlib.figure
    import matplotlib.style

    svg = ElementTree.fromstring(as_svg(figure).encode(errors="replace"))
    left, top, width, height = map(float, svg.attrib["viewBox"].split())
    stream = io.BytesIO()
    with matplotlib.style.context(["default", {"pdf.fonttype": 42, "text.parse_math": False}]):
        sheet = matplotlib.figure.Figure((width / PIXELS_PER_INCH, height / PIXELS_PER_INCH))
        axes = sheet.add_axes((0, 0, 1, 1), xlim=(left, left + width), ylim=(top + height, top))
        axes.set_axis_off()
        for shape in svg:
            _draw(axes, shape)
        sheet.savefig(stream, format="pdf", metadata={"CreationDate": None})
    return stream.getvalue()


def _draw(axes: Any, shape: ElementTree.Element) -> None:
    kind, of = shape.tag.rpartition("}")[2], shape.attrib
    style = {"alpha": float(of.get("opacity", 1)), "zorder": 1}
    line_width = float(of.get("stroke-width", 1)) * _POINTS_PER_PIXEL
    if kind == "path":
        for x, y in _runs_of_points(of["d"]):
            axes.plot(x, y, color=of["stroke"], linewidth=line_width, solid_capstyle="butt", **style)
    elif kind == "polygon":
        (corners,) = _runs_of_points(of["points"])
        axes.fill(*corners, color=of["fill"], linewidth=line_width * ("stroke" in of), **style)
    elif kind == "circle":
        size = 2 * float(of["r"]) * _POINTS_PER_PIXEL
        axes.plot(float(of["cx"]), float(of["cy"]), "o", color=of["fill"], markersize=size, mew=0, **style)
    else:
        axes.text(
            float(of["x"]),
            float(of["y"]),
            shape.text or "",
            color=of["fill"],
            fontsize=9,
            fontweight=of.get("font-weight"),
            horizontalalignment=_ALIGNMENTS[of["text-anchor"]],
            rotation=90 * ("transform" in of),
            rotation_mode="anchor",
        )


def _runs_of_points(text: str) -> Iterator[np.ndarray]:
    """[2, points] for each part of a path."""
    for part in filter(None, text.split("M")):
        yield np.array(part.replace(",", " ").split(), float).reshape(-1, 2).T
