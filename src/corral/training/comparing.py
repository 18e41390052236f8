"""Evaluates the members of several runs, and sums the scores up over seeds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from corral.errors import warn
from corral.report.comparison import Entry, grouped, names_of
from corral.report.results import Outcome, Result
from corral.runs.folder import RunFolder
from corral.runs.snapshots import Snapshot
from corral.training.evaluation import evaluate_members
from corral.training.evaluator import Evaluation
from corral.training.live_evaluation import as_metrics


class Comparison(NamedTuple):
    results: list[Result]
    evaluations: list[tuple[str, Evaluation]]
    """Each with its run's name."""


def compare(
    paths: Sequence[str], episodes: int, member: str | None, snapshot: str | None, settings: Mapping[str, Any]
) -> Comparison:
    """`member` is a number, "all", or None for each run's best."""
    folders = RunFolder.open_several(paths, whole_spreads=member == "all")
    runs = [Entry(folder, name) for folder, name in zip(folders, names_of(folders), strict=True)]
    outcomes: dict[str, dict[Entry, Outcome]] = {}
    evaluations = []
    for run in runs:
        saved = run.folder.snapshots.open(snapshot)
        playing, diverged = _members(run, saved, member)
        own = evaluate_members(run.folder, saved, playing, episodes, None, settings)
        evaluations += [(run.name, one) for one in own]
        chosen = saved.best_member if member in (None, "all") else None
        merit = saved.details["standings"][saved.best_member]
        for measure, column in as_metrics(own).items():
            scores = dict(zip(playing, column.tolist(), strict=True)) | dict.fromkeys(diverged, math.nan)
            outcome = Outcome(
                saved.step, dict(sorted(scores.items())), chosen, -math.inf if merit is None else merit
            )
            outcomes.setdefault(measure, {})[run] = outcome
    groups = grouped(runs)
    results = [
        Result.of(group, measure, by_run)
        for measure, by_run in outcomes.items()
        for group in groups
        if by_run.keys() & set(group.runs)
    ]
    return Comparison(results, evaluations)


def _members(run: Entry, saved: Snapshot, member: Any) -> tuple[list[int], list[int]]:
    """Those that are to play, and those that cannot."""
    has_diverged = saved.details["diverged"]
    if member != "all" or all(has_diverged):
        return [run.folder.chosen_member(saved, None if member == "all" else member)], []
    diverged = [one for one, is_lost in enumerate(has_diverged) if is_lost]
    if diverged:
        warn(
            f"Of {run.name}, these members had diverged by step {saved.step:,}: {', '.join(map(str, diverged))}. "
            "The statistics leave them out, which flatters the rest."
        )
    return [one for one, is_lost in enumerate(has_diverged) if not is_lost], diverged
