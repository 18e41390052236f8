"""Line charts of metrics, as SVG text."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

Curve = tuple[np.ndarray, np.ndarray]

_MOST_POINTS = 300
_MOST_LABELS = 10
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
        stream = io.StringIO()
        figure.savefig(stream, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return stream.getvalue()[stream.getvalue().index("<svg") :]


def _thinned(curve: Curve) -> Curve:
    """Means over equal stretches, so that a page's size does not grow with a run's length."""
    starts = np.unique(np.linspace(0, len(curve[0]), _MOST_POINTS, endpoint=False).astype(int))
    counts = np.diff(starts, append=len(curve[0]))
    return np.add.reduceat(curve[0], starts) / counts, np.add.reduceat(curve[1], starts) / counts
