"""`teacher`: finds the agent that a run imitates, and keeps a copy of it in the run's folder for resuming."""

import dataclasses
from pathlib import Path

from corral import storage
from corral.algorithms.config import Config
from corral.policy.trained import Trained
from corral.runs.folder import TEACHER, RunFolder
from corral.runs.snapshots import Snapshot, read_snapshot, write_snapshot
from corral.runs.trust import require_for_policy, signed
from corral.training.stored_agents import stored_agent


def named_teacher(config: Config, trust: bool) -> tuple[Config, Trained | None]:
    """The agent that `teacher` names, and the config with its whole path."""
    if config.teacher is None:
        return config, None
    if not isinstance(config.teacher, str):
        return config, config.teacher.as_policy().trained
    path = Path(config.teacher)
    if path.name == TEACHER and storage.is_file(path / "snapshot.json"):
        teacher = kept_teacher(RunFolder.open(path.parent), trust)
    else:
        teacher = stored_agent("teacher", config.teacher, trust).agent
    return dataclasses.replace(config, teacher=str(storage.real_path(path))), teacher


def keep_teacher(run: RunFolder, teacher: Trained) -> None:
    """Only what acts is kept."""
    copy = Snapshot(
        step=0, policy=teacher.spec, best_member=0, groups={"weights": teacher.weights}, details={}
    )
    write_snapshot(Path(run, TEACHER), signed(copy))


def kept_teacher(run: RunFolder, trust: bool) -> Trained:
    copy = read_snapshot(Path(run, TEACHER))
    require_for_policy(run, copy, trust)
    return Trained(copy.policy, copy.groups["weights"], {})
