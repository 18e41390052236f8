"""The table of results over seeds, which the report and `corral eval` give as text, JSON or CSV."""

import collections
import csv
import dataclasses
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from corral.reporting import statistics
from corral.reporting.comparison import Entry, RunGroup
from corral.reporting.statistics import Estimate, number
from corral.terminal import printable

LUCK = "eval_luck/"
FAILURES = ("non_finite", "crashed", "failed_episodes", "diverged")
"""An evaluation's failed episodes of each kind, all those of training, and members."""
_COUNTS = (*FAILURES, "count")
"""What comes with a score: its failed episodes, whether its member diverged, and how many episodes have its key."""

_OF_STATISTICS = (
    "In brackets is a 95% interval. The interquartile mean leaves out the best and the worst quarter."
)
_OF_UNKNOWN_LUCK = (
    "Seeds that were scored on the same episodes get no interval while the luck of those is unknown. "
    "It takes two episodes or more, as in `corral eval --member all --episodes 10`."
)
_OF_MISSING = "There is no mean unless every seed has a score."
_OF_FAILURES = "An episode that failed counts as the worst one, and a seed that diverged has no score."
_OF_CHOSEN = "A chosen member was picked for doing best, so it tends to flatter the method."
_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


def luck_key(measure: str) -> str:
    """The metric that has the luck of an evaluation's episodes in this measure."""
    return LUCK + measure.removeprefix("eval_")


def count_keys(measure: str) -> dict[str, str]:
    """The metrics that have the counts which come with this measure."""
    prefix = "eval_" if measure.startswith("eval_") else ""
    names = ("non_finite", "crashed") if prefix else ("failed_episodes",)
    keys = {name: prefix + name for name in names}
    if measure.startswith(f"{prefix}info/"):
        keys["count"] = measure.replace("info/", "info_count/", 1)
    return keys


def ranked_with_failures(measure: str, values: Any) -> np.ndarray:
    """The values, with a seed that has no return as the lowest. Of other measures, the bad end is unknown."""
    return np.where(np.isnan(values) & measure.endswith("return_mean"), -np.inf, values)


class Outcome(NamedTuple):
    """What one run's members scored."""

    step: int
    scores: Mapping[int, float]
    """By member. One that should have a score and has none, as after it diverged, has NaN."""
    chosen: int | None
    """The member that the run itself holds to be its best."""
    merit: float
    """By which it does so. Higher is better."""
    counts: Mapping[int, Mapping[str, int]]
    """By member, those of `_COUNTS` that are known."""
    seed: int
    """Members with the same one were evaluated on the same episodes."""
    luck: float
    """Of those episodes, as `statistics.shared_luck` gives it."""


class Score(NamedTuple):
    run: Entry
    member: int
    step: int
    value: float
    counts: Mapping[str, int]


def samples(run: Entry, members: Sequence[int], chosen: int | None) -> list[int]:
    """The members that count as independent samples: all that are seeds, and else the one that the run gives."""
    if run.config.workspace:
        return []
    if run.members_are_seeds or len(members) == 1:
        return list(members)
    return [] if chosen is None else [chosen]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """One measure of one group of runs."""

    group: RunGroup
    measure: str
    steps: tuple[int, int]
    """The fewest and the most that its runs had trained."""
    scores: list[Score]
    counted: list[float]
    """The samples behind the statistics. One that has no score is NaN."""
    luck: float
    """Of the episodes that they shared."""
    are_seeds: bool
    """Whether no sample was picked for being the best of several."""
    chosen: Score | None

    @classmethod
    def of(cls, group: RunGroup, measure: str, outcomes: Mapping[Entry, Outcome]) -> "Result":
        own = {run: outcomes[run] for run in group.runs if run in outcomes}
        scores = [
            Score(run, member, one.step, value, one.counts.get(member, {}))
            for run, one in own.items()
            for member, value in one.scores.items()
        ]
        counted = {run: samples(run, list(one.scores), one.chosen) for run, one in own.items()}
        values = [
            own[run].scores.get(member, math.nan) for run, members in counted.items() for member in members
        ]
        sharing = collections.Counter(own[run].seed for run, members in counted.items() for _ in members)
        luck = statistics.pooled_luck(
            {one.seed: (sharing[one.seed], one.luck) for one in own.values()}.values()
        )
        picked = [run for run in own if run.config.population > 1 and counted[run] == [own[run].chosen]]
        candidates = [score for score in scores if score.member == own[score.run].chosen]
        had_rivals = sum(run.config.population for run in own) > 1
        steps = [one.step for one in own.values()]
        return cls(
            group=group,
            measure=measure,
            steps=(min(steps), max(steps)),
            scores=scores,
            counted=values,
            luck=float(luck),
            are_seeds=not picked,
            chosen=max(candidates, key=lambda score: own[score.run].merit, default=None)
            if had_rivals
            else None,
        )

    @property
    def samples(self) -> int:
        """How many have a score."""
        return sum(map(math.isfinite, self.counted))

    @property
    def missing(self) -> int:
        return len(self.counted) - self.samples

    @property
    def failures(self) -> dict[str, int]:
        """Of all members together."""
        return {name: sum(score.counts.get(name, 0) for score in self.scores) for name in FAILURES}

    def estimates(self) -> dict[str, Estimate]:
        """Those that are known. A single sample has none."""
        if len(self.counted) < 2:
            return {}
        ranked = ranked_with_failures(self.measure, self.counted)
        estimates = {
            "mean": statistics.mean(self.counted, self.luck),
            "interquartile_mean": statistics.interquartile_mean(ranked, self.luck),
        }
        return {
            name: statistics.bounded(estimate, self.measure, self.counted)
            for name, estimate in estimates.items()
            if np.isfinite(estimate.value)
        }

    def cells(self) -> dict[str, str]:
        """A row of the table for people, by its headings."""
        estimates = self.estimates()
        over = mean = chosen = "-"
        if len(self.counted) > 1 or (self.samples and self.are_seeds):
            noun = "seed" if self.are_seeds else "chosen member"
            over = f"{self.samples} {noun}{'s' * (self.samples != 1)}"
            over += f" ({self.missing} without a score)" * bool(self.missing)
            mean = str(estimates.get("mean", "-")) if len(self.counted) > 1 else number(self.counted[0])
        if self.chosen:
            owner = f" of {self.chosen.run.name}" * (len(self.group.runs) > 1)
            chosen = f"{number(self.chosen.value)} (member {self.chosen.member}{owner})"
        return {
            "Measure": self.measure,
            "Run": self.group.name,
            "Steps": " to ".join(f"{step:,}" for step in dict.fromkeys(self.steps)),
            "Over": over,
            "Mean": mean,
            "Interquartile mean": str(estimates.get("interquartile_mean", "-")),
            "Chosen": chosen,
            "Failures": in_words(self.failures),
        }


