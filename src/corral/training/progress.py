"""Where a run stands, in words: for a terminal and for a notebook alike."""

import contextlib
import datetime
import math
import os
import shlex

import numpy as np

from corral.reporting import statistics
from corral.reporting.results import luck_key
from corral.reporting.statistics import number
from corral.training.run import Run


def opening(run: Run) -> str:
    members, workers = counted(len(run.returns), "member"), counted(run.workers, "worker")
    if run.step >= run.steps:
        return f"{folder(run)} has trained {members} to step {run.step:,}."
    start = f", going on from step {run.step:,}" if run.step else ""
    return (
        f"Training {members} on {workers}, with the {run.engine} engine on {run.device}{start}. "
        f"Results go to {folder(run)}"
    )


def summaries(run: Run, then: Run | None, in_full: bool = False) -> list[tuple[str, str]]:
    """Each measure that has a value, and that value: over the seeds, or else of the best member.

    `then` is where the run stood at its latest evaluation.
    """
    texts = {}
    if then:
        for name, key in ((run.rank_by, f"eval_info/{run.rank_by}"), ("return", "eval_return_mean")):
            if key in then.metrics:
                label = f"evaluation {name} at step {then.step:,}"
                luck = np.fmax.reduce(then.metrics.get(luck_key(key), [np.nan]))
                texts[label] = _summary(then, name, then.metrics[key], in_full, luck)
    texts[ranking(run)] = _summary(run, run.rank_by, np.array(run.scores), in_full)
    if not is_self_play(run):  # What one side wins the other loses.
        texts["recent return"] = _summary(run, "return", np.array(run.returns), in_full)
    return [(name, text) for name, text in texts.items() if text]


def has_seeds(run: Run) -> bool:
    return run.members_are_seeds and len(run.returns) > 1


def is_self_play(run: Run) -> bool:
    return run.rank_by == "rating" and "rating" in run.metrics


def ranking(run: Run) -> str:
    return "rating" if is_self_play(run) else f"recent {run.rank_by}"


def _summary(run: Run, measure: str, values: np.ndarray, in_full: bool, luck: float = 0.0) -> str:
    """`luck` is that of any episodes which the seeds shared."""
    if not has_seeds(run):
        value = values[run.best_member]
        whose = f" (member {run.best_member}, chosen)" if len(values) > 1 else ""
        return number(value) + whose if math.isfinite(value) else ""
    if missing := np.count_nonzero(~np.isfinite(values)):
        return f"{missing} of {len(values)} seeds without a score" if missing < len(values) else ""
    parts = [f"mean {statistics.bounded(statistics.mean(values, luck), measure, values)}"]
    if len(values) >= statistics.FEWEST_TRIMMED:
        name = "interquartile mean" if in_full else "IQM"
        trimmed = statistics.interquartile_mean(values, luck)
        parts.append(f"{name} {statistics.bounded(trimmed, measure, values)}")
    if in_full:
        parts.append(f"over {len(values)} seeds" + (" with 95% intervals" if math.isfinite(luck) else ""))
    return ", ".join(parts)


def position(run: Run) -> str:
    if run.step >= run.steps:  # The last fragment may have gone past them.
        return f"100% {run.step:,} steps"
    goal = "" if run.minutes else f" / {run.steps:,}"
    done = f"{100 * run.step // run.steps:3}% {run.step:,}{goal} steps"
    if run.remaining_s is None:
        return done
    return f"{done}, {duration(run.remaining_s)} left"


def speed(run: Run) -> str:
    restarts = f", {counted(run.restarts, 'restart')}" if run.restarts else ""
    shares = f"simulation {run.simulation_share:.0%}, learning {run.learning_share:.0%}"
    return f"{run.steps_per_s:,.0f} steps/s, {shares}{restarts}"


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e12))))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def folder(run: Run) -> str:
    names = [str(run.folder)]
    with contextlib.suppress(FileNotFoundError):  # The current folder may be gone.
        names.insert(0, os.path.relpath(run.folder))
    return shlex.quote(min(names, key=len))
