"""`train` and `resume`: the one loop, for every algorithm."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from corral.config.env_kwargs import left_out, storable
from corral.config.run import Config
from corral.errors import ConfigError, CorralWarning
from corral.interrupts import Interrupts
from corral.pbt import selector as selection
from corral.pbt.workspace import Workspace, claim
from corral.pool.incident import Incident
from corral.pool.supervisor import IncidentHandler, warn_of_incident
from corral.runs.folder import RunFolder
from corral.runs.snapshots import Snapshot
from corral.runs.starting import new_run
from corral.terminal import forgiving_output
from corral.training import resuming
from corral.training.ending import Ending
from corral.training.evaluator import Evaluator
from corral.training.journal import Journal, Run
from corral.training.saving import Saver
from corral.training.trainer import Trainer

OnProgress = Callable[[Run], None] | None


def train(config: Config, on_progress: OnProgress = None) -> Run:
    """Train to `config.steps`, and return where the run ended.

    `on_progress` is called once before the first step, and then after every row of metrics.
    """
    if not isinstance(config, Config):
        raise ConfigError(
            f"train takes a Config, not {config!r}. Write corral.train(corral.Config(env=...))."
        )
    _require_callable(on_progress)
    with forgiving_output(), Interrupts() as interrupts, new_run(config) as folder:
        _warn_of_left_out_arguments(config)
        if not config.workspace:
            return _run(folder, config, None, on_progress, interrupts)
        shared = Path(config.workspace).resolve()
        config = dataclasses.replace(config, workspace=str(shared), seed=claim(shared, config.seed))
        try:
            return _run(folder, config, None, on_progress, interrupts)
        except BaseException:
            if not folder.has_started:
                Workspace(shared, config.seed).give_up()
            raise


def resume(
    folder: str | Path, *, snapshot: str | int | None = None, on_progress: OnProgress = None, **settings: Any
) -> Run:
    """Go on from a run's newest sound snapshot, or the one given. `settings` may change `steps`, or how it runs."""
    _require_callable(on_progress)
    run = resuming.open_run(folder, settings)
    with forgiving_output(), Interrupts() as interrupts, run.locked():
        with interrupts.interruptible():
            config, saved = resuming.starting_point(run, snapshot, settings)
        return _run(run, config, saved, on_progress, interrupts)


def _run(
    folder: RunFolder, config: Config, saved: Snapshot | None, on_progress: OnProgress, interrupts: Interrupts
) -> Run:
    trainer = None

    def on_incident(incident: Incident, replacing: bool) -> None:
        folder.record_incident(incident, trainer.step if trainer else 0, replacing)
        warn_of_incident(incident, replacing)

    with contextlib.ExitStack() as stack:
        with interrupts.interruptible():
            trainer = stack.enter_context(Trainer(config, folder.logs, on_incident))
            saver = Saver(folder.snapshots, trainer, saved)
            evaluator = stack.enter_context(_evaluator(trainer, on_incident)) if config.eval_steps else None
        _begin(folder, trainer, saver, saved)
        ending = stack.enter_context(Ending(folder, trainer, saver))
        journal = Journal(folder, trainer, on_progress)
        selector = selection.Selector(trainer, folder.record_event)
        journal.announce()
        with ending.changing_state():
            selector.act()
        while trainer.step < config.steps:
            before = trainer.step
            with interrupts.interruptible():
                fragment = trainer.collect()
            with ending.changing_state():
                metrics = trainer.learn(fragment)
            evaluations = None
            if (
                evaluator
                and config.eval_steps
                and trainer.step // config.eval_steps > before // config.eval_steps
            ):
                with interrupts.interruptible():
                    evaluations = evaluator.run(trainer.learner.weights(trainer.fragments), trainer.step)
            has_news = journal.record(metrics, evaluations)
            with ending.changing_state():
                selector.act()
            if has_news:
                journal.announce()
            saver.after_update()
        saver.save_now()
        folder.record_event("finish", trainer.step)
        return journal.standing()


def _begin(folder: RunFolder, trainer: Trainer, saver: Saver, saved: Snapshot | None) -> None:
    """Bring the folder to where training starts. The event comes last: until then, a start can be undone."""
    if saved:  # Incidents did happen, and stay.
        folder.rewind(
            saved.step, {"incident": math.inf, **dict.fromkeys(selection.EVENTS, trainer.changed_at)}
        )
    folder.write_config(trainer.config, trainer.assumed)
    saver.save_now()
    where = {"engine": trainer.engine.name, "device": trainer.engine.device}
    folder.record_event(
        "resume" if saved else "start", trainer.step, **where, workers=trainer.source.pool.placements
    )


def _require_callable(on_progress: OnProgress) -> None:
    if on_progress is not None and not callable(on_progress):
        raise ConfigError(
            f"on_progress is {on_progress!r}. Pass a function that takes a Run, or leave it out."
        )


def _warn_of_left_out_arguments(config: Config) -> None:
    for key in left_out(storable(config.env_kwargs)):
        warnings.warn(
            f"env_kwargs[{key!r}] is not ordinary data of at most 2 MB, so the run folder cannot hold it. "
            f"To evaluate or resume this run, pass it again from Python: env_kwargs={{{key!r}: ...}}.",
            CorralWarning,
            stacklevel=3,
        )


def _evaluator(trainer: Trainer, on_incident: IncidentHandler) -> Evaluator:
    config = trainer.config.for_evaluation
    return Evaluator(
        config, trainer.learner.policy, list(range(config.population)), config.eval_episodes, on_incident
    )
