"""Charts, as SVG text."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

Curve = tuple[np.ndarray, np.ndarray]

_MOST_POINTS = 300
_MOST_LABELS = 10
_MOST_LANE_LABELS = 32
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A "$" in a name is only a dollar sign.
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def line_chart(
    groups: Mapping[str, Sequence[Curve]],
    x_label: str = "steps per member",
    marks: Sequence[float] = (),
    size: tuple[float, float] = (4.6, 2.7),
    legend: bool = False,
) -> str:
    """Each group has one colour. `marks` are incidents, drawn as ticks on the axis."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(size, layout="constrained")
        axes, handles, names = figure.subplots(), [], []
        for index, (name, curves) in enumerate(groups.items()):
            style: dict[str, Any] = {
                "color": f"C{index}",
                "linewidth": 1.2,
                "alpha": 1 if len(curves) == 1 else 0.6,
            }
            lines = [
                axes.plot(*_thinned(curve), marker="o" * (len(curve[0]) < 3), **style)[0] for curve in curves
            ]
            if lines and len(groups) <= _MOST_LABELS:
                handles.append(lines[0])
                names.append(name)
        if len(marks):
            span = {
                "transform": axes.get_xaxis_transform(),
                "color": "crimson",
                "linewidth": 1,
            }
            handles.append(axes.vlines(marks, 0, 0.05, **span))  # type: ignore[arg-type]
            names.append("incident")
        axes.set_xlabel(x_label)
        if axes.get_xlim()[1] >= 1000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if legend and handles:
            figure.legend(
                handles,
                names,
                loc="outside lower center",
                ncols=min(len(names), 5 if max(map(len, names)) < 20 else 2),
                frameon=False,
            )
        return _svg(figure)


def path_chart(
    paths: Sequence[Curve],
    winner: Curve,
    links: Sequence[Curve] = (),
    lanes: Sequence[str] = (),
    scale: str = "linear",
    size: tuple[float, float] = (4.6, 2.7),
) -> str:
    """Grey `paths` behind the `winner`'s. Each of `links` ends in a dot, and `lanes` name the values 0, 1, ..."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(size, layout="constrained")
        axes = figure.subplots()
        for curves, colour in ((paths, "0.72"), (links, "C0")):
            axes.add_collection(
                LineCollection([np.column_stack(one) for one in curves], color=colour, lw=0.9)
            )
        axes.plot([x[-1] for x, _ in links], [y[-1] for _, y in links], "o", color="C0", markersize=3.5)
        axes.plot(*winner, color="C1", linewidth=2.4)
        axes.set(xlabel="steps per member", yscale=scale)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if scale == "log":  # The usual labels are typeset as maths.
            axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        if lanes:
            every = -(-len(lanes) // _MOST_LANE_LABELS)
            axes.set_yticks(range(0, len(lanes), every), lanes[::every])
            axes.set_ylim(len(lanes) - 0.5, -0.5)
        return _svg(figure)


def _svg(figure: Figure) -> str:
    stream = io.StringIO()
    figure.savefig(stream, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return stream.getvalue()[stream.getvalue().index("<svg") :]


def _thinned(curve: Curve) -> Curve:
    """Means over equal stretches, so that a page's size does not grow with a run's length."""
    starts = np.unique(np.linspace(0, len(curve[0]), _MOST_POINTS, endpoint=False).astype(int))
    counts = np.diff(starts, append=len(curve[0]))
    return np.add.reduceat(curve[0], starts) / counts, np.add.reduceat(curve[1], starts) / counts
