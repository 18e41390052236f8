"""One self-contained HTML page about some runs. It has no scripts, and loads nothing."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corral.errors import CorralError
from corral.pool.incident import Incident
from corral.report import family, page
from corral.report.charts import Curve, line_chart
from corral.report.log import MOST_MEMBERS, Log
from corral.report.page import figure, folded, grid, table, text
from corral.runs.folder import RunFolder
from corral.terminal import printable

_MOST_INCIDENTS = 50
_TIMINGS = ("steps_per_s", "simulation_share", "learning_share")
_NOT_CHARTED = {"step", "member", "time", "episodes", "transitions", "return_mean", *_TIMINGS}


def render(folders: Sequence[RunFolder]) -> str:
    root = os.path.commonpath([folder.path.parent for folder in folders])
    logs = [Log(folder, printable(os.path.relpath(folder.path, root))) for folder in folders]
    header = [
        "Run",
        "Env",
        "Algorithm",
        "Members",
        "Steps",
        "Best",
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
        table(header, [_summary(log) for log in logs]),
        "<h2>Learning</h2>",
        f"<p>Of each run, the best {MOST_MEMBERS} members are drawn.</p>" * crowded,
        figure("Mean return of the last 32 training episodes", returns),
        grid(figure(key, line_chart(_groups(logs, key))) for key in others if not key.startswith("setting/")),
        *family.section(logs),
        "<h2>Speed</h2>",
        grid(_speed_figures(logs)),
        *(part for log in logs for part in _details(log)),
    ]
    return page.whole(body)


def _summary(log: Log) -> list[Any]:
    step = max((curve[0][-1] for curve in log.curves.get("step", {}).values()), default=0)
    speeds = [np.median(log.curves.get(key, {}).get(0, (0, 0))[1]) for key in _TIMINGS]
    known = [log.settings.get(key, "given from Python") for key in ("env", "algo", "population")]
    progress = f"{step:,.0f} of {log.settings['steps']:,}"
    return [
        log.name,
        *known,
        progress,
        log.best,
        f"{speeds[0]:,.0f}",
        f"{speeds[1]:.0%} / {speeds[2]:.0%}",
        len(log.incidents),
    ]


def _groups(logs: Sequence[Log], key: str) -> dict[str, list[Curve]]:
    """One colour per member for a single run, and one per run for several."""
    shown = {log.name: {m: c for m, c in log.curves.get(key, {}).items() if m in log.members} for log in logs}
    if len(logs) > 1:
        return {name: list(curves.values()) for name, curves in shown.items()}
    return {f"member {m}": [c for own, c in shown[logs[0].name].items() if own == m] for m in logs[0].members}


def _speed_figures(logs: Sequence[Log]) -> Iterable[str]:
    def over_time(log: Log, key: str) -> list[Curve]:
        if not all(0 in log.curves.get(name, {}) for name in ("time", key)):
            return []
        steps, values = log.curves[key][0]
        return [((np.interp(steps, *log.curves["time"][0]) - log.started) / 60, values)]

    marks = [(event["time"] - log.started) / 60 for log in logs for event in log.incidents]
    titles = (
        "Steps per second, all members",
        "Share of time waiting for simulators",
        "Share of time learning",
    )
    for key, title in zip(_TIMINGS, titles, strict=True):
        yield figure(
            title,
            line_chart({log.name: over_time(log, key) for log in logs}, "minutes since the start", marks),
        )


def _details(log: Log) -> Iterable[str]:
    yield f"<h2>{text(log.name)}</h2>"
    if assumed := log.folder.assumed():
        yield "<h3>What was assumed</h3>" + table(["Topic", "Assumption"], assumed.items())
    yield "<h3>Placement</h3>"
    for start in [event for event in log.events if event["event"] in ("start", "resume")][-1:]:
        yield f"<p>Learning runs on the {text(start['engine'])} engine, on {text(start['device'])}.</p>"
        rows = [[index, _assignments(placement)] for index, placement in enumerate(start["workers"])]
        yield table(["Worker", "Placement"], rows)
    yield f"<h3>Incidents</h3>{'' if log.incidents else '<p>None.</p>'}"
    if len(log.incidents) > _MOST_INCIDENTS:
        yield f"<p>These are the last {_MOST_INCIDENTS}. The run's incidents folder has all.</p>"
    for event in log.incidents[-_MOST_INCIDENTS:]:
        file = log.folder.path / event["file"]
        yield folded(f"Step {event['step']:,}: {event['summary']}", _incident(file))
    yield "<h3>Settings</h3>" + folded("config.toml", _config_text(log))


def _incident(file: Path) -> str:
    try:
        return f"{file}\n{Incident.load(file)}"
    except CorralError as problem:
        return str(problem)


def _config_text(log: Log) -> str:
    try:
        return (log.folder.path / "config.toml").read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        return f"It cannot be read: {error.strerror}."


def _assignments(values: Any) -> str:
    if not isinstance(values, Mapping):
        return str(values)
    return ", ".join(f"{name}={value}" for name, value in values.items())
