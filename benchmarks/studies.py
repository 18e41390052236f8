"""What the long studies share: runs that are taken up where they were left."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import corral

EPISODES = 50


def finished(folder: Path, **settings: Any) -> Path:
    """Train, or go on training, until the run in `folder` is complete."""
    if any(folder.glob("snapshots/step-*")):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The run is already at")
            return corral.resume(folder).folder
    shutil.rmtree(folder, ignore_errors=True)
    return corral.train(corral.Config(out=folder, **settings)).folder


def fresh_return(folder: Path, member: int | None = None) -> float:
    """Of the newest policy's most likely actions, on episodes that training never saw."""
    return corral.evaluate(folder, EPISODES, member=member, snapshot="last").mean_return
