"""The part of a page about a study: its tables, its aggregates, and a panel for each task."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from corral.reporting import charts, learning, page, study, tables
from corral.reporting.axes import Chart
from corral.reporting.comparison import RunGroup
from corral.reporting.markup import text
from corral.reporting.page import Figure, Grid, Part
from corral.reporting.study import Place, Table

Panel = Callable[[Table, str], Chart]
"""Draws one task of a table."""


def sections(found: Sequence[Table], panel: Panel) -> Iterator[Part]:
    for table in found:
        heading, *rows = tables.rows(table)
        title = tables.title(table)
        yield f"<h2>{text(title)}</h2>{page.table(heading, rows)}"
        yield f"<p class='note'>{text(' '.join(tables.notes(table)))}</p>"
        yield Grid(
            [
                Figure(
                    f"{name} over tasks", charts.interval_chart(table.methods, own, f"{title}, scaled"), title
                )
                for name, own in table.aggregates().items()
            ],
            "panels",
        )
        yield Grid([Figure(task, panel(table, task), title) for task in table.tasks], "panels")


def final_scores(table: Table, task: str) -> Chart:
    """A `Panel` with each method's mean, and its seeds."""
    cells = {place.method: cell for place, cell in table.cells.items() if place.task == task}
    means = {method: cell.mean for method, cell in cells.items()}
    seeds = {method: cell.scores for method, cell in cells.items()}
    return charts.interval_chart(table.methods, means, tables.title(table), seeds)


def learning_curves(groups: Sequence[RunGroup]) -> Panel:
    """A method has the same colour on every task."""
    by_place = {place: group for group, place in study.places(groups).items()}

    def panel(table: Table, task: str) -> Chart:
        own = {method: by_place.get(Place(task, method), RunGroup([])) for method in table.methods}
        named = [dataclasses.replace(group, title=method) for method, group in own.items()]
        return learning.chart(named, table.measure, charts.PANEL, y_label=tables.title(table))

    return panel
