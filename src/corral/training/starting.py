"""Gets a run's folder, settings and first state ready, for a new run or a resumed one."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from corral.algorithms.config import Config
from corral.config.env_kwargs import left_out, storable
from corral.config.stored_defaults import defaults_in
from corral.errors import ConfigError, warn
from corral.interrupts import Interrupts
from corral.learning.datasets import find_dataset
from corral.pbt import selector
from corral.pbt.workspace import Workspace, claim
from corral.planning import explain
from corral.planning.merging import GIVEN
from corral.planning.plan import Plan
from corral.policy.deployment import Deployment
from corral.runs import provenance
from corral.runs.commands import Command
from corral.runs.deployment import write_deployment
from corral.runs.fingerprints import allow_for_run, fingerprints
from corral.runs.folder import RunFolder
from corral.runs.rewinding import rewind
from corral.runs.starting import clear, holds_run, taken_folder
from corral.training import repeating, resuming
from corral.training.building import Origin
from corral.training.fine_tuning import starting_agent
from corral.training.saving import Saver
from corral.training.teachers import keep_teacher, kept_teacher, named_teacher
from corral.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class RunStart:
    folder: RunFolder
    config: Config
    origin: Origin
    command: Command | None
    """The one that began the run, if that is known."""
    stored_defaults: Collection[str] = ()
    """The settings that Corral chose when a resumed run began, and that have not been changed since."""
    is_repeated: bool = False
    """Whether that command has been given again."""

    def check_env(self, trainer: Trainer) -> None:
        """The same command refuses an env whose code has changed. A resume is the user's word that it may."""
        description = trainer.source.pool.description
        if self.is_repeated:
            repeating.require_same_env(self.folder, provenance.changes_in(self.folder, description))
        elif self.origin.resumed:
            provenance.tell_of_changes(self.folder, description)

    def finds_it_finished(self, trainer: Trainer) -> bool:
        """Whether the command has nothing left to do. It then leaves the folder as it is."""
        return self.is_repeated and trainer.population.is_finished and self.folder.finished_at == trainer.step

    def note_end(self) -> None:
        """The next run of this process may have the same code, with whatever this one has left in its variables."""
        if self.command:
            allow_for_run(self.config, self.command.code)

    def assumptions(self, trainer: Trainer) -> dict[str, str]:
        """What the run takes for granted. A resumed one's defaults are those that it started with."""
        assumed = explain.assumptions(trainer.plan, trainer.learner.policy, len(trainer.source.pool.rows))
        earlier = self.folder.assumed().get("defaults") if self.origin.resumed else None
        return assumed | {"defaults": str(earlier)} if earlier else assumed

    def record(self, trainer: Trainer, saver: Saver, assumed: Mapping[str, str]) -> None:
        """Bring the folder to where training starts. The event comes last: until then, a start can be undone."""
        plan, resumed = trainer.plan, self.origin.resumed
        if resumed:
            step, unlogged = resumed.step, saver.unlogged
            last_round = dict.fromkeys(selector.EVENTS, trainer.population.changed_at)
            by_kind = {"incident": math.inf, **last_round}  # Incidents did happen.
            rewind(self.folder, step, unlogged.previous_step if unlogged else step, by_kind)
        elif self.origin.teacher:
            keep_teacher(self.folder, self.origin.teacher)
        if described := trainer.source.pool.description.get("deployment"):
            groups = plan.task.batch.defaults.actor_groups if plan.task.batch else ()
            write_deployment(self.folder, Deployment(actor_groups=groups, **described))
        self.folder.write_config(trainer.config, assumed, plan.task.provenance, self._is_default(plan))
        if self.command:
            self.command.write(Path(self.folder))
        saver.save_now()
        self.folder.record_event(
            "resume" if resumed else "start",
            trainer.step,
            engine=plan.site.engine,
            device=trainer.device,
            workers=trainer.source.pool.placements,
        )

    def _is_default(self, plan: Plan) -> Callable[[str], bool]:
        if self.origin.resumed:
            return self.stored_defaults.__contains__
        return lambda key: plan.cause_of(key) != GIVEN


def require_config(config: object, taker: str) -> None:
    if not isinstance(config, Config):
        raise ConfigError(
            f"{taker} takes a Config, not {config!r}. Write corral.{taker}(corral.Config(env=...))."
        )


