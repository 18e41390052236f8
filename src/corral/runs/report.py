"""One self-contained HTML page about some runs. It has no scripts, and loads nothing."""

import collections
import html
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from corral import storage
from corral.config.files import read_settings
from corral.pool.incident import Incident, printable
from corral.runs.charts import Curve, line_chart
from corral.runs.folder import RunFolder

_MOST_MEMBERS = 32
_MOST_INCIDENTS = 50
_TIMINGS = ("steps_per_s", "simulation_share", "learning_share")
_NOT_CHARTED = {"step", "member", "time", "episodes", "transitions", "return_mean", *_TIMINGS}
_HEAD = """<!DOCTYPE html><html lang="en"><head><meta charset="utf-8"><title>Corral report</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">"""
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; max-width: 1150px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.6em; border-bottom: 1px solid #d8dee4 } figure { margin: 0 } svg { width: 100%; height: auto }
figcaption { font-weight: 600; font-size: 14px } table { border-collapse: collapse; margin: .5em 0 }
th, td { text-align: left; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #eaeef2; overflow-wrap: anywhere }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(330px, 1fr)); gap: 1em }
pre { background: #f6f8fa; padding: .8em; overflow-x: auto; font-size: 13px } summary { cursor: pointer }
"""


class _Log:
    """What one run has logged so far."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder, self.name = folder, name
        self.settings = read_settings(folder.path / "config.toml")
        self.events = list(storage.read_lines(folder.path / "events.jsonl"))
        points: dict[str, dict[int, list]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for row in storage.read_lines(folder.path / "metrics.jsonl"):
            for key, value in row.items():
                points[key][row["member"]] += (row["step"], value)
        self.curves: dict[str, dict[int, Curve]] = {
            key: {member: (np.array(pairs[::2]), np.array(pairs[1::2])) for member, pairs in own.items()}
            for key, own in points.items()
        }
        finals = {member: curve[1][-1] for member, curve in self.curves.get("return_mean", {}).items()}
        ranked = sorted(self.curves.get("step", {}), key=lambda member: -finals.get(member, -np.inf))
        self.members = sorted(ranked[:_MOST_MEMBERS])
        self.best = f"{finals[ranked[0]]:,.2f} (member {ranked[0]})" if finals else "none yet"
        self.incidents = [event for event in self.events if event["event"] == "incident"]

    def summary(self) -> list[Any]:
        step = max((curve[0][-1] for curve in self.curves.get("step", {}).values()), default=0)
        speeds = [np.median(self.curves[key][0][1]) if key in self.curves else 0 for key in _TIMINGS]
        known = [self.settings.get(key, "given from Python") for key in ("env", "algo", "population")]
        progress = f"{step:,} of {self.settings['steps']:,}"
        return [
            self.name,
            *known,
            progress,
            self.best,
            f"{speeds[0]:,.0f}",
            f"{speeds[1]:.0%} / {speeds[2]:.0%}",
            len(self.incidents),
        ]


def render(folders: Sequence[RunFolder]) -> str:
    root = os.path.commonpath([folder.path.parent for folder in folders])
    logs = [_Log(folder, printable(os.path.relpath(folder.path, root))) for folder in folders]
    header = [
        "Run",
        "Env",
        "Algorithm",
        "Members",
        "Steps",
        "Best return",
        "Steps/s",
        "Simulation / learning",
        "Incidents",
    ]
    marks = [event["step"] for log in logs for event in log.incidents]
    returns = line_chart(_groups(logs, "return_mean"), marks=marks, size=(11, 4), legend=True)
    others = dict.fromkeys(key for log in logs for key in log.curves if key not in _NOT_CHARTED)
    crowded = any(len(log.members) < log.settings["population"] for log in logs if log.members)
    body = [
        "<h1>Corral report</h1>",
        _table(header, [log.summary() for log in logs]),
        "<h2>Learning</h2>",
        f"<p>Of each run, the best {_MOST_MEMBERS} members are drawn.</p>" * crowded,
        _figure("Mean return of the last 32 training episodes", returns),
        _grid(_figure(key, line_chart(_groups(logs, key))) for key in others),
        "<h2>Speed</h2>",
        _grid(_speed_figures(logs)),
        *(part for log in logs for part in _details(log)),
    ]
    return f"{_HEAD}<style>{_STYLE}</style></head><body>{''.join(body)}</body></html>"


def _groups(logs: Sequence[_Log], key: str) -> dict[str, list[Curve]]:
    """One colour per member for a single run, and one per run for several."""
    shown = {log.name: {m: c for m, c in log.curves.get(key, {}).items() if m in log.members} for log in logs}
    if len(logs) > 1:
        return {name: list(curves.values()) for name, curves in shown.items()}
    return {f"member {m}": [c for own, c in shown[logs[0].name].items() if own == m] for m in logs[0].members}


def _speed_figures(logs: Sequence[_Log]) -> Iterable[str]:
    def over_time(log: _Log, key: str) -> list[Curve]:
        return (
            [((log.curves["time"][0][1] - log.events[0]["time"]) / 60, log.curves[key][0][1])]
            if key in log.curves
            else []
        )

    marks = [(event["time"] - log.events[0]["time"]) / 60 for log in logs for event in log.incidents]
    titles = (
        "Steps per second, all members",
        "Share of time waiting for simulators",
        "Share of time learning",
    )
    for key, title in zip(_TIMINGS, titles, strict=True):
        yield _figure(
            title,
            line_chart({log.name: over_time(log, key) for log in logs}, "minutes since the start", marks),
        )


def _details(log: _Log) -> Iterable[str]:
    yield f"<h2>{_text(log.name)}</h2><h3>Placement</h3>"
    for start in [event for event in log.events if "workers" in event][-1:]:
        yield f"<p>Learning runs on the {_text(start['engine'])} engine, on {_text(start['device'])}.</p>"
        rows = [[index, _assignments(placement)] for index, placement in enumerate(start["workers"])]
        yield _table(["Worker", "Placement"], rows)
    yield f"<h3>Incidents</h3>{'' if log.incidents else '<p>None.</p>'}"
    if len(log.incidents) > _MOST_INCIDENTS:
        yield f"<p>These are the last {_MOST_INCIDENTS}. The run's incidents folder has all.</p>"
    for event in log.incidents[-_MOST_INCIDENTS:]:
        file = log.folder.path / event["file"]
        yield _folded(
            f"Step {event['step']:,}: {event['summary']}",
            f"{event['file']}\n{Incident.load(file) if file.exists() else ''}",
        )
    yield "<h3>Settings</h3>" + _folded(
        "config.toml", (log.folder.path / "config.toml").read_text(encoding="utf-8-sig")
    )


def _assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _text(value: Any) -> str:
    return html.escape(printable(str(value)))


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [
        [f"<th>{name}</th>" for name in header],
        *([f"<td>{_text(cell)}</td>" for cell in row] for row in rows),
    ]
    return "<table>" + "".join(f"<tr>{''.join(row)}</tr>" for row in cells) + "</table>"


def _figure(caption: str, chart: str) -> str:
    return f"<figure><figcaption>{_text(caption)}</figcaption>{chart}</figure>"


def _grid(figures: Iterable[str]) -> str:
    return f"<div class='grid'>{''.join(figures)}</div>"


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{_text(summary)}</summary><pre>{_text(content)}</pre></details>"
