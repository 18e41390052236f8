"""Evaluates the members of several runs, and sums the scores up over seeds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from corral.config.population import checked_member
from corral.learning.episodes import mean_and_count
from corral.reporting import statistics
from corral.reporting.comparison import Entry, RunGroup, grouped, names_of
from corral.reporting.results import Outcome, Result
from corral.runs.folder import RunFolder
from corral.runs.snapshots import Snapshot
from corral.runs.trust import require_for_evaluation
from corral.training.evaluation import measures
from corral.training.evaluation.evaluator import Evaluation
from corral.training.evaluation.scoring import Scored, score

SAMPLED_RETURN = "eval_sampled_return_mean"


class Comparison(NamedTuple):
    results: list[Result]
    evaluations: list[tuple[str, Evaluation]]
    """Each with its run's name."""


class _Played(NamedTuple):
    """What is kept of one run."""

    scored: Scored
    members: list[int]
    diverged: list[int]
    """Those of the members that could not play."""
    step: int
    chosen: int | None
    merit: float
    seed: int


def compare(
    paths: Sequence[str],
    episodes: int,
    member: str | None,
    snapshot: str | None,
    settings: Mapping[str, Any],
    deterministic: bool | None,
    trust: bool,
) -> Comparison:
    """`member` is a number, "all", or None for each run's best. `deterministic` is that of `score`."""
    folders = RunFolder.open_several(paths, whole_spreads=member == "all")
    runs = [Entry(folder, name) for folder, name in zip(folders, names_of(folders), strict=True)]
    groups = grouped(runs)
    # Statistics over seeds are of the method, which a choice among its policies would flatter.
    if snapshot is None and (member == "all" or len(groups) < len(runs)):
        snapshot = "last"
    saved = {run: run.folder.snapshots.open(snapshot) for run in runs}
    for run in runs:
        require_for_evaluation(run.folder, saved[run], trust, settings)
    played = {run: _play(run, saved[run], episodes, member, settings, deterministic) for run in runs}
    evaluations = [(run.name, one) for run, own in played.items() for one in own.scored.evaluations]
    if not evaluations:  # This raises the error that says what to do about a divergence.
        folders[0].chosen_member(saved[runs[0]], played[runs[0]].diverged[0])
    names = measures.measures_of([one for _, one in evaluations])
    if any(own.scored.sampled and measures.differ_clearly(*own.scored) for own in played.values()):
        names.insert(1, SAMPLED_RETURN)
    results = [_result(group, name, played) for name in names for group in groups]
    return Comparison([one for one in results if one.samples or one.measure == measures.RETURN], evaluations)


def _play(
    run: Entry,
    saved: Snapshot,
    episodes: int,
    member: Any,
    settings: Mapping[str, Any],
    deterministic: bool | None,
) -> _Played:
    has_diverged = saved.details["diverged"]
    if member == "all":
        wanted = list(range(len(has_diverged)))
    else:
        wanted = [saved.best_member if member is None else checked_member(member, len(has_diverged))]
    scored = Scored([], [])
    if playing := [one for one in wanted if not has_diverged[one]]:
        scored = score(run.folder, saved, playing, episodes, settings, deterministic)
    merit = saved.details["standings"][saved.best_member]
    return _Played(
        scored=scored,
        members=wanted,
        diverged=[one for one in wanted if has_diverged[one]],
        step=scored.evaluations[0].step if playing else saved.step,
        chosen=saved.best_member if member in (None, "all") else None,
        merit=-math.inf if merit is None else merit,
        seed=settings.get("seed", run.config.seed),
    )


def _result(group: RunGroup, measure: str, played: Mapping[Entry, _Played]) -> Result:
    is_sampled = measure == SAMPLED_RETURN
    rows = [
        (run, one)
        for run in group.runs
        for one in (played[run].scored.sampled if is_sampled else played[run].scored.evaluations)
    ]
    values = measures.by_episode([one for _, one in rows], measures.RETURN if is_sampled else measure)
    outcomes = {}
    for run in group.runs:
        own = played[run]
        scores = dict.fromkeys(own.members, math.nan)
        counts = {member: {"diverged": 1} for member in own.diverged}
        for (owner, one), of_episodes in zip(rows, values, strict=True):
            if owner is run:
                scores[one.member], counts[one.member] = _score_and_counts(one, of_episodes)
        shared = [row for (owner, _), row in zip(rows, values, strict=True) if played[owner].seed == own.seed]
        luck = statistics.shared_luck(shared) if shared else 0.0
        outcomes[run] = Outcome(own.step, scores, own.chosen, own.merit, counts, own.seed, luck)
    return Result.of(group, measure, outcomes)


def _score_and_counts(evaluation: Evaluation, values: np.ndarray) -> tuple[float, dict[str, int]]:
    mean, count = mean_and_count(values)
    counts = {"non_finite": evaluation.non_finite, "crashed": evaluation.crashed, "diverged": 0}
    return float(mean), counts | ({"count": int(count)} if count < len(values) else {})
