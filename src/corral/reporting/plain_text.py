"""Results as tables for a terminal."""

from collections.abc import Iterator, Mapping, Sequence

from corral.reporting import tables
from corral.reporting.outputs import Findings
from corral.reporting.results import Result, explanations, in_words
from corral.reporting.statistics import number
from corral.terminal import printable


def lines(findings: Findings) -> Iterator[str]:
    """Of a study, its tables of tasks by methods. Of other runs, each member's score and the statistics."""
    if not findings.is_study:
        yield from _of_runs(findings.results)
        yield from explanations(findings.results)
        return
    for table in findings.tables:
        yield from _aligned(tables.rows(table))
        yield from map(printable, [*tables.notes(table), ""])


def _of_runs(found: Sequence[Result]) -> Iterator[str]:
    of_returns = [result for result in found if result.measure == found[0].measure]
    yield from _table(
        [
            {
                "Run": score.run.name,
                "Member": str(score.member),
                "Return": number(score.value),
                "Failures": in_words(score.counts),
            }
            for result in of_returns
            for score in result.scores
        ]
    )
    groups = [result.group for result in of_returns]
    yield from _table(
        [
            {"Setting": key} | {f"{group.name} ": str(group.differences[key]) for group in groups}
            for key in groups[0].differences
        ]
    )
    yield from _table([result.cells() for result in found])


def _table(rows: Sequence[Mapping[str, str]]) -> Iterator[str]:
    """Without the columns that are empty."""
    if rows:
        headings = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
        yield from _aligned([headings, *([row[name] for name in headings] for row in rows)])


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    yield ""
