"""Shows a run's progress: live on a terminal, and as plain lines anywhere else."""

import contextlib
import datetime
import math
import os
import shlex
import sys
import time
from typing import Self

from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from corral.terminal import printable
from corral.training.standing import Run

_MOST_MEMBERS_SHOWN = 32
_LIVE_INTERVAL_S, _LINE_INTERVAL_S = 0.25, 10.0


class Display:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False)
        self._live = Live(console=self._console, auto_refresh=False) if sys.stdout.isatty() else None
        self._shown_at: float | None = None
        self._reports = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, run: Run) -> None:
        self._reports += 1
        if self._reports == 1:
            self._print(
                f"Training {_counted(len(run.returns), 'member')} on {_counted(run.workers, 'worker')}, "
                f"with the {run.engine} engine on {run.device}. Results go to {_folder(run)}"
            )
            for topic, sentence in run.assumed.items():
                self._print(f"  {topic}: {sentence}")
            return
        interval_s = _LIVE_INTERVAL_S if self._live else _LINE_INTERVAL_S
        if (
            self._shown_at is not None
            and time.monotonic() < self._shown_at + interval_s
            and run.step < run.steps
        ):
            return
        self._shown_at = time.monotonic()
        if self._live:
            self._live.start()
            self._live.update(_panel(run), refresh=True)
        else:
            returns = " ".join(_number(run.returns[member]) for member in _members_shown(run))
            self._print(f"{_position(run)} | {_speed(run)} | returns {returns}")

    def conclude(self, run: Run) -> None:
        best = run.returns[run.best_member]
        subject = f"Member {run.best_member} is the best. Its" if len(run.returns) > 1 else "The"
        score = (
            f"{subject} recent training return is {_number(best)}."
            if math.isfinite(best)
            else "No episode ended."
        )
        ranked = run.scores[run.best_member]
        if len(run.returns) > 1 and math.isfinite(best) and ranked != best:
            score += f" It was chosen by rank_by, where it has {_number(ranked)}."
        self._print(f"Done in {_duration(run.elapsed_s)}. {score}")
        self._print(f"  Results: {_folder(run)}")
        self._print(f"  Score:   corral eval {_folder(run)}")
        self._print(f"  Curves:  corral report {_folder(run)}")

    def _print(self, line: str) -> None:
        print(printable(line), flush=True)


def _panel(run: Run) -> Group:
    bar = Table.grid(padding=(0, 1))
    bar.add_row(ProgressBar(total=run.steps, completed=run.step, width=24), Text(_position(run)))
    members = _members_shown(run)
    cells = [
        Text(
            f"member {member:<3}{_number(run.returns[member]):>9}  ",
            "bold green" if member == run.best_member else "",
        )
        for member in members
    ]
    title = "Recent returns" + (f" of the best {len(members)}" if len(members) < len(run.returns) else "")
    return Group(bar, Text(_speed(run)), Text(title, "dim"), Columns(cells))


def _members_shown(run: Run) -> list[int]:
    ranked = sorted(
        range(len(run.returns)), key=lambda m: -run.returns[m] if math.isfinite(run.returns[m]) else math.inf
    )
    return sorted(ranked[:_MOST_MEMBERS_SHOWN])


def _position(run: Run) -> str:
    left_s = max(run.steps - run.step, 0) * len(run.returns) / run.steps_per_s
    return f"{min(run.step / run.steps, 1):4.0%} {run.step:,} / {run.steps:,} steps, {_duration(left_s)} left"


def _speed(run: Run) -> str:
    restarts = f", {_counted(run.restarts, 'restart')}" if run.restarts else ""
    shares = f"simulation {run.simulation_share:.0%}, learning {run.learning_share:.0%}"
    return f"{run.steps_per_s:,.0f} steps/s, {shares}{restarts}"


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e12))))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _folder(run: Run) -> str:
    names = [str(run.folder)]
    with contextlib.suppress(FileNotFoundError):  # The current folder may be gone.
        names.insert(0, os.path.relpath(run.folder))
    return shlex.quote(min(names, key=len))
