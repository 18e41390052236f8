"""The table of results over seeds, which the report and `corral eval` give as text, JSON or CSV."""

import csv
import dataclasses
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from corral.report import statistics
from corral.report.comparison import Entry, Group
from corral.report.statistics import Estimate, number
from corral.terminal import printable

_OF_STATISTICS = (
    "In brackets is a 95% bootstrap interval. "
    "The interquartile mean leaves out the best and the worst quarter."
)
_OF_EPISODES = (
    "A run's members are evaluated on the same episodes, so an interval shows how seeds differ, and leaves out "
    "how easy those episodes happened to be."
)
_OF_CHOSEN = "A chosen member was picked for doing best, so it tends to flatter the method."
_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


class Outcome(NamedTuple):
    """What one run's members scored."""

    step: int
    scores: Mapping[int, float]
    """By member. One that should have a score and has none, as after it diverged, has NaN."""
    chosen: int | None
    """The member that the run itself holds to be its best."""
    merit: float = 0.0
    """By which it does so. Higher is better."""


class Score(NamedTuple):
    run: Entry
    member: int
    step: int
    value: float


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

    group: Group
    measure: str
    steps: tuple[int, int]
    """The fewest and the most that its runs had trained."""
    scores: list[Score]
    counted: list[float]
    """The samples behind the statistics."""
    missing: int
    """How many more there should have been."""
    are_seeds: bool
    """Whether no sample was picked for being the best of several."""
    chosen: Score | None

    @classmethod
    def of(cls, group: Group, measure: str, outcomes: Mapping[Entry, Outcome]) -> "Result":
        own = {run: outcomes[run] for run in group.runs if run in outcomes}
        scores = [
            Score(run, member, one.step, value)
            for run, one in own.items()
            for member, value in one.scores.items()
        ]
        counted = {run: samples(run, list(one.scores), one.chosen) for run, one in own.items()}
        values = [
            own[run].scores.get(member, math.nan) for run, members in counted.items() for member in members
        ]
        known = [value for value in values if math.isfinite(value)]
        picked = [run for run in own if run.config.population > 1 and counted[run] == [own[run].chosen]]
        candidates = [score for score in scores if score.member == own[score.run].chosen]
        had_rivals = sum(run.config.population for run in own) > 1
        steps = [one.step for one in own.values()]
        return cls(
            group=group,
            measure=measure,
            steps=(min(steps), max(steps)),
            scores=scores,
            counted=known,
            missing=len(values) - len(known),
            are_seeds=not picked,
            chosen=max(candidates, key=lambda score: own[score.run].merit, default=None)
            if had_rivals
            else None,
        )

    def estimates(self) -> dict[str, Estimate]:
        """Empty for a single sample."""
        if len(self.counted) < 2:
            return {}
        return {
            "mean": statistics.mean(self.counted),
            "interquartile_mean": statistics.interquartile_mean(self.counted),
        }

    def cells(self) -> dict[str, str]:
        """A row of the table for people, by its headings."""
        estimates = self.estimates()
        over = mean = chosen = "-"
        if estimates or (self.counted and self.are_seeds):
            noun = "seed" if self.are_seeds else "chosen member"
            over = f"{len(self.counted)} {noun}{'s' * bool(estimates)}"
            over += f" ({self.missing} without a score)" * bool(self.missing)
            mean = str(estimates["mean"]) if estimates else number(self.counted[0])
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
        }


def explanations(results: Sequence[Result]) -> list[str]:
    """The sentences that a reader of their table needs."""
    with_intervals = [result.measure for result in results if len(result.counted) > 1]
    needed = {
        _OF_STATISTICS: bool(with_intervals),
        _OF_EPISODES: any(measure.startswith("eval_") for measure in with_intervals),
        _OF_CHOSEN: any(result.chosen for result in results),
    }
    return [sentence for sentence, is_needed in needed.items() if is_needed]


def as_data(results: Sequence[Result]) -> list[dict[str, Any]]:
    """For JSON."""

    def plain(score: Score) -> dict[str, Any]:
        return {"run": score.run.name, "member": score.member, "step": score.step, "value": score.value}

    return [
        {
            "runs": [run.name for run in result.group.runs],
            "settings": result.group.differences,
            "measure": result.measure,
            "step": result.steps[0],
            "samples": len(result.counted),
            "samples_are_seeds": result.are_seeds,
            "missing": result.missing,
            **dict.fromkeys(("mean", "interquartile_mean")),
            **{
                name: {"value": value, "interval": ends}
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
    header = ["run", "measure", "step", "statistic", "member", "samples", "value", "low", "high", *settings]
    writer.writerow(map(_cell, header))
    for result in results:
        for run, *rest in _lines(result):
            cells = [run, result.measure, *rest, *result.group.differences.values()]
            writer.writerow(map(_cell, cells))
    return stream.getvalue()


def _lines(result: Result) -> Iterator[list[Any]]:
    for name, estimate in result.estimates().items():
        statistic = name if result.are_seeds else f"{name}_of_chosen"
        yield [result.group.name, result.steps[0], statistic, "", len(result.counted), *map(float, estimate)]
    for score in result.scores:
        statistic = "chosen_member" if score is result.chosen else "member"
        yield [score.run.name, score.step, statistic, score.member, 1, float(score.value), "", ""]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    if not isinstance(value, str):
        return "" if isinstance(value, float) and not math.isfinite(value) else value
    text = printable(value)
    return "'" * text.lstrip(" \n").startswith(_FORMULA_SIGNS) + text
