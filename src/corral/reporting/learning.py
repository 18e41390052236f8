"""The part of a report about what was learned: the table of results, the curves and the videos."""

import base64
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from corral.reporting import bands, charts, files, statistics
from corral.reporting.axes import Chart
from corral.reporting.charts import Curve, line_chart
from corral.reporting.comparison import RunGroup
from corral.reporting.log import MOST_MEMBERS, Log
from corral.reporting.markup import text
from corral.reporting.page import Figure, Grid, Part, captioned, table
from corral.reporting.results import LUCK, Result, count_keys, explanations, samples
from corral.reporting.tables import TITLES

TIMINGS = ("steps_per_s", "simulation_share", "learning_share")
_NOT_CHARTED = {"step", "member", "time", "episodes", "transitions", *TIMINGS}
_MOST_CHARTS = 150
_MOST_MEASURES = 8
"""In the page's table. JSON and CSV have all."""
_MOST_VIDEOS = 6
_MOST_VIDEO_BYTES = 24 << 20
_UNITS = (("hours", 3600, 3 * 3600), ("minutes", 60, 180), ("seconds", 1, 0))
"""Each with its seconds, and the length of run from which it is used."""


class Clock(NamedTuple):
    """The time axis that all runs of a report share."""

    label: str
    unit_s: int

    @classmethod
    def of(cls, logs: Sequence[Log]) -> "Clock":
        longest_s = max(log.seconds_at(log.step) for log in logs)
        unit, unit_s, _ = next(unit for unit in _UNITS if longest_s >= unit[2])
        return cls(f"{unit} of training", unit_s)

    def at(self, log: Log, steps: np.ndarray | float) -> np.ndarray:
        return log.seconds_at(steps) / self.unit_s


def logs_of(*groups: RunGroup) -> list[Log]:
    return [cast(Log, run) for group in groups for run in group.runs]


def results(groups: Sequence[RunGroup]) -> list[Result]:
    """The last value of what is evaluated, of the training return, and of what members are ranked by."""
    logs = logs_of(*groups)
    evaluated = [key for key in _keys(logs) if key.startswith("eval_")]
    if evaluated:  # No return is logged while all episodes fail.
        evaluated.insert(0, "eval_return_mean")
    counts = {count for key in evaluated for count in count_keys(key).values()}
    evaluated = [key for key in evaluated if key not in counts]
    found = []
    measures = dict.fromkeys([*_headlines(logs), *evaluated])
    for key in sorted(measures, key=lambda key: key not in evaluated):
        outcomes = {log: log.outcome(key) for log in logs if log.should_have(key)}
        having = [group for group in groups if outcomes.keys() & set(group.runs)]
        found += [Result.of(group, key, dict(outcomes.items())) for group in having]
    return found


def sections(groups: Sequence[RunGroup]) -> Iterator[Part]:
    logs = logs_of(*groups)
    yield from _table(groups)
    headlines = _headlines(logs)
    others = [key for key in _keys(logs) if key not in headlines][:_MOST_CHARTS]
    if len(_keys(logs)) > len(headlines) + len(others):
        yield f"<p>Only the first {_MOST_CHARTS} metrics are drawn. TensorBoard has all.</p>"
    if any(len(log.members) < log.config.population for log in logs if log.members):
        yield f"<p>Of each run, {MOST_MEMBERS} members are drawn: the first seeds, or the best. Bands are of all.</p>"
    for heading, is_evaluation in (("Evaluation", True), ("Training", False)):
        own = [key for key in (*headlines, *others) if key.startswith("eval_") == is_evaluation]
        if own:
            yield f"<h2>{heading}</h2>"
            yield from (part for key in own if key in headlines for part in _large_figures(groups, key))
            yield Grid([Figure(key, chart(groups, key)) for key in own if key not in headlines])
        if is_evaluation:
            yield from _videos(logs)


def _keys(logs: Sequence[Log]) -> list[str]:
    keys = dict.fromkeys(key for log in logs for key in log.curves)
    return [key for key in keys if key not in _NOT_CHARTED and not key.startswith(("setting/", LUCK))]


def _headlines(logs: Sequence[Log]) -> list[str]:
    """The metrics that get large charts, evaluation first."""
    chosen_by = [log.config.best_by for log in logs if log.config.best_by]
    wanted = dict.fromkeys(["eval_return_mean", *chosen_by, *(log.ranked_by for log in logs), "return_mean"])
    # What one side wins the other loses, so returns say little.
    if all(log.config.self_play for log in logs):
        wanted = dict.fromkeys([*chosen_by, *(log.ranked_by for log in logs)])
    return [key for key in wanted if any(key in log.curves for log in logs)]


def _table(groups: Sequence[RunGroup]) -> Iterator[str]:
    yield "<h2>Results</h2>"
    found = results(groups)
    measures = list(dict.fromkeys(result.measure for result in found))[:_MOST_MEASURES]
    measures += _headlines(logs_of(*groups))
    rows = [result.cells() for result in found if result.measure in measures]
    if not rows:
        yield "<p>There are none yet: no episode has ended.</p>"
        return
    headings = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    yield table(headings, ([row[name] for name in headings] for row in rows))
    notes = explanations(found)
    if "Interquartile mean" in headings:
        notes.append("In the charts, a band is that interval, and faint lines are its samples.")
    if len(rows) < len(found):
        notes.append("There are more measures. To get all, add --out FILE.csv.")
    yield f"<p class='note'>{' '.join(notes)}</p>"
    if differing := list(groups[0].differences):
        yield "<h3>Settings that differ</h3>"
        settings = ([key, *(group.differences[key] for group in groups)] for key in differing)
        yield table(["Setting", *(group.name for group in groups)], settings)


