"""Shows a run's progress: live on a terminal, and as plain lines anywhere else."""

import sys
import time
from typing import Self

import numpy as np
from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from corral.reporting.statistics import number
from corral.terminal import printable
from corral.training import progress
from corral.training.run import Run

_MOST_MEMBERS_SHOWN = 32
_LIVE_INTERVAL_S = 0.25
_LINE_INTERVAL_S = 10.0


class Display:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False)
        self._live = Live(console=self._console, auto_refresh=False) if sys.stdout.isatty() else None
        self._shown_at: float | None = None
        self._reports = 0
        self._evaluated: Run | None = None
        """Where the run stood at its latest evaluation."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, run: Run) -> None:
        self._reports += 1
        if "eval_return_mean" in run.metrics:
            self._evaluated = run
        if self._reports == 1:
            self._print(progress.opening(run))
            for topic, sentence in run.assumed.items():
                self._print(f"  {topic}: {sentence}")
            return
        interval_s = _LIVE_INTERVAL_S if self._live else _LINE_INTERVAL_S
        is_too_soon = self._shown_at is not None and time.monotonic() < self._shown_at + interval_s
        if is_too_soon and run.step < run.steps:
            return
        self._shown_at = time.monotonic()
        if self._live:
            self._live.start()
            self._live.update(_panel(run, progress.summaries(run, self._evaluated)), refresh=True)
        else:
            parts = [
                progress.position(run),
                progress.speed(run),
                *(f"{name}: {text}" for name, text in progress.summaries(run, self._evaluated)),
            ]
            if _shows_members(run) and not run.members_are_seeds:
                scores = " ".join(number(run.scores[member]) for member in _members_shown(run))
                parts.append(f"{progress.ranking(run)} by member: {scores}")
            self._print(" | ".join(parts))

    def conclude(self, run: Run) -> None:
        members = len(run.returns)
        has_scores = np.isfinite(run.returns).any()
        remark = "" if has_scores else " No episode ended."
        outcome = (
            f"Done in {progress.duration(run.elapsed_s)}" if self._reports > 1 else "The run is finished"
        )
        self._print(f"{outcome}.{remark}")
        for name, text in progress.summaries(run, self._evaluated, in_full=True):
            self._print(f"  {name[0].upper()}{name[1:]}: {text}")
        if members > 1 and has_scores:
            score = number(run.scores[run.best_member])
            self._print(
                f"  Member {run.best_member} was chosen as the best, by its {progress.ranking(run)} of {score}."
            )
        self._print(f"  Results: {progress.folder(run)}")
        self._print(f"  Score:   corral eval {progress.folder(run)}{_flags_for_scoring(run)}")
        self._print(f"  Curves:  corral report {progress.folder(run)}")

    def _print(self, line: str) -> None:
        print(printable(line), flush=True)


def _shows_members(run: Run) -> bool:
    return len(run.returns) > 1


def _flags_for_scoring(run: Run) -> str:
    if progress.is_self_play(run):
        return " --against random"
    return " --member all" if progress.has_seeds(run) else ""


def _panel(run: Run, summaries: list[tuple[str, str]]) -> Group:
    bar = Table.grid(padding=(0, 1))
    bar.add_row(ProgressBar(total=run.steps, completed=run.step, width=24), Text(progress.position(run)))
    lines = [Text.assemble((printable(f"{name}: "), "dim"), (text, "bold")) for name, text in summaries]
    if not _shows_members(run):
        return Group(bar, Text(progress.speed(run)), *lines)
    members = _members_shown(run)
    cells = [
        Text(
            f"member {member:<3}{number(run.scores[member]):>9}  ",
            "bold green" if member == run.best_member and not run.members_are_seeds else "",
        )
        for member in members
    ]
    title = f"{progress.ranking(run)} by member"
    if len(members) < len(run.returns):
        title += f", for {len(members)} of them"
    return Group(bar, Text(progress.speed(run)), *lines, Text(printable(title), "dim"), Columns(cells))


def _members_shown(run: Run) -> list[int]:
    """Of very many, the first ones and the chosen one. Showing only the best would flatter the run."""
    others = [member for member in range(len(run.returns)) if member != run.best_member]
    return sorted([run.best_member, *others[: _MOST_MEMBERS_SHOWN - 1]])
