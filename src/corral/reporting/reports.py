"""`report` and `metrics`: what runs have logged, as a page or as columns."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from corral.reporting import learning, page, render, study
from corral.reporting.comparison import Entry, grouped, names_of
from corral.reporting.files import require_own_records
from corral.reporting.log import Log, read_columns
from corral.reporting.outputs import Findings, checked_output
from corral.runs.folder import RunFolder
from corral.runs.studies import Named, named_runs


@dataclasses.dataclass(frozen=True)
class Report:
    """A report that has been written. As the value of a notebook's cell, it shows its page."""

    path: Path
    _findings: Findings = dataclasses.field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        return page.framed(self._findings.body)


def report(*folders: str | Path | Iterable[str | Path], out: str | Path | None = None) -> Report:
    """Write one page about some runs, or about a study, which is a folder of runs.

    `out` is report.html in the first folder, unless given. As FILE.csv, FILE.json or FILE.tex it gets only the results.
    A folder gets all of these, and each figure as SVG and PDF.
    """
    named = named_runs(folders)
    path = checked_output(named.first / "report.html" if out is None else out)
    groups = grouped([Log(*run) for run in _opened(named)])
    findings = Findings(
        groups=groups, results=learning.results(groups), is_study=named.is_study, draw=render.body
    )
    findings.write(path)
    return Report(path, findings)


def metrics(*folders: str | Path | Iterable[str | Path]) -> dict[str, np.ndarray]:
    """A run's metrics as columns, which `pandas.DataFrame` takes: a row for each logged `step` and `member`.

    A row that lacks a metric has NaN. Of several runs or a study, the columns `run`, `task` and `method` come first.
    """
    named = named_runs(folders)
    runs = [Entry(*run) for run in _opened(named)]
    logged = [_columns_of(run.folder) for run in runs]
    lengths = [len(own["step"]) for own in logged]
    columns = {
        name: np.concatenate([own.get(name, np.full(len(own["step"]), np.nan)) for own in logged])
        for name in dict.fromkeys(name for own in logged for name in own)
    }
    if len(runs) == 1 and not named.is_study:
        return columns
    places = {run: place for group, place in study.places(grouped(runs)).items() for run in group.runs}
    labels = np.repeat([(run.name, *places[run]) for run in runs], lengths, axis=0).T
    first = dict(zip(("run", "task", "method"), labels, strict=True))
    return first | {f"logged/{name}" if name in first else name: one for name, one in columns.items()}


def _opened(named: Named) -> list[tuple[RunFolder, str]]:
    for path in named.paths:
        require_own_records(path)
    folders = RunFolder.open_several(named.paths)
    return list(zip(folders, names_of(folders), strict=True))


def _columns_of(folder: RunFolder) -> dict[str, np.ndarray]:
    """Without any line that someone added by hand."""
    logged = read_columns(folder.path / "metrics.jsonl")
    if not {"step", "member"} <= logged.keys():
        logged = dict.fromkeys(("step", "member"), np.zeros(0))
    is_row = np.isfinite(logged["step"] + logged["member"])
    counts = {name: logged.pop(name)[is_row].astype(int) for name in ("step", "member")}
    return counts | {name: column[is_row] for name, column in logged.items()}
