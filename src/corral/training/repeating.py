"""What becomes of a command whose `out` holds a run already: if it is the same command, it goes on with that run."""

from pathlib import Path
from typing import Any

import numpy as np

from corral import storage
from corral.algorithms.config import Config
from corral.config.population import score_name
from corral.config.stored_defaults import defaults_in
from corral.errors import ConfigError
from corral.runs import commands, provenance
from corral.runs.commands import PLACEMENT, Command
from corral.runs.folder import RunFolder, group_names
from corral.runs.metrics import last_rows
from corral.runs.stored_settings import FROM_PYTHON
from corral.training.run import RowOfMetrics, Run

_GIVEN_AGAIN = (*FROM_PYTHON, "eval_env_kwargs", "callbacks", "workspace", "log_to")
"""What the folder may lack, or would have to be trusted for."""


class FinishedUnsaved(ConfigError):
    """The run is finished, and has no snapshot from which a `Training` could be made."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"{run.folder} is finished already, at step {run.step:,}. It kept no snapshot.")
        self.run = run


def require_same_run(folder: RunFolder, command: Command) -> None:
    if group_names(folder.path):
        raise ConfigError(
            f"{folder.path} holds a spread population, and is never overwritten. Choose another out, or go on "
            f"with: {commands.resuming_line(folder.path)}"
        )
    commands.require_same(folder.path, command, commands.as_text(folder.trained_config()), free=PLACEMENT)


def require_same_env(folder: RunFolder, changes: list[str]) -> None:
    if changes:
        raise commands.other_command(folder.path, changes)


def require_unfinished(folder: RunFolder) -> None:
    """For a run that keeps no snapshots."""
    if (step := folder.finished_at) is not None:
        require_same_env(folder, provenance.edited_files(folder))
        raise FinishedUnsaved(as_logged(folder, step))


def changes_for_resuming(folder: RunFolder, config: Config, command: Command) -> dict[str, Any]:
    """The command's own code, and its placement, but for what it leaves to Corral now as it did before."""
    chosen = {key.partition(".")[0] for key in command.settings}
    defaults = defaults_in(Path(folder, "config.toml")) - chosen
    keys = [
        *(key for key in _GIVEN_AGAIN if key in chosen),
        *(key for key in PLACEMENT if key not in defaults),
    ]
    return {key: getattr(config, key) for key in keys}


def as_logged(folder: RunFolder, step: int) -> Run:
    """Where a run that has finished at `step` stands, by its last row of metrics."""
    config = folder.trained_config()
    row = RowOfMetrics(last_rows(folder, config.population))
    unknown = np.full(config.population, np.nan)
    returns = row.get("return_mean", unknown)
    scores = (
        returns
        if config.ranking == "return"
        else row.get(score_name(config.rank_by), row.get("rating", unknown))
    )
    start = next((one for one in storage.read_lines(Path(folder, "events.jsonl")) if "engine" in one), {})
    return Run(
        folder=folder.path,
        step=step,
        steps=step,
        returns=tuple(returns.tolist()),
        scores=tuple(scores.tolist()),
        best_member=int(np.fmax(config.rank_sign * scores, -np.inf).argmax()),
        restarts=0,
        engine=start.get("engine", ""),
        device=start.get("device", ""),
        workers=len(start.get("workers", ())),
        elapsed_s=0.0,
        steps_per_s=0.0,
        simulation_share=0.0,
        learning_share=0.0,
        rank_by=config.ranking,
        members_are_seeds=config.members_are_seeds,
        assumed=folder.assumed(),
        metrics=row,
    )
