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
from corral.runs.deployment import write_deployment
from corral.runs.folder import RunFolder
from corral.runs.rewinding import rewind
from corral.runs.starting import new_run
from corral.training import resuming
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
    stored_defaults: Collection[str] = ()
    """The settings that Corral chose when a resumed run began, and that have not been changed since."""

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
            provenance.tell_of_changes(self.folder, trainer.source.pool.description)
        elif self.origin.teacher:
            keep_teacher(self.folder, self.origin.teacher)
        if described := trainer.source.pool.description.get("deployment"):
            groups = plan.task.batch.defaults.actor_groups if plan.task.batch else ()
            write_deployment(self.folder, Deployment(actor_groups=groups, **described))
        self.folder.write_config(trainer.config, assumed, plan.task.provenance, self._is_default(plan))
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


@contextlib.contextmanager
def begin_new(config: Config, trust: bool, interrupts: Interrupts) -> Iterator[RunStart]:
    with interrupts.interruptible():
        config, start = starting_agent(_with_dataset_found(config), trust)
        config, teacher = named_teacher(config, trust)
    origin = Origin(agent=start, teacher=teacher)
    with new_run(config) as folder:
        _warn_of_left_out_arguments(config)
        if not config.workspace:
            yield RunStart(folder, config, origin)
            return
        shared = Path(config.workspace).resolve()
        config = dataclasses.replace(config, workspace=str(shared), seed=claim(shared, config.seed))
        try:
            yield RunStart(folder, config, origin)
        except BaseException:
            if not folder.has_started:
                Workspace(shared, config.seed).give_up()
            raise


@contextlib.contextmanager
def begin_again(
    folder: RunFolder,
    snapshot: str | int | None,
    changes: Mapping[str, Any],
    trust: bool,
    interrupts: Interrupts,
) -> Iterator[RunStart]:
    with folder.locked():
        defaults = defaults_in(Path(folder, "config.toml"))
        if (
            changes.get("minutes") and "steps" in defaults
        ):  # Steps that nobody asked for must not cut them short.
            changes = {"steps": None, **changes}
        defaults -= changes.keys()
        with interrupts.interruptible():
            config, saved = resuming.starting_point(folder, snapshot, changes, trust)
            teacher = None if config.teacher is None else kept_teacher(folder, trust)
        if "demonstrations" not in changes:
            _require_unmoved_dataset(config)
        yield RunStart(folder, _with_dataset_found(config), Origin(resumed=saved, teacher=teacher), defaults)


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
