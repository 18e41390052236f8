"""`evaluate`: scores one policy, or the members of several runs, and sums the scores up over seeds."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corral.config import values
from corral.config.population import checked_member
from corral.config.settings import checked
from corral.errors import ConfigError
from corral.learning.episodes import mean_and_count
from corral.reporting import markup, page, plain_text, statistics, study, study_page
from corral.reporting.comparison import Entry, RunGroup, grouped, names_of
from corral.reporting.outputs import Findings, checked_output
from corral.reporting.results import Outcome, Result
from corral.runs.folder import RunFolder
from corral.runs.snapshots import Snapshot
from corral.runs.stored_settings import CODE
from corral.runs.studies import Named, named_runs
from corral.runs.trust import require_for_evaluation
from corral.terminal import printable
from corral.training.evaluation import measures
from corral.training.evaluation.evaluator import STEP_CAP, Evaluation
from corral.training.evaluation.scoring import Scored, score

SAMPLED_RETURN = "eval_sampled_return_mean"


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Sequence[Evaluation]):
    """The `Evaluation` of each member that played. Printed, or as a notebook cell's value, it shows statistics."""

    evaluations: list[Evaluation]
    runs: list[str]
    """The name of each one's run."""
    findings: Findings
    remarks: list[str]

    @property
    def results(self) -> list[dict[str, Any]]:
        """The statistics of each measure over each group of seeds, as `corral eval --json` gives them."""
        return json.loads(self.findings.as_text(".json"))["results"]

    def save(self, out: str | Path) -> None:
        """Write FILE.csv, FILE.tex, FILE.json or FILE.html. A folder gets all of these, and the figures."""
        self.findings.write(checked_output(out))

    def __getitem__(self, index: Any) -> Any:
        return self.evaluations[index]

    def __len__(self) -> int:
        return len(self.evaluations)

    def __repr__(self) -> str:
        return "\n".join([*plain_text.lines(self.findings), *map(printable, self.remarks)])

    def _repr_html_(self) -> str | None:
        return page.framed(self.findings.body) if self.findings.is_study else None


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


def evaluate(
    folder: str | Path | Iterable[str | Path],
    episodes: int = 10,
    *,
    member: int | str | None = None,
    snapshot: str | int | None = None,
    deterministic: bool = True,
    video: str | Path | None = None,
    trust: bool = False,
    **settings: Any,
) -> Any:
    """Score the policy that `load` gives, by its most likely actions or else by sampled ones: an `Evaluation`.

    With `member="all"`, a list of folders or a study, the result is a sequence of them, which prints as a table of
    statistics over seeds and has `results` and `save(out)`.
    `settings` override the run's, for example `seed` or `env`. Where runs had different classes of a notebook, give
    those by their names, as in `env={"Reach": Reach, "Push": Push}`. `trust` is that of `load`.
    """
    named = named_runs([folder])
    deterministic = checked("deterministic", deterministic, values.switch)
    if member == "all" or named.is_study or not isinstance(folder, str | os.PathLike):
        if video is not None:
            raise ConfigError("video records one member of one run. Name that run's folder, and its member.")
        return compare(named, episodes, member, snapshot, settings, deterministic, trust)
    run = RunFolder.open(folder)
    saved = run.snapshots.open(snapshot)
    require_for_evaluation(run, saved, trust, settings)
    members = [run.chosen_member(saved, member)]
    return score(run, saved, members, episodes, settings, deterministic, video).evaluations[0]


def compare(
    named: Named,
    episodes: int,
    member: int | str | None,
    snapshot: str | int | None,
    settings: Mapping[str, Any],
    deterministic: bool | None,
    trust: bool,
) -> Comparison:
    """`member` is a number, "all", or None for each run's best, but all in a study. `deterministic` is `score`'s."""
    member = "all" if member is None and named.is_study else member
    whose = "member's newest policy" if member == "all" and snapshot is None else "member"
    folders = RunFolder.open_several(named.paths, whole_spreads=member == "all")
    runs = [Entry(folder, name) for folder, name in zip(folders, names_of(folders), strict=True)]
    groups = grouped(runs)
    # Statistics over seeds are of the method, which a choice among its policies would flatter.
    if snapshot is None and (member == "all" or len(groups) < len(runs)):
        snapshot = "last"
    saved = {run: run.folder.snapshots.open(snapshot) for run in runs}
    tasks = {run: place.task for group, place in study.places(groups).items() for run in group.runs}
    if named.is_study and "env" in settings:
        _require_own_envs(tasks, settings["env"])
    given = {run: _settings_for(run, tasks, settings) for run in runs}
    if len({*map(_env_of, runs)}) > 1:
        _require_unsaved_envs(tasks, given)
    for run in runs:
        require_for_evaluation(run.folder, saved[run], trust, given[run])
    played = {run: _play(run, saved[run], episodes, member, given[run], deterministic) for run in runs}
    evaluations = [(run.name, one) for run, own in played.items() for one in own.scored.evaluations]
    if not evaluations:  # This raises the error that says what to do about a divergence.
        folders[0].chosen_member(saved[runs[0]], played[runs[0]].diverged[0])
    names = measures.measures_of([one for _, one in evaluations])
    if any(own.scored.sampled and measures.differ_clearly(*own.scored) for own in played.values()):
        names.insert(1, SAMPLED_RETURN)
    results = [_result(group, name, played) for name in names for group in groups]
    results = [one for one in results if one.samples or one.measure == measures.RETURN]
    remarks = [*_remarks(evaluations, whose)]
    draw = functools.partial(_page, remarks)
    findings = Findings(groups=groups, results=results, is_study=named.is_study, draw=draw)
    return Comparison([one for _, one in evaluations], [name for name, _ in evaluations], findings, remarks)


