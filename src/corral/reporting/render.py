"""One self-contained HTML page about some runs. It has no scripts, and loads nothing."""

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from corral.errors import CorralError
from corral.pool.incident import Incident
from corral.reporting import family, files, league, learning, study, study_page
from corral.reporting.charts import Curve, line_chart
from corral.reporting.comparison import RunGroup
from corral.reporting.learning import TIMINGS, Clock, logs_of
from corral.reporting.log import Log
from corral.reporting.markup import text
from corral.reporting.outputs import Findings
from corral.reporting.page import Figure, Grid, Part, folded, table

_MOST_INCIDENTS = 50
_MOST_TASKS_IN_FULL = 12


def body(findings: Findings) -> Iterator[Part]:
    """A study, or runs on several envs, get a panel for each task. All else is then folded away by task."""
    groups, logs = findings.groups, logs_of(*findings.groups)
    summaries = [_summary(log) for log in logs]
    overview = table(list(summaries[0]), (list(summary.values()) for summary in summaries))
    yield "<h1>Corral report</h1>"
    if findings.is_study or len({log.compared["env"] for log in logs}) > 1:
        yield from study_page.sections(findings.tables, study_page.learning_curves(groups))
        yield f"<h2>Runs</h2>{overview}<h2>Each task in full</h2>"
        yield from _by_task(groups)
    else:
        yield overview
        yield from _in_full(groups)


def _by_task(groups: Sequence[RunGroup]) -> Iterator[str]:
    by_task: dict[str, list[RunGroup]] = {}
    for group, place in study.places(groups).items():
        by_task.setdefault(place.task, []).append(group)
    if len(by_task) > _MOST_TASKS_IN_FULL:
        yield "<p>There are too many for one page. Make a report of one task's runs.</p>"
        return
    for task, own in by_task.items():
        yield f"<details><summary>{text(task)}</summary>{''.join(map(str, _in_full(own)))}</details>"


def _in_full(groups: Sequence[RunGroup]) -> Iterator[Part]:
    logs = logs_of(*groups)
    yield from learning.sections(groups)
    yield from (part for log in logs for part in league.section(log))
    yield from family.section(logs)
    yield "<h2>Speed</h2>"
    yield Grid([*_speed_figures(groups)])
    yield from (part for log in logs for part in _details(log))


def _summary(log: Log) -> dict[str, Any]:
    speed, simulation, learning = map(log.over_time, TIMINGS)
    steps = log.config.steps
    return {
        "Run": log.name,
        "Env": log.compared["env"],
        "Algorithm": log.compared["algo"],
        "Members": _members(log),
        "Steps": f"{log.step:,} of {steps:,}" if steps and log.step < steps else f"{log.step:,}",
        "Time": datetime.timedelta(seconds=round(min(float(log.seconds_at(log.step)), 1e12))),
        "Steps/s": f"{speed:,.0f}",
        "Simulation / learning": f"{simulation:.0%} / {learning:.0%}",
        "Incidents": len(log.incidents),
    }


def _members(log: Log) -> str:
    config = log.config
    if config.population > 1 and log.members_are_seeds:
        return f"{config.population} seeds"
    methods = [name for name, is_used in (("self-play", config.self_play), ("PBT", config.pbt)) if is_used]
    return f"{config.population} with {' and '.join(methods)}" if methods else str(config.population)


def _speed_figures(groups: Sequence[RunGroup]) -> Iterable[Figure]:
    clock = Clock.of(logs_of(*groups))

    def over_time(group: RunGroup, key: str) -> list[Curve]:
        curves = [(log, log.curves[key][0]) for log in logs_of(group) if 0 in log.curves.get(key, {})]
        return [(clock.at(log, steps), values) for log, (steps, values) in curves]

    marks = [float(clock.at(log, event["step"])) for log in logs_of(*groups) for event in log.incidents]
    titles = (
        "Steps per second, all members",
        "Share of time waiting for simulators",
        "Share of time learning",
    )
    for key, title in zip(TIMINGS, titles, strict=True):
        yield Figure(
            title, line_chart({group.name: over_time(group, key) for group in groups}, clock.label, marks)
        )


def _details(log: Log) -> Iterable[str]:
    yield f"<h2>{text(log.name)}</h2>"
    for event in log.events:
        if event["event"] == "chosen" and event["step"] == log.step:
            outcome = f"Member {event['member']} hands over an earlier policy than the results above are of."
            yield f"<p>{text(outcome)} {text(event['reason'])}</p>"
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
        yield folded(f"Step {event['step']:,}: {event['summary']}", _incident(log, event["file"]))
    yield "<h3>Settings</h3>" + folded("config.toml", _config_text(log))


def _incident(log: Log, name: str) -> str:
    if not files.is_inside(log.folder.path, name):
        return f"{name} is no regular file inside the run."
    file = log.folder.path / name
    try:
        return f"{file}\n{Incident.load(file)}"
    except CorralError as problem:
        return str(problem)


def _config_text(log: Log) -> str:
    try:
        return log.folder.config_text()
    except OSError as error:
        return f"It cannot be read: {error.strerror}."


def _assignments(values: Any) -> str:
    if not isinstance(values, Mapping):
        return str(values)
    return ", ".join(f"{name}={value}" for name, value in values.items())
