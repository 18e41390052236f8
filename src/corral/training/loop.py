"""`train` and `resume`: the one loop, for every algorithm."""

import contextlib
import dataclasses
import math
import shlex
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from corral.config.files import read_settings
from corral.config.run import RESUMABLE, Config
from corral.config.settings import suggestion
from corral.errors import ConfigError, CorralWarning, PlacementError, SimulatorError
from corral.pool.incident import Incident
from corral.pool.supervisor import IncidentHandler, warn_of_incident
from corral.runs.folder import RunFolder, group_names
from corral.runs.snapshots import Snapshot
from corral.runs.workspace import Workspace, claim
from corral.training import selection
from corral.training.evaluator import Evaluator
from corral.training.interrupts import Interrupts, Stop
from corral.training.journal import Journal, Run
from corral.training.saving import Saver
from corral.training.trainer import Trainer

OnProgress = Callable[[Run], None] | None
_FROM_PYTHON = ("env", "env_kwargs", "wrappers", "encoder")
"""What a run folder may have been unable to write down."""


def train(config: Config, on_progress: OnProgress = None) -> Run:
    """Train to `config.steps`, and return where the run ended. `on_progress` hears of every row of metrics."""
    if not isinstance(config, Config):
        raise ConfigError(
            f"train takes a Config, not {config!r}. Write corral.train(corral.Config(env=...))."
        )
    folder = RunFolder.create(config)
    workspace = None
    try:
        with folder.locked():
            if config.workspace:
                shared = Path(config.workspace).resolve()
                config = dataclasses.replace(config, workspace=str(shared), seed=claim(shared, config.seed))
                workspace = Workspace(shared, config.seed)
            return _run(folder, config, None, on_progress)
    except (ConfigError, PlacementError, KeyboardInterrupt):
        if not (folder.path / "events.jsonl").exists():  # Refused, or interrupted, before anything happened.
            folder.discard()
            if workspace:
                workspace.give_up()
        raise


def resume(
    folder: str | Path, *, snapshot: str | int | None = None, on_progress: OnProgress = None, **settings: Any
) -> Run:
    """Go on from a run's newest sound snapshot, or the one given. `settings` may change `steps`, or how it runs."""
    for name in sorted(settings.keys() - {*RESUMABLE, *_FROM_PYTHON}):
        raise ConfigError(
            f"A resumed run cannot change {name}.{suggestion(name, RESUMABLE)} It can: {', '.join(RESUMABLE)}."
        )
    if group_names(folder):
        raise ConfigError(
            f"{folder} holds a spread population. Run: corral resume {shlex.quote(str(folder))}"
        )
    run = RunFolder.open(folder)
    with run.locked():
        config, saved = run.read_config(settings), run.snapshots.open(snapshot, with_chunks=True)
        for name in sorted(settings.keys() & _FROM_PYTHON & set(run.changed_by(config))):
            raise ConfigError(f"A resumed run cannot change {name}. If it has only moved, edit config.toml.")
        if saved.step >= config.steps:
            message = f"The run is already at step {saved.step:,}. To train further, give a larger steps."
            if "steps" in settings and config.steps != saved.details["steps"]:
                raise ConfigError(message)
            warnings.warn(message, CorralWarning, stacklevel=2)
        elif (
            config.steps != saved.details["steps"]
            and getattr(config.algorithm, "learning_rate_schedule", "") == "linear"
        ):
            message = f"The learning rate now falls to 0 over {config.steps:,} steps, not {saved.details['steps']:,}."
            warnings.warn(f"{message} Its schedule is stretched to fit.", CorralWarning, stacklevel=2)
        if config.workspace and "workspace" in settings:
            config = _in_workspace(config, run)
        return _run(run, config, saved, on_progress)


def _in_workspace(config: Config, run: RunFolder) -> Config:
    """A workspace may have moved. A run that had none joins one under its own seed, which cannot change."""
    shared = Path(str(config.workspace)).resolve()
    is_new = "workspace" not in read_settings(run.path / "config.toml")
    if is_new and (seed := claim(shared, config.seed)) != config.seed:
        Workspace(shared, seed).give_up()
        raise ConfigError(
            f"{shared} has a group with the seed {config.seed} already. Name another workspace."
        )
    return dataclasses.replace(config, workspace=str(shared))


def _run(folder: RunFolder, config: Config, saved: Snapshot | None, on_progress: OnProgress) -> Run:
    trainer = None

    def on_incident(incident: Incident, replacing: bool) -> None:
        folder.record_incident(incident, trainer.step if trainer else 0, replacing)
        warn_of_incident(incident, replacing)

    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(Trainer(config, folder.logs, on_incident))
        saver = Saver(folder.snapshots, trainer, saved)
        evaluator = stack.enter_context(_evaluator(trainer, on_incident)) if config.eval_steps else None
        interrupts = stack.enter_context(Interrupts())
        if saved:  # Incidents did happen, and stay.
            folder.rewind(
                saved.step, {"incident": math.inf, **dict.fromkeys(selection.EVENTS, trainer.changed_at)}
            )
        folder.write_config(trainer.config)
        where = {"engine": trainer.engine.name, "device": trainer.engine.device}
        folder.record_event(
            "resume" if saved else "start", trainer.step, **where, workers=trainer.source.pool.placements
        )
        saver.save_now()

        def report(run: Run) -> None:
            try:
                cast(Callable[[Run], None], on_progress)(run)
            except Exception:  # Raising is how a callback stops a run, and the state is whole here.
                saver.save_now()
                raise

        journal = Journal(folder, trainer, report if on_progress else None)
        selector = selection.Selector(trainer, folder.record_event)
        journal.announce()
        try:
            selector.act()
            while trainer.step < config.steps:
                before = trainer.step
                with interrupts.interruptible():
                    fragment = trainer.collect()
                metrics, evaluations = trainer.learn(fragment), None
                if (
                    evaluator
                    and config.eval_steps
                    and trainer.step // config.eval_steps > before // config.eval_steps
                ):
                    with interrupts.interruptible():
                        evaluations = evaluator.run(trainer.learner.weights(trainer.fragments), trainer.step)
                has_news = journal.record(metrics, evaluations)
                selector.act()
                if has_news:
                    journal.announce()
                saver.after_update()
        except (Stop, SimulatorError, PlacementError) as reason:
            saver.save_now()
            folder.record_event("stop", trainer.step)
            if config.snapshot_mode != "none":
                reason.add_note(
                    f"Saved at step {trainer.step:,}. To go on: corral resume {shlex.quote(str(folder.path))}"
                )
            raise
        saver.save_now()
        folder.record_event("finish", trainer.step)
        return journal.standing()


def _evaluator(trainer: Trainer, on_incident: IncidentHandler) -> Evaluator:
    config = trainer.config.for_evaluation
    return Evaluator(
        config, trainer.learner.policy, list(range(config.population)), config.eval_episodes, on_incident
    )
