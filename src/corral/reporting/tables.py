"""The table of tasks by methods: for people, and as CSV, LaTeX and plain data."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.reporting.results import csv_cell
from corral.reporting.statistics import Estimate
from corral.reporting.study import Cell, Place, Table
from corral.terminal import printable

TITLES = {"eval_return_mean": "Evaluation return", "return_mean": "Training return", "rating": "Rating"}
_IN_LATEX = {
    **{sign: f"\\{sign}" for sign in "{}$&#%_"},
    **{sign: f"{{{sign}}}" for sign in "[*"},  # Else they would belong to the end of the row before.
    "`": r"\textasciigrave{}",
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}


def title(table: Table) -> str:
    return TITLES.get(table.measure, table.measure)


def rows(table: Table) -> list[list[str]]:
    """The headings, a row for each task, and one for each aggregate."""
    has_counts = len(_seed_counts(table)) > 1

    def in_words(cell: Cell | None) -> str:
        if cell is None:
            return "-"
        missing = np.count_nonzero(np.isnan(cell.scores))
        score = f"{missing} of {len(cell.scores)} without a score" if missing else str(cell.mean)
        return score + f" ({len(cell.scores)})" * has_counts + "*" * (not cell.is_finished)

    return [
        ["Task", *table.methods],
        *([task, *(in_words(cell) for cell in _cells_of(table, task))] for task in table.tasks),
        *(
            [_aggregate_name(name), *(str(own.get(method, "-")) for method in table.methods)]
            for name, own in table.aggregates().items()
        ),
    ]


def notes(table: Table) -> list[str]:
    """The sentences that a reader of the table needs."""
    cells, counts, aggregated = table.cells.values(), _seed_counts(table), table.aggregates()
    seeds = (
        f"{counts[0]} seed{'s' * (counts != [1])}"
        if len(counts) == 1
        else "as many seeds as are in parentheses"
    )
    said = [f"{title(table)}: the mean over {seeds}, with any 95% interval in brackets."]
    if not all(cell.are_seeds for cell in cells):
        said.append(
            "Where members are no seeds, as under PBT, each population counts once, by its chosen member."
        )
    if not all(cell.is_finished for cell in cells):
        said.append("A star marks runs that have not all finished.")
    if uneven := [task for task in table.tasks if _has_uneven_steps(table, task)]:
        said.append(f"The methods had different numbers of steps on {'; '.join(uneven)}.")
    if failed := sum(cell.failed_episodes for cell in cells):
        said.append(
            f"{failed:,} episodes crashed or gave a NaN. For the return, each counts as the worst episode."
        )
    if aggregated:
        said.append(
            "Over tasks, each task's scores are scaled so that its lowest seed has 0 and its highest 1."
        )
        if table.tied_tasks:
            said.append(f"That leaves out {'; '.join(table.tied_tasks)}, where no scores differ.")
        if table.measure.endswith("return_mean") and any(np.isnan(cell.scores).any() for cell in cells):
            said.append("There, a seed without a return counts as 0.")
    if len(table.tasks) > 1 and len(cells) < len(table.tasks) * len(table.methods):
        said.append("Only a method with scores on every task has an aggregate.")
    return said


def as_csv(tables: Sequence[Table]) -> str:
    """A line for each measure and task. Each method has a column for its mean, and others for what goes with that."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    parts = ("", " low", " high", " seeds", " steps")
    methods = tables[0].methods if tables else []
    lines: list[list[Any]] = [["task", "measure", *(method + part for method in methods for part in parts)]]
    for table in tables:
        for task in table.tasks:
            lines.append([task, table.measure])
            for cell in _cells_of(table, task):
                lines[-1] += (
                    [*map(float, cell.mean), len(cell.scores), cell.step] if cell else [""] * len(parts)
                )
        for name, own in table.aggregates().items():
            lines.append([_aggregate_name(name), table.measure])
            for method in methods:
                lines[-1] += [*map(float, own[method]), "", ""] if method in own else [""] * len(parts)
    writer.writerows(map(csv_cell, line) for line in lines)
    return stream.getvalue()


def as_latex(tables: Sequence[Table]) -> str:
    """A `tabular` for each measure, which needs no package. Comments above it have what a caption should say."""
    lines = []
    for table in tables:
        heading, *body = ([_in_latex(name), *cells] for name, *cells in rows(table))
        heading[1:] = map(_in_latex, heading[1:])
        body = [[name, *map(_as_maths, cells)] for name, *cells in body]
        lines += [f"% {_in_latex(note)}" for note in notes(table)]
        lines += [rf"\begin{{tabular}}{{l{'r' * len(table.methods)}}}", r"\hline"]
        for block in filter(None, ([heading], body[: len(table.tasks)], body[len(table.tasks) :])):
            lines += [*(" & ".join(row) + r" \\" for row in block), r"\hline"]
        lines += [r"\end{tabular}", ""]
    return "\n".join(lines)


def as_data(table: Table) -> dict[str, Any]:
    """For JSON."""

    def plain(estimate: Estimate) -> dict[str, Any]:
        value, *ends = map(float, estimate)
        return {"value": value, "interval": None if math.isnan(ends[0]) else ends}

    return {
        "measure": table.measure,
        "cells": [
            {
                **place._asdict(),
                **plain(cell.mean),
                "scores": cell.scores.tolist(),
                "finished": cell.is_finished,
            }
            for place, cell in table.cells.items()
        ],
        "aggregates": [
            {"statistic": name.lower().replace(" ", "_"), "method": method, **plain(estimate)}
            for name, own in table.aggregates().items()
            for method, estimate in own.items()
        ],
    }


def _cells_of(table: Table, task: str) -> list[Cell | None]:
    return [table.cells.get(Place(task, method)) for method in table.methods]


def _has_uneven_steps(table: Table, task: str) -> bool:
    """By more than rounding to whole fragments usually gives."""
    steps = [cell.step for cell in _cells_of(table, task) if cell]
    return max(steps, default=0) > 1.1 * min(steps, default=0)


def _seed_counts(table: Table) -> list[int]:
    return sorted({len(cell.scores) for cell in table.cells.values()})


def _aggregate_name(statistic: str) -> str:
    return f"{statistic} over tasks"


def _in_latex(text: str) -> str:
    escaped = "".join(_IN_LATEX.get(sign, sign) for sign in " ".join(printable(text).split()))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # A pair of these would become another sign.


def _as_maths(cell: str) -> str:
    """Of Corral's own words and numbers, with real minus signs and powers of ten."""
    powers = re.sub(r"e([+-]\d+)", lambda found: rf"$\times 10^{{{int(found[1])}}}$", cell)
    return re.sub(r"(?<!\{)-(?=\d)", "$-$", powers)
