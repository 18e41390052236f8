"""What a report or an evaluation has found, and the files that it is written to."""

import collections
import dataclasses
import functools
import importlib.util
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from corral import storage
from corral.errors import ConfigError, SnapshotError, warn
from corral.reporting import figures, page, results, study, tables
from corral.reporting.comparison import RunGroup
from corral.reporting.page import Part
from corral.reporting.results import Result

_SUFFIXES = (".html", ".csv", ".json", ".tex")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Findings:
    groups: Sequence[RunGroup]
    results: Sequence[Result]
    is_study: bool
    """Whether the user named a folder of runs."""
    draw: Callable[["Findings"], Iterable[Part]]
    """Makes the body of their page."""

    @functools.cached_property
    def tables(self) -> list[study.Table]:
        return study.tables(self.groups, self.results)

    @functools.cached_property
    def body(self) -> list[Part]:
        return list(self.draw(self))

    def as_data(self) -> dict[str, Any]:
        of_study = {"tables": [tables.as_data(table) for table in self.tables]} if self.is_study else {}
        return {"results": results.as_data(self.results), **of_study}

    def as_text(self, suffix: str) -> str:
        """The contents of a file with this suffix."""
        if suffix == ".html":
            return page.whole(self.body)
        if suffix == ".json":
            return storage.to_json(self.as_data()) + "\n"
        if suffix == ".tex":
            return tables.as_latex(self.tables)
        return tables.as_csv(self.tables) if self.is_study else results.as_csv(self.results)

    def write(self, out: Path) -> None:
        """`out` is from `checked_output`."""
        if out.suffix in _SUFFIXES:
            _write(out, self.as_text(out.suffix))
            return
        with storage.writing(out):
            out.mkdir(parents=True, exist_ok=True)
        for suffix in _SUFFIXES:
            _write(out / f"{'report' if suffix == '.html' else 'results'}{suffix}", self.as_text(suffix))
        has_matplotlib = importlib.util.find_spec("matplotlib") is not None
        taken: collections.Counter[str] = collections.Counter()
        for figure in page.figures_in(self.body):
            words = f"{figure.topic} {figure.caption}".lower()
            stem = re.sub(r"\W+", "-", words, flags=re.ASCII).strip("-")[:100]
            taken[stem] += 1
            name = stem if stem and taken[stem] == 1 else f"{stem or 'figure'}--{taken[stem]}"
            _write(out / f"{name}.svg", figures.as_svg(figure))
            if has_matplotlib:
                storage.write_atomically(out / f"{name}.pdf", figures.as_pdf(figure))
        if not has_matplotlib:
            warn("The figures are written as SVG only. For PDF too, run: pip install matplotlib")


def checked_output(out: str | Path) -> Path:
    """A file of one of the known kinds, or a folder for all of them and the figures."""
    path = storage.given_path("out", out)
    is_folder = storage.is_folder(path) or str(out).endswith("/") or not (path.suffix or path.exists())
    if is_folder and path.suffix not in _SUFFIXES:
        return path
    file = storage.output_file(path, *_SUFFIXES)
    if file.suffix == ".json" and _is_a_runs_own(file):
        raise ConfigError(f"{file} is a file of a run. Choose another name, such as results.json.")
    return file


def _is_a_runs_own(file: Path) -> bool:
    try:
        return storage.is_file(file) and bool(storage.read_record(file))
    except SnapshotError:
        return False


def _write(file: Path, text: str) -> None:
    storage.write_atomically(file, text.encode(errors="replace"))