def _large_figures(groups: Sequence[RunGroup], key: str) -> Iterator[Part]:
    title = TITLES.get(key, key)
    clock = Clock.of(logs_of(*groups))
    most_samples = max(len(_sampled(group, key)) for group in groups)
    caption = f"{title}: mean" if most_samples > 1 else title
    against_time = Figure(f"{caption}, against time", chart(groups, key, charts.HALF, clock))
    if most_samples < statistics.FEWEST_TRIMMED:
        yield Grid([Figure(caption, chart(groups, key, charts.HALF)), against_time], "halves")
        return
    yield Figure(caption, chart(groups, key, charts.WIDE))
    trimmed = chart(groups, key, charts.HALF, statistic=statistics.interquartile_mean)
    yield Grid([Figure(f"{title}: interquartile mean", trimmed), against_time], "halves")


def chart(
    groups: Sequence[RunGroup],
    key: str,
    size: tuple[float, float] = charts.SMALL,
    clock: Clock | None = None,
    statistic: bands.Statistic = statistics.mean,
    y_label: str = "",
) -> Chart:
    """One colour for each group, or for each member of a single run whose members differ."""

    def place(log: Log, steps: np.ndarray) -> np.ndarray:
        return clock.at(log, steps) if clock else steps

    def placed(log: Log, member: int) -> Curve:
        steps, values = log.curves[key][member]
        return place(log, steps), values

    logs = logs_of(*groups)
    is_large = size != charts.SMALL
    lines: dict[str, list[Curve]] = {}
    summaries = {}
    if len(groups) == len(logs) == 1 and not logs[0].members_are_seeds:
        (log,) = logs
        for name, members in _named_members(log).items():
            lines[name] = [placed(log, member) for member in members if member in log.curves.get(key, {})]
    else:
        for group in groups:
            sampled = _sampled(group, key)
            band = bands.band(sampled, key, place, statistic)
            shown = [(log, m) for log in logs_of(group) for m in log.members if m in log.curves.get(key, {})]
            if band:
                summaries[group.name] = band
                shown = [one for one in shown if one in sampled][:MOST_MEMBERS] if is_large else []
            lines[group.name] = [placed(*one) for one in shown]
    incidents = [(log, event["step"]) for log in logs for event in log.incidents if is_large]
    marks = [float(clock.at(log, step)) if clock else step for log, step in incidents]
    x_label = clock.label if clock else "steps per member"
    has_legend = is_large and (len(lines) > 1 or bool(marks))
    return line_chart(lines, x_label, marks, size, has_legend, summaries, y_label)


def _named_members(log: Log) -> dict[str, list[int]]:
    """Where they outnumber the colours, only the chosen one has its own."""
    names = {member: f"member {member}" + " (chosen)" * (member == log.chosen) for member in log.members}
    if len(names) <= charts.COLOUR_COUNT or log.chosen is None:
        return {name: [member] for member, name in names.items()}
    others = [member for member in names if member != log.chosen]
    return {"other members": others, names[log.chosen]: [log.chosen]}


def _sampled(group: RunGroup, key: str) -> list[tuple[Log, int]]:
    """The members that count as samples, as in the table."""
    return [
        (log, member)
        for log in logs_of(group)
        if log.should_have(key)
        for member in samples(log, list(log.curves.get("step", ())), log.chosen)
    ]


def _videos(logs: Sequence[Log]) -> Iterator[str]:
    """Of each run some that are spread over its length, newest first, as far as the page has room."""
    room = _MOST_VIDEO_BYTES
    figures = []
    recorded = 0
    for log in logs:
        events = [event for event in log.events if event["event"] == "video"][::-1]
        recorded += len(events)
        count = min(len(events), max(_MOST_VIDEOS // len(logs), 1))
        for event in (events[index] for index in np.linspace(0, len(events) - 1, count).round().astype(int)):
            name = f"videos/step-{event['step']}.mp4"
            with contextlib.suppress(OSError), files.open_inside(log.folder.path, name) as stream:
                if len(data := stream.read(room + 1)) <= room:
                    room -= len(data)
                    figures.append(_video(data, event, log.name if len(logs) > 1 else ""))
    if recorded:
        yield f"<h2>Videos</h2>{Grid(figures)}"
    if recorded > len(figures):
        yield f"<p class='note'>{text(f'These are {len(figures)} of {recorded}.')} A run's videos folder has all.</p>"


def _video(data: bytes, event: dict, run: str) -> str:
    caption = f"Step {event['step']:,}, member {event['member']}: return {statistics.number(event['earned'])}"
    source = f"data:video/mp4;base64,{base64.b64encode(data).decode()}"
    return captioned(
        f"{run}. {caption}" if run else caption, f"<video controls loop muted src='{source}'></video>"
    )