def in_words(counts: Mapping[str, int]) -> str:
    """The failures among some counts."""
    return ", ".join(f"{counts[name]:,} {name}" for name in FAILURES if counts.get(name)) or "-"


def explanations(results: Sequence[Result]) -> list[str]:
    """The sentences that a reader of their table needs."""
    summed_up = [result for result in results if result.estimates()]
    needed = {
        _OF_STATISTICS: any(math.isfinite(result.luck) for result in summed_up),
        _OF_UNKNOWN_LUCK: any(math.isnan(result.luck) for result in summed_up),
        _OF_FAILURES: any(any(result.failures.values()) for result in results),
        _OF_MISSING: any(result.missing for result in results if len(result.counted) > 1),
        _OF_CHOSEN: any(result.chosen for result in results),
    }
    return [sentence for sentence, is_needed in needed.items() if is_needed]


def as_data(results: Sequence[Result]) -> list[dict[str, Any]]:
    """For JSON."""

    def plain(score: Score) -> dict[str, Any]:
        whose = {"run": score.run.name, "member": score.member, "step": score.step}
        return {**whose, "value": score.value, **score.counts}

    return [
        {
            "runs": [run.name for run in result.group.runs],
            "settings": result.group.differences,
            "measure": result.measure,
            "step": result.steps[0],
            "samples": result.samples,
            "samples_are_seeds": result.are_seeds,
            "missing": result.missing,
            **result.failures,
            **dict.fromkeys(("mean", "interquartile_mean")),
            **{
                name: {"value": value, "interval": ends if math.isfinite(result.luck) else None}
                for name, (value, *ends) in result.estimates().items()
            },
            "chosen": result.chosen and plain(result.chosen),
            "scores": [plain(score) for score in result.scores],
        }
        for result in results
    ]


def as_csv(results: Sequence[Result]) -> str:
    """One line for each statistic and each member."""
    settings = list(results[0].group.differences) if results else []
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    header = ["run", "measure", "step", "statistic", "member", "samples", "value", "low", "high"]
    writer.writerow(map(csv_cell, [*header, *_COUNTS, *settings]))
    for result in results:
        for run, *rest in _lines(result):
            cells = [run, result.measure, *rest, *result.group.differences.values()]
            writer.writerow(map(csv_cell, cells))
    return stream.getvalue()


def _lines(result: Result) -> Iterator[list[Any]]:
    def cells_of(counts: Mapping[str, int]) -> list[Any]:
        return [counts.get(name, "") for name in _COUNTS]

    for name, estimate in result.estimates().items():
        statistic = name if result.are_seeds else f"{name}_of_chosen"
        about = [result.group.name, result.steps[0], statistic, "", result.samples]
        yield [*about, *map(float, estimate), *cells_of(result.failures)]
    for score in result.scores:
        statistic = "chosen_member" if score is result.chosen else "member"
        about = [score.run.name, score.step, statistic, score.member, 1]
        yield [*about, float(score.value), "", "", *cells_of(score.counts)]


def csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    if not isinstance(value, str):
        return "" if isinstance(value, float) and not math.isfinite(value) else value
    text = printable(value)
    return "'" * text.lstrip(" \n").startswith(_FORMULA_SIGNS) + text
