"""Sorts groups of runs into tasks and methods, and makes the table of the one by the other."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from corral.config.population import score_name
from corral.config.run import LENGTHS
from corral.reporting import aggregates, statistics
from corral.reporting.comparison import RunGroup
from corral.reporting.results import Result
from corral.reporting.statistics import Estimate

AGGREGATES = {"Mean": aggregates.mean, "Interquartile mean": aggregates.interquartile_mean}
_OF_THE_TASK = (
    *("env", "env_kwargs", "member_env_kwargs", "eval_env_kwargs"),
    *("max_episode_steps", "eval_max_episode_steps"),
)
"""All other settings are the method's."""


class Place(NamedTuple):
    task: str
    method: str


def places(groups: Sequence[RunGroup]) -> dict[RunGroup, Place]:
    """A method is an algorithm, with its preset and those given settings that tell it from another on some task.

    So a setting that only differs between tasks, such as `steps`, makes no other method.
    """
    tasks = _task_names(groups)
    telling = {
        algo: _telling(own, tasks) for algo, own in _by(lambda one: one.value_of("algo"), groups).items()
    }
    found = {one: Place(tasks[one], _name(one, "algo", telling[one.value_of("algo")])) for one in groups}
    counts = collections.Counter(found.values())
    # What is left are runs that differ in their code, or have the same seed.
    return {
        group: place._replace(method=f"{place.method} ({group.name})") if counts[place] > 1 else place
        for group, place in found.items()
    }


def _telling(groups: Sequence[RunGroup], tasks: Mapping[RunGroup, str]) -> set[str]:
    """The settings that name one algorithm's methods. One that would split a column needlessly is left out."""

    def columns(keys: set[str]) -> int:
        return len({_name(group, "algo", keys) for group in groups})

    def cells(keys: set[str]) -> int:
        return len({(tasks[group], _name(group, "algo", keys)) for group in groups})

    differing = {key for rivals in _by(tasks.__getitem__, groups).values() for key in _differing(rivals)}
    telling = {"preset"}
    for key in sorted(differing, key=lambda key: (columns({key}), key in LENGTHS, key)):
        if cells({*telling, key}) > cells(telling) or columns({*telling, key}) == columns(telling):
            telling.add(key)
    return telling


def _task_names(groups: Sequence[RunGroup]) -> dict[RunGroup, str]:
    of_env = _by(lambda group: group.value_of("env"), groups)

    def identity(group: RunGroup) -> frozenset:
        run = group.runs[0]
        # An id has a checksum only if its package was imported by then. So only two that differ tell tasks apart.
        known = {fact for one in of_env[group.value_of("env")] for fact in one.runs[0].checksums.items()}
        versions = collections.Counter(key for key, _ in known)
        facts = [*run.compared.items(), *(fact for fact in run.checksums.items() if versions[fact[0]] > 1)]
        return frozenset(fact for fact in facts if fact[0].partition(".")[0] in _OF_THE_TASK)

    taken: collections.Counter[str] = collections.Counter()
    names: dict[RunGroup, str] = {}
    for alike in _by(identity, groups).values():
        differing = _differing(of_env[alike[0].value_of("env")])
        name = _name(alike[0], "env", {key for key in differing if key.partition(".")[0] in _OF_THE_TASK})
        taken[name] += 1
        names |= dict.fromkeys(alike, name if taken[name] == 1 else f"{name} ({taken[name]})")
    return names


def _by(key: Callable[[RunGroup], Any], groups: Sequence[RunGroup]) -> dict[Any, list[RunGroup]]:
    found = collections.defaultdict(list)
    for group in groups:
        found[key(group)].append(group)
    return found


def _differing(groups: Sequence[RunGroup]) -> set[str]:
    keys = {key for group in groups for key in group.runs[0].compared}
    return {key for key in keys if len({group.value_of(key) for group in groups}) > 1}


