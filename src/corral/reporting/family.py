"""The part of a report about PBT: who descends from whom, and how each setting moved."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from corral.reporting.axes import Chart
from corral.reporting.charts import WIDE, Curve, path_chart
from corral.reporting.log import Log
from corral.reporting.markup import text
from corral.reporting.page import Figure, Grid, Part, folded

Member = tuple[int, int]
"""Its group's seed, and its number there."""

_MOST_LINKS = 2000


def section(logs: Sequence[Log]) -> Iterator[Part]:
    """Runs that name the same workspace are one population."""
    populations: dict[str, list[Log]] = {}
    for log in logs:
        if any(key.startswith("setting/") for key in log.curves):
            populations.setdefault(log.config.workspace or log.name, []).append(log)
    for groups in populations.values():
        yield f"<h2>Population of {text(', '.join(log.name for log in groups))}</h2>"
        yield from _population({log.config.seed: log for log in groups})


def _population(logs: Mapping[int, Log]) -> Iterator[Part]:
    copies = [
        {**event, "to": (group, event["member"]), "from": (event["donor_group"], event["donor"])}
        for group, log in logs.items()
        for event in log.events
        if event["event"] == "copy"
    ]
    ends = {
        (group, m): curve[0][-1]
        for group, log in logs.items()
        for m, curve in log.curves.get("step", {}).items()
    }
    merits = {(group, member): merit for group, log in logs.items() for member, merit in log.merits.items()}
    winner = max(ends, key=lambda member: merits.get(member, -math.inf))
    ancestry = _ancestry(winner, ends[winner], copies)
    if any(log.config.pbt for log in logs.values()):
        caption = f"Family tree: each of the {len(copies):,} copies ends in a dot. The chosen member's line is orange."
        yield Figure(caption, _tree(ends, copies[-_MOST_LINKS:], ancestry))
    keys = sorted({key for log in logs.values() for key in log.curves if key.startswith("setting/")})
    yield "<p class='note'>Each setting over time. Orange is the chosen member, and those it descends from.</p>"
    yield Grid(
        [Figure(key.removeprefix("setting/"), _setting(logs, key, ancestry), "setting") for key in keys]
    )
    skipped = [event for log in logs.values() for event in log.events if event["event"] == "skipped"]
    if skipped:
        yield folded("Records that were skipped", "\n".join(dict.fromkeys(one["reason"] for one in skipped)))


def _ancestry(member: Member, end: int, copies: Sequence[Mapping[str, Any]]) -> list[tuple[Member, int, int]]:
    """Who held the member's weights from which step to which, oldest first."""
    spans, before = [], math.inf
    for copy in sorted(copies, key=lambda copy: -copy["step"]):
        if copy["to"] == member and copy["step"] < before:
            spans.append((member, copy["step"], end))
            member, end, before = copy["from"], copy["donor_step"], copy["donor_step"]
    return [(member, 0, end), *spans[::-1]]


def _tree(
    ends: Mapping[Member, int],
    copies: Sequence[Mapping[str, Any]],
    ancestry: Sequence[tuple[Member, int, int]],
) -> Chart:
    members = sorted({*ends, *(copy["from"] for copy in copies), *(member for member, _, _ in ancestry)})
    lane, lead = {member: index for index, member in enumerate(members)}, max(ends.values()) / 100
    is_one_group = len({group for group, _ in members}) == 1
    # Links lean, so that those of one round do not hide each other.
    winner = [(step, lane[member]) for member, start, end in ancestry for step in (start, end - lead)]
    return path_chart(
        [_curve([(0, lane[member]), (end, lane[member])]) for member, end in ends.items()],
        _curve([*winner, (ancestry[-1][2], winner[-1][1])]),
        [
            _curve([(one["donor_step"] - lead, lane[one["from"]]), (one["step"], lane[one["to"]])])
            for one in copies
        ],
        [f"member {m}" if is_one_group else f"group {group}, member {m}" for group, m in members],
        size=(WIDE[0], min(1.2 + 0.3 * len(members), 9)),
    )


def _setting(logs: Mapping[int, Log], key: str, ancestry: Sequence[tuple[Member, int, int]]) -> Chart:
    def held(member: Member, start: int = 0, end: float = math.inf) -> list[tuple[float, float]]:
        """The corners of a staircase. A row has the value that held up to its step."""
        own = logs[member[0]].curves.get(key, {}) if member[0] in logs else {}
        steps, values = own.get(member[1], (np.zeros(0), np.zeros(0)))
        inside = (steps > start) & (np.append(0, steps[:-1]) < end)
        steps, values = steps[inside], values[inside]
        lasts = np.flatnonzero(np.diff(values, append=np.inf))
        firsts = [start, *steps[lasts[:-1]]]
        return [
            (step, values[last])
            for first, last in zip(firsts, lasts, strict=False)
            for step in (first, steps[last])
        ]

    bounds = next(iter(logs.values())).config.search.get(key.removeprefix("setting/"), {})
    return path_chart(
        [_curve(held((group, member))) for group, log in logs.items() for member in log.members],
        _curve([corner for span in ancestry for corner in held(*span)]),
        scale="log" if bounds.get("scale") == "log" else "linear",
    )


def _curve(points: Sequence[tuple[float, float]]) -> Curve:
    steps, values = np.reshape(points, (-1, 2)).T
    return steps, values