@contextlib.contextmanager
def begin(config: Config, trust: bool, interrupts: Interrupts) -> Iterator[RunStart]:
    """A new run, or the one in `out` if the same command began it."""
    with interrupts.interruptible():
        command = Command.of(config)
    with taken_folder(config) as folder:
        if holds_run(folder.path):
            repeating.require_same_run(folder, command)
            folder.snapshots.recover()
            if folder.snapshots.oldest_first() or config.snapshot_mode != "none":
                changes = repeating.changes_for_resuming(folder, config, command)
                yield dataclasses.replace(
                    _resumed(folder, None, changes, trust, interrupts), is_repeated=True
                )
                return
            repeating.require_unfinished(folder)
            warn(f"{folder.path} kept no snapshot, so its run begins again. What it had is set aside.")
            clear(folder)
        with _new(folder, config, command, trust, interrupts) as start:
            yield start


@contextlib.contextmanager
def begin_again(
    folder: RunFolder,
    snapshot: str | int | None,
    changes: Mapping[str, Any],
    trust: bool,
    interrupts: Interrupts,
) -> Iterator[RunStart]:
    with folder.locked():
        # Steps that nobody asked for must not cut the minutes short.
        if changes.get("minutes") and "steps" in defaults_in(Path(folder, "config.toml")):
            changes = {"steps": None, **changes}
        folder.snapshots.recover()
        start = _resumed(folder, snapshot, changes, trust, interrupts)
        assert start.origin.resumed
        resuming.check_length(start.config, start.origin.resumed, changes)
        yield start


@contextlib.contextmanager
def _new(
    folder: RunFolder, config: Config, command: Command, trust: bool, interrupts: Interrupts
) -> Iterator[RunStart]:
    with interrupts.interruptible():
        config, start = starting_agent(_with_dataset_found(config), trust)
        config, teacher = named_teacher(config, trust)
    origin = Origin(agent=start, teacher=teacher)
    folder.write_config(config)
    _warn_of_left_out_arguments(config)
    if not config.workspace:
        yield RunStart(folder, config, origin, command)
        return
    shared = Path(config.workspace).resolve()
    config = dataclasses.replace(config, workspace=str(shared), seed=claim(shared, config.seed))
    try:
        yield RunStart(folder, config, origin, command)
    except BaseException:
        if not folder.has_started:
            Workspace(shared, config.seed).give_up()
        raise


def _resumed(
    folder: RunFolder,
    snapshot: str | int | None,
    changes: Mapping[str, Any],
    trust: bool,
    interrupts: Interrupts,
) -> RunStart:
    defaults = defaults_in(Path(folder, "config.toml")) - changes.keys()
    with interrupts.interruptible():
        config, saved = resuming.starting_point(folder, snapshot, changes, trust)
        teacher = None if config.teacher is None else kept_teacher(folder, trust)
        if command := Command.read(folder.path):  # From now on, the run's code is the present one.
            command = Command(command.settings, {**command.code, **fingerprints(config)})
    if "demonstrations" not in changes:
        _require_unmoved_dataset(config)
    origin = Origin(resumed=saved, teacher=teacher)
    return RunStart(folder, _with_dataset_found(config), origin, command, defaults)


def _require_unmoved_dataset(config: Config) -> None:
    try:
        _with_dataset_found(config)
    except ConfigError:
        raise ConfigError(
            f"The dataset that this run learns from is no longer at {config.demonstrations!r}. Put it back, or "
            "resume with demonstrations set to where it is now."
        ) from None


def _with_dataset_found(config: Config) -> Config:
    """The stored path must hold from any folder, and whatever Minari's root is later."""
    if config.demonstrations is None:
        return config
    return dataclasses.replace(config, demonstrations=str(find_dataset(config.demonstrations)))


def _warn_of_left_out_arguments(config: Config) -> None:
    for key in left_out(storable(config.env_kwargs)):
        warn(
            f"env_kwargs[{key!r}] is not ordinary data of at most 2 MB, so the run folder cannot hold it. "
            f"To evaluate or resume this run, pass it again from Python: env_kwargs={{{key!r}: ...}}."
        )
