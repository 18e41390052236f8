"""Decides whether a stored run can go on, from which snapshot, and with which settings."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral.algorithms.config import Config
from corral.config.algorithms import FALLING
from corral.config.literals import LEFT_OUT
from corral.config.run import LENGTHS, RESUMABLE
from corral.config.settings import suggestion
from corral.errors import ConfigError, SnapshotError, warn
from corral.learning.clock import TimeSpent
from corral.learning.datasets import CHECKSUM
from corral.pbt.workspace import Workspace, claim
from corral.runs import edits
from corral.runs.folder import RunFolder, group_names
from corral.runs.snapshots import Snapshot
from corral.runs.stored_settings import FROM_PYTHON
from corral.runs.trust import require_for_resuming


def open_run(folder: str | Path, changes: Mapping[str, Any]) -> RunFolder:
    if unknown := sorted(changes.keys() - {*RESUMABLE, *FROM_PYTHON}):
        raise ConfigError(
            f"A resumed run cannot change {unknown[0]}.{suggestion(unknown[0], RESUMABLE)} "
            f"It can: {', '.join(RESUMABLE)}."
        )
    if group_names(folder):
        raise ConfigError(f"{folder} holds a spread population, which cannot be steered. Use corral.resume.")
    return RunFolder.open(folder)


def starting_point(
    run: RunFolder, snapshot: str | int | None, changes: Mapping[str, Any], trust: bool
) -> tuple[Config, Snapshot]:
    saved = run.snapshots.open("last" if snapshot is None else snapshot, with_chunks=True)
    require_for_resuming(run, saved, trust, changes)
    config = run.config_with(changes)
    _require_same_env(run, config, changes)
    edits.require_trainable(run.edits())
    if bool(config.demonstrations) != (CHECKSUM in saved.groups["learner"]):
        raise ConfigError(
            "A resumed run may be told where its demonstrations have moved, but cannot take up or drop any. "
            "Start a new run from it, with init."
        )
    if all(saved.details["diverged"]) and not config.workspace:  # Else other groups can help.
        raise SnapshotError(
            f"Every member had diverged by step {saved.step:,}. {run.snapshots.advice_after_divergence()}"
        )
    if config.workspace:
        config = _in_workspace(config, run.trained_config().workspace)
    return config, saved


def _require_same_env(run: RunFolder, config: Config, changes: Mapping[str, Any]) -> None:
    """The env and its parts may be passed again, to supply what the folder could not write down."""
    unsaved = run.unsaved()
    for edit in edits.between(run.written_config(), config):
        is_supplied = edit.setting in unsaved or edit.trained is LEFT_OUT
        if edit.setting in changes and not is_supplied:
            raise ConfigError(
                f"A resumed run cannot change {edit.setting}: {edit}. "
                "If it has only moved, edit config.toml, and resume with --trust."
            )


def check_length(config: Config, saved: Snapshot, changes: Mapping[str, Any]) -> None:
    """Say so if nothing is left to do, or if the schedules change."""
    spent = TimeSpent.stored_in(saved.details)
    length = _length(config.steps, config.minutes)
    planned = _length(saved.details["steps"], saved.details.get("minutes"))
    ends = []
    if saved.step >= config.step_limit:
        ends.append(f"The run is already at step {saved.step:,}. To train further, give a larger steps.")
    if spent.share_of(config.minutes) == 1:
        ends.append(
            f"The run has already taken {_in_minutes(spent.total_s / 60)}. To train further, give more minutes."
        )
    if ends and length != planned and changes.keys() & {*LENGTHS}:
        raise ConfigError(" ".join(ends))
    if ends and not saved.details.get("unlogged"):
        warn(" ".join(ends))
    if not ends and length != planned and getattr(config.algorithm, "learning_rate_schedule", "") in FALLING:
        warn(
            f"The learning rate now falls to 0 over {length}, not {planned}. Its schedule is stretched to fit."
        )


def _length(steps: int | None, minutes: float | None) -> str:
    limits = [f"{steps:,} steps"] if steps else []
    return " or ".join(limits + ([_in_minutes(minutes, digits=6)] if minutes else []))


def _in_minutes(minutes: float, digits: int = 3) -> str:
    number = f"{minutes:.{digits}g}"
    return f"{number} minute{'s' * (number != '1')}"


def _in_workspace(config: Config, earlier_workspace: str | None) -> Config:
    """A workspace may have moved. A run that had none joins one under its own seed, which cannot change."""
    shared = Path(str(config.workspace)).resolve()
    if earlier_workspace is None and (seed := claim(shared, config.seed)) != config.seed:
        Workspace(shared, seed).give_up()
        raise ConfigError(
            f"{shared} has a group with the seed {config.seed} already. Name another workspace."
        )
    return dataclasses.replace(config, workspace=str(shared))
