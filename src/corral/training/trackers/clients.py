"""Each tracker, through its own client. The client's own variables say where it logs, and as whom."""

import dataclasses
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from corral.terminal import redacted

_PROJECT = "corral"


class Point(NamedTuple):
    step: int
    time_s: float
    values: Mapping[str, float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Introduction:
    """What a tracker is told about a run."""

    folder: Path
    settings: Mapping[str, Any]
    """By their full keys, such as `ppo.clip`."""
    run_id: str | None
    """The tracker's own name for the run, if its variable gives one, or the run has logged there before."""


class Client(Protocol):
    run_id: str

    def send(self, points: Sequence[Point]) -> None: ...

    def finish(self, has_failed: bool) -> None: ...


class WandbClient:
    def __init__(self, run: Introduction) -> None:
        import wandb

        sys.argv[1:] = map(redacted, sys.argv[1:])  # It sends the command line, and has no setting for that.
        # In a sweep, the user's program has already begun the run that the variable names, and ends it too.
        self._is_users = wandb.run is not None and wandb.run.id == run.run_id
        users: Any = wandb.run
        self._run = users if self._is_users else self._begin(run)
        self.run_id: str = self._run.id
        self._run.config.update(dict(run.settings), allow_val_change=True)
        # Its own steps must rise, and a run that is resumed from a snapshot goes back.
        self._run.define_metric("*", step_metric="step")

    @staticmethod
    def _begin(run: Introduction) -> Any:
        import wandb

        may_have_a_name = run.run_id and run.run_id == os.environ.get("WANDB_RUN_ID")
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", None if may_have_a_name else run.folder.name),
            dir=os.environ.get("WANDB_DIR", run.folder),
            id=run.run_id or uuid.uuid4().hex[:12],
            resume="allow" if run.run_id else None,
            reinit="create_new",  # The user's program may have a run of its own.
            settings=wandb.Settings(console="off", quiet=True),
        )

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            self._run.log({"step": point.step, **point.values})

    def finish(self, has_failed: bool) -> None:
        if not self._is_users:
            self._run.finish(exit_code=int(has_failed))


class MlflowClient:
    _MOST_NAME_CHARACTERS = 250
    _MOST_VALUE_CHARACTERS = 5000

    def __init__(self, run: Introduction) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        self._client = mlflow.MlflowClient()
        stored = self._find(run.run_id) or self._client.create_run(
            self._experiment(), run_name=run.folder.name
        )
        self.run_id: str = stored.info.run_id
        self._client.update_run(self.run_id, status="RUNNING")
        known = stored.data.params
        texts = {
            self._name(key): str(one)[: self._MOST_VALUE_CHARACTERS] for key, one in run.settings.items()
        }
        self._client.log_batch(
            self.run_id,
            params=[Param(key, text) for key, text in texts.items() if key not in known],
            # A parameter can never change.
            tags=[
                RunTag(f"resumed.{key}", text) for key, text in texts.items() if known.get(key, text) != text
            ],
        )

    def send(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(self._name(key), value, int(point.time_s * 1000), point.step)
            for point in points
            for key, value in point.values.items()
        ]
        self._client.log_batch(self.run_id, metrics)

    def finish(self, has_failed: bool) -> None:
        self._client.set_terminated(
            self.run_id, "FAILED" if has_failed else "FINISHED", int(time.time() * 1000)
        )

    def _find(self, run_id: str | None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            return run_id and self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _experiment(self) -> str:
        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return number
        from mlflow.exceptions import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        try:
            found = self._client.get_experiment_by_name(name)
            return found.experiment_id if found else self._client.create_experiment(name)
        except MlflowException:  # Another run of a sweep may have just made it.
            if found := self._client.get_experiment_by_name(name):
                return found.experiment_id
            raise

    def _name(self, key: str) -> str:
        """MLflow takes few characters, and no name that would be an odd path."""
        parts = re.sub(r"[^\w./ -]", "_", key[: self._MOST_NAME_CHARACTERS]).split("/")
        return "/".join(part if part.strip(".") else "_" for part in parts)


class Tracker(NamedTuple):
    connect: Callable[[Introduction], Client]
    packages: str
    """What to install for it."""
    run_variable: str
    """In which a scheduler names the run to log to."""


TRACKERS = {
    "wandb": Tracker(WandbClient, "wandb", "WANDB_RUN_ID"),
    "mlflow": Tracker(MlflowClient, "mlflow-skinny sqlalchemy alembic", "MLFLOW_RUN_ID"),
}
"""By the name of the client's module."""
