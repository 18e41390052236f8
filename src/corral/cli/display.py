"""Shows a run's progress: live on a terminal, and as plain lines anywhere else."""

import contextlib
import datetime
import math
import os
import shlex
import sys
import time
from collections.abc import Mapping
from typing import Self

import numpy as np
from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from corral.planning.explain import settings_with_causes
from corral.planning.plan import Plan
from corral.reporting import statistics
from corral.reporting.results import luck_key
from corral.reporting.statistics import number
from corral.terminal import printable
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
            self._print(
                f"Training {_counted(len(run.returns), 'member')} on {_counted(run.workers, 'worker')}, "
                f"with the {run.engine} engine on {run.device}. Results go to {_folder(run)}"
            )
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
            self._live.update(_panel(run, self._summaries(run)), refresh=True)
        else:
            parts = [_position(run), _speed(run), *(f"{name}: {text}" for name, text in self._summaries(run))]
            if _shows_members(run) and not run.members_are_seeds:
                scores = " ".join(number(run.scores[member]) for member in _members_shown(run))
                parts.append(f"{_ranking(run)} by member: {scores}")
            self._print(" | ".join(parts))

    def conclude(self, run: Run) -> None:
        members = len(run.returns)
        has_scores = np.isfinite(run.returns).any()
        remark = "" if has_scores else " No episode ended."
        self._print(f"Done in {_duration(run.elapsed_s)}.{remark}")
        for name, text in self._summaries(run, in_full=True):
            self._print(f"  {name[0].upper()}{name[1:]}: {text}")
        if members > 1 and has_scores:
            score = number(run.scores[run.best_member])
            self._print(
                f"  Member {run.best_member} was chosen as the best, by its {_ranking(run)} of {score}."
            )
        self._print(f"  Results: {_folder(run)}")
        self._print(f"  Score:   corral eval {_folder(run)}{_flags_for_scoring(run)}")
        self._print(f"  Curves:  corral report {_folder(run)}")

    def _summaries(self, run: Run, in_full: bool = False) -> list[tuple[str, str]]:
        """Each measure that has a value, and that value: over the seeds, or else of the best member."""
        texts = {}
        if then := self._evaluated:
            for name, key in ((run.rank_by, f"eval_info/{run.rank_by}"), ("return", "eval_return_mean")):
                if key in then.metrics:
                    label = f"evaluation {name} at step {then.step:,}"
                    luck = np.fmax.reduce(then.metrics.get(luck_key(key), [np.nan]))
                    texts[label] = _summary(then, then.metrics[key], in_full, luck)
        texts[_ranking(run)] = _summary(run, np.array(run.scores), in_full)
        if not _is_self_play(run):  # What one side wins the other loses.
            texts["recent return"] = _summary(run, np.array(run.returns), in_full)
        return [(name, text) for name, text in texts.items() if text]

    def _print(self, line: str) -> None:
        print(printable(line), flush=True)


def show_plan(plan: Plan, assumed: Mapping[str, str]) -> None:
    """What a dry run found."""
    lines = [f"{f'{key} = {value}':<48} ({cause})" for key, value, cause in settings_with_causes(plan)]
    lines.append(
        f"It would train {_counted(plan.config.population, 'member')} with the {plan.site.engine} engine on "
        f"{plan.site.device}. This was a dry run."
    )
    lines += [f"  {topic}: {sentence}" for topic, sentence in assumed.items()]
    print(printable("\n".join(lines)))


def _has_seeds(run: Run) -> bool:
    return run.members_are_seeds and len(run.returns) > 1


def _shows_members(run: Run) -> bool:
    return len(run.returns) > 1


def _is_self_play(run: Run) -> bool:
    return run.rank_by == "rating" and "rating" in run.metrics


def _ranking(run: Run) -> str:
    return "rating" if _is_self_play(run) else f"recent {run.rank_by}"


def _flags_for_scoring(run: Run) -> str:
    if _is_self_play(run):
        return " --against random"
    return " --member all" if _has_seeds(run) else ""


def _summary(run: Run, values: np.ndarray, in_full: bool, luck: float = 0.0) -> str:
    """`luck` is that of any episodes which the seeds shared."""
    if not _has_seeds(run):
        value = values[run.best_member]
        whose = f" (member {run.best_member}, chosen)" if len(values) > 1 else ""
        return number(value) + whose if math.isfinite(value) else ""
    if missing := np.count_nonzero(~np.isfinite(values)):
        return f"{missing} of {len(values)} seeds without a score" if missing < len(values) else ""
    parts = [f"mean {statistics.mean(values, luck)}"]
    if len(values) >= statistics.FEWEST_TRIMMED:
        name = "interquartile mean" if in_full else "IQM"
        parts.append(f"{name} {statistics.interquartile_mean(values, luck)}")
    if in_full:
        parts.append(f"over {len(values)} seeds" + (" with 95% intervals" if math.isfinite(luck) else ""))
    return ", ".join(parts)


def _panel(run: Run, summaries: list[tuple[str, str]]) -> Group:
    bar = Table.grid(padding=(0, 1))
    bar.add_row(ProgressBar(total=run.steps, completed=run.step, width=24), Text(_position(run)))
    lines = [Text.assemble((printable(f"{name}: "), "dim"), (text, "bold")) for name, text in summaries]
    if not _shows_members(run):
        return Group(bar, Text(_speed(run)), *lines)
    members = _members_shown(run)
    cells = [
        Text(
            f"member {member:<3}{number(run.scores[member]):>9}  ",
            "bold green" if member == run.best_member and not run.members_are_seeds else "",
        )
        for member in members
    ]
    title = f"{_ranking(run)} by member"
    if len(members) < len(run.returns):
        title += f", for {len(members)} of them"
    return Group(bar, Text(_speed(run)), *lines, Text(printable(title), "dim"), Columns(cells))


def _members_shown(run: Run) -> list[int]:
    """Of very many, the first ones and the chosen one. Showing only the best would flatter the run."""
    others = [member for member in range(len(run.returns)) if member != run.best_member]
    return sorted([run.best_member, *others[: _MOST_MEMBERS_SHOWN - 1]])


def _position(run: Run) -> str:
    if run.step >= run.steps:  # The last fragment may have gone past them.
        return f"100% {run.step:,} steps"
    goal = "" if run.minutes else f" / {run.steps:,}"
    position = f"{100 * run.step // run.steps:3}% {run.step:,}{goal} steps"
    if run.remaining_s is None:
        return position
    return f"{position}, {_duration(run.remaining_s)} left"


def _speed(run: Run) -> str:
    restarts = f", {_counted(run.restarts, 'restart')}" if run.restarts else ""
    shares = f"simulation {run.simulation_share:.0%}, learning {run.learning_share:.0%}"
    return f"{run.steps_per_s:,.0f} steps/s, {shares}{restarts}"


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e12))))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _folder(run: Run) -> str:
    names = [str(run.folder)]
    with contextlib.suppress(FileNotFoundError):  # The current folder may be gone.
        names.insert(0, os.path.relpath(run.folder))
    return shlex.quote(min(names, key=len))
