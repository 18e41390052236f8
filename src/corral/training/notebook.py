"""Shows a run's progress in Jupyter, as one output of the cell that is kept up to date."""

import math
import sys
import time
from typing import Any, Self

import numpy as np

from corral.reporting import charts, markup
from corral.terminal import printable
from corral.training import progress
from corral.training.run import Run

_INTERVAL_S = 0.5


class Progress:
    """Does nothing outside a Jupyter kernel."""

    def __init__(self) -> None:
        ipython: Any = sys.modules.get("IPython")
        self._is_on = hasattr(ipython and ipython.get_ipython(), "kernel")
        self._output: Any = None
        self._shown_at = -math.inf
        self._runs: dict[str, Run] = {}
        """Where the run stood at `first`, at its `latest` row, and when it was last `evaluated`."""
        self._curve: list[tuple[int, float]] = []

    def show(self, run: Run) -> None:
        if not self._is_on:
            return
        self._runs = {"first": run, **self._runs, "latest": run}
        if "eval_return_mean" in run.metrics:
            self._runs["evaluated"] = run
        score = float(np.mean(run.scores)) if run.members_are_seeds else run.scores[run.best_member]
        if math.isfinite(score):
            self._curve.append((run.step, score))
        if time.monotonic() > self._shown_at + _INTERVAL_S:
            self._draw()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if run := self._runs.get("latest"):
            self._draw(
                f"{'Done in' if run.step >= run.steps else 'Stopped after'} {progress.duration(run.elapsed_s)}."
            )

    def _draw(self, outcome: str = "") -> None:
        from IPython.display import display

        run = self._runs["latest"]
        summaries = progress.summaries(run, self._runs.get("evaluated"), in_full=bool(outcome))
        lines = [
            progress.position(run),
            progress.opening(self._runs["first"]),
            *([progress.speed(run)] if run.steps_per_s else []),
            *(f"{name}: {value}" for name, value in summaries),
            *([outcome] if outcome else []),
        ]
        bar = f"<progress value='{min(run.step / run.steps, 1):.3f}'></progress> "
        # The classes keep MathJax from reading a pair of dollar signs as a formula.
        words = "<br>".join(map(markup.text, lines))
        html = f"<div class='tex2jax_ignore mathjax_ignore'>{bar}{words}{self._chart()}</div>"
        forms = {"text/html": html, "text/plain": printable("\n".join(lines))}
        if self._output:
            self._output.update(forms, raw=True)
        else:
            self._output = display(forms, raw=True, display_id=True)
        self._shown_at = time.monotonic()

    def _chart(self) -> str:
        if not self._curve:
            return ""
        steps, scores = np.array(self._curve).T
        name = progress.ranking(self._runs["latest"])
        chart = charts.line_chart({name: [(steps, scores)]}, y_label=name)
        return f"<div style='width: {chart.width}px; background: white'>{chart}</div>"
