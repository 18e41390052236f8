"""Keeps a run's results when it is started by `ray job submit`. Nothing here imports Ray."""

import itertools
import os
from pathlib import Path

from corral.errors import ConfigError, warn
from corral.pool.cluster.connection import is_in_job

_CACHE_FOLDERS = ("runtime_resources", "working_dir_files")
"""Ray unpacks a job's `--working-dir` below these two, and deletes it some time after the job."""
_STOP_WAIT_VARIABLE = "RAY_JOB_STOP_WAIT_TIME_S"


def is_in_cache(path: Path) -> bool:
    """Whether `path` is in a folder that Ray may delete."""
    return _CACHE_FOLDERS in itertools.pairwise(Path(os.path.realpath(path)).parts)


def default_parent() -> Path:
    """The folder that holds the runs which have no `out`."""
    usual = Path("runs")
    return Path.home() / "corral-runs" if is_in_cache(usual) else usual


def warn_of_default_place(folder: Path) -> None:
    """Say where a run with no `out` has gone, if that is not under `runs`."""
    if is_in_cache(Path("runs")):
        warn(
            f"Ray deletes a job's working folder, so the results go to {folder} on this node. "
            "If the node's disk does not last, set out to an absolute path on one that does."
        )


def require_lasting(folder: Path) -> None:
    """Before training in `folder`: refuse one that Ray will delete, and say if a stop may cut a save short."""
    if is_in_cache(folder):
        raise ConfigError(
            f"{folder} is in a job's working folder, which Ray deletes, so the results would be lost. "
            "Keep the run at an absolute path outside it."
        )
    if is_in_job() and _STOP_WAIT_VARIABLE not in os.environ:
        warn(
            "`ray job stop` kills a job after 3 s. If saving takes longer, the run resumes from an earlier "
            "snapshot. To allow more time, submit the job with: "
            f"""--runtime-env-json '{{"env_vars": {{"{_STOP_WAIT_VARIABLE}": "120"}}}}'"""
        )