def capped_in_words(episodes: int) -> str:
    return f"{episodes} episodes were stopped at {STEP_CAP:,} steps. Set a limit with --max-episode-steps."


def _remarks(evaluations: Sequence[tuple[str, Evaluation]], whose: str) -> Iterator[str]:
    counts = sorted({one.episodes for _, one in evaluations})
    manner = "" if evaluations[0][1].deterministic else ", with sampled actions"
    yield f"Each {whose} played {' or '.join(map(str, counts))} episode{'s' * (counts != [1])}{manner}."
    yield from (f"{name}: {one.reason}" for name, one in evaluations if one.reason)
    if capped := sum(one.capped for _, one in evaluations):
        yield capped_in_words(capped)


def _page(remarks: Sequence[str], findings: Findings) -> Iterator[page.Part]:
    yield f"<h1>Corral evaluation</h1><p>{markup.text(' '.join(remarks))}</p>"
    yield from study_page.sections(findings.tables, study_page.final_scores)


def _require_own_envs(tasks: Mapping[Entry, str], env: Any) -> None:
    """A row of a study's table is named for the env that its runs trained on, so no env may serve two."""
    by_name = env if isinstance(env, Mapping) else {getattr(env, "__name__", ""): env}
    is_for_all = not isinstance(env, Mapping) and not any(run.compared["env"] in by_name for run in tasks)
    served: dict[str, Entry] = {}
    for run, task in tasks.items():
        key = task if task in by_name else run.compared["env"]
        if is_for_all or key in by_name:
            first = served.setdefault("" if is_for_all else key, run)
            if _env_of(first) != _env_of(run):
                raise ConfigError(
                    printable(
                        f"env would serve both {first.name} and {run.name}, which trained on different envs. Name one "
                        f"task's runs. In Python, give each task its own: env={{{tasks[first]!r}: ..., {task!r}: ...}}."
                    )
                )


def _require_unsaved_envs(tasks: Mapping[Entry, str], given: Mapping[Entry, Mapping[str, Any]]) -> None:
    unsaved = {run: task for run, task in tasks.items() if "env" in run.folder.unsaved()}
    if lacking := [run for run in unsaved if "env" not in given[run]]:
        entries = ", ".join(f"{task!r}: ..." for task in dict.fromkeys(unsaved.values()))
        raise ConfigError(
            printable(
                f"The env of {lacking[0].name} could not be written down. In Python, give each task its own: "
                f"env={{{entries}}}."
            )
        )


def _env_of(run: Entry) -> tuple[str, str | None]:
    return run.compared["env"], run.checksums.get("env")


def _settings_for(run: Entry, tasks: Mapping[Entry, str], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Code that some of the runs had under its name goes only to those. An env may go by its task's name too."""
    own = dict(settings)
    for key in {"env", *CODE} & settings.keys():
        code, name = settings[key], getattr(settings[key], "__name__", "")
        if isinstance(code, Mapping) or any(other.compared.get(key) == name for other in tasks):
            by_name = code if isinstance(code, Mapping) else {name: code}
            del own[key]
            wanted = tasks[run] if key == "env" and tasks[run] in by_name else run.compared.get(key)
            if wanted in by_name:
                own[key] = by_name[wanted]
    return own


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
    table = measures.by_episode([one for _, one in rows], measures.RETURN if is_sampled else measure)
    outcomes = {}
    for run in group.runs:
        own = played[run]
        scores = dict.fromkeys(own.members, math.nan)
        counts = {member: {"diverged": 1} for member in own.diverged}
        for (owner, one), of_episodes in zip(rows, table, strict=True):
            if owner is run:
                scores[one.member], counts[one.member] = _score_and_counts(one, of_episodes)
        shared = [row for (owner, _), row in zip(rows, table, strict=True) if played[owner].seed == own.seed]
        luck = statistics.shared_luck(shared) if shared else 0.0
        outcomes[run] = Outcome(own.step, scores, own.chosen, own.merit, counts, own.seed, luck)
    return Result.of(group, measure, outcomes)


def _score_and_counts(evaluation: Evaluation, of_episodes: np.ndarray) -> tuple[float, dict[str, int]]:
    mean, count = mean_and_count(of_episodes)
    counts = {"non_finite": evaluation.non_finite, "crashed": evaluation.crashed, "diverged": 0}
    return float(mean), counts | ({"count": int(count)} if count < len(of_episodes) else {})