def _name(group: RunGroup, setting: str, keys: set[str]) -> str:
    """Such as `ppo, clip=0.1`."""
    run = group.runs[0]
    keys = keys - {"workspace", *["population"] * run.members_are_seeds}
    prefix = "env_kwargs." if setting == "env" else f"{run.config.section}."
    given = sorted(key for key in keys & run.compared.keys() if run.was_given(key))
    settings = [f"{key.removeprefix(prefix)}={group.value_of(key)}" for key in given]
    return ", ".join([str(group.value_of(setting)), *settings])


class Cell(NamedTuple):
    """One method on one task."""

    scores: np.ndarray
    """[seeds] with NaN for one that has none."""
    luck: float
    mean: Estimate
    step: int
    is_finished: bool
    are_seeds: bool
    failed_episodes: int

    @classmethod
    def of(cls, result: Result) -> Self:
        scores = np.array(result.counted or [result.chosen.value if result.chosen else np.nan], float)
        mean = statistics.bounded(statistics.mean(scores, result.luck), result.measure, scores)
        is_finished = all(run.folder.finished_at is not None for run in result.group.runs)
        are_seeds = result.are_seeds and bool(result.counted)
        failed = sum(result.failures.values()) - result.failures["diverged"]
        return cls(scores, result.luck, mean, result.steps[0], is_finished, are_seeds, failed)


@dataclasses.dataclass(frozen=True)
class Table:
    """One measure, by task and method."""

    measure: str
    cells: Mapping[Place, Cell]
    tasks: list[str]
    methods: list[str]

    @property
    def tied_tasks(self) -> list[str]:
        """Those on which all seeds of all methods have one score, so that they have no scale."""
        return [task for task in self.tasks if not np.less(*self._span(task))]

    def aggregates(self) -> dict[str, dict[str, Estimate]]:
        """By statistic, of each method with scores on all tasks. On each, the lowest seed has 0 and the highest 1."""
        tied = self.tied_tasks
        spans = {task: self._span(task) for task in self.tasks if task not in tied}
        if len(self.tasks) < 2 or not spans:
            return {}
        scaled = {}
        for method in self.methods:
            if all(Place(task, method) in self.cells for task in spans):
                pairs = [self._scaled(self.cells[Place(task, method)], *spans[task]) for task in spans]
                scores, luck = zip(*pairs, strict=True)
                if np.isfinite(np.concatenate(scores)).all():
                    scaled[method] = scores, luck
        return {
            name: {method: statistic(*own) for method, own in scaled.items()}
            for name, statistic in AGGREGATES.items()
            if scaled
        }

    def _span(self, task: str) -> tuple[float, float]:
        scores = np.concatenate(
            [[np.nan], *(one.scores for at, one in self.cells.items() if at.task == task)]
        )
        return np.fmin.reduce(scores), np.fmax.reduce(scores)

    def _scaled(self, cell: Cell, lowest: float, highest: float) -> tuple[np.ndarray, float]:
        """A seed that has no return counts as the lowest. Of other measures, the bad end is unknown."""
        scores = (cell.scores - lowest) / (highest - lowest)
        is_return = self.measure.endswith("return_mean")
        return np.nan_to_num(scores) if is_return else scores, cell.luck / (highest - lowest)


def tables(groups: Sequence[RunGroup], results: Sequence[Result]) -> list[Table]:
    """Of the return, and of what runs are ranked by. Each is of evaluation, unless fewer groups have that."""
    found = places(groups)
    configs = [run.config for group in groups for run in group.runs]
    ranked = [score_name(config.rank_by) for config in configs if config.rank_by != "return"]
    chosen = [config.best_by.removeprefix("eval_") for config in configs if config.best_by]
    having = collections.Counter(result.measure for result in results)
    tasks = list(dict.fromkeys(place.task for place in found.values()))
    methods = list(dict.fromkeys(place.method for place in found.values()))
    made = []
    for name in dict.fromkeys(["return_mean", "rating", *ranked, *chosen]):
        measure = max(f"eval_{name}", name, key=having.__getitem__)
        if cells := {found[one.group]: Cell.of(one) for one in results if one.measure == measure}:
            made.append(Table(measure, cells, tasks, methods))
    return made
