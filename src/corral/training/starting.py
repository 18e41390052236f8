"""Gets a run's folder, settings and first state ready, for a new run or a resumed one."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from corral.algorithms.config import Config
from corral.config.env_kwargs import left_out, storable
from corral.errors import warn
from corral.interrupts import Interrupts
from corral.pbt import selector
from corral.pbt.workspace import Workspace, claim
from corral.policy.spec import PolicySpec
from corral.policy.trained import Trained
from corral.runs import provenance
from corral.runs.folder import RunFolder
from corral.runs.rewinding import rewind
from corral.runs.snapshots import Snapshot
from corral.runs.starting import new_run
from corral.training import resuming
from corral.training.fine_tuning import starting_agent
from corral.training.saving import Saver
from corral.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class RunStart:
    folder: RunFolder
    config: Config
    resumed: Snapshot | None = None
    start: Trained | None = None
    """The agent that `init` names."""

    @property
    def auto_took_gpu(self) -> bool | None:
        """What a resumed run's `auto` chose before."""
        return self.resumed.details.get("auto_took_gpu") if self.resumed else None

    @property
    def was_unmasked(self) -> bool:
        """Whether a resumed run has trained without action masks."""
        return bool(self.resumed and not any(group.masked for group in self.resumed.policy.groups))

    @property
    def stored_policy(self) -> PolicySpec | None:
        """The policy whose way of reading and acting the run keeps. That of `init`, only if no setting gives it."""
        if self.resumed:
            return self.resumed.policy
        if self.start and not all(reading.keeps_every_pixel for reading in self.start.spec.readings):
            return self.start.spec
        return None

    def record(self, trainer: Trainer, saver: Saver, assumed: Mapping[str, str]) -> None:
        """Bring the folder to where training starts. The event comes last: until then, a start can be undone."""
        description = trainer.source.pool.description
        if self.resumed:
            step, unlogged = self.resumed.step, saver.unlogged
            last_round = dict.fromkeys(selector.EVENTS, trainer.population.changed_at)
            by_kind = {"incident": math.inf, **last_round}  # Incidents did happen.
            rewind(self.folder, step, unlogged.previous_step if unlogged else step, by_kind)
            provenance.tell_of_changes(self.folder, description)
        self.folder.write_config(trainer.config, assumed, description["provenance"])
        saver.save_now()
        self.folder.record_event(
            "resume" if self.resumed else "start",
            trainer.step,
            engine=trainer.site.engine,
            device=trainer.site.device,
            workers=trainer.source.pool.placements,
        )


@contextlib.contextmanager
def begin_new(config: Config, trust: bool, interrupts: Interrupts) -> Iterator[RunStart]:
    with interrupts.interruptible():
        config, start = starting_agent(config, trust)
    with new_run(config) as folder:
        _warn_of_left_out_arguments(config)
        if not config.workspace:
            yield RunStart(folder, config, start=start)
            return
        shared = Path(config.workspace).resolve()
        config = dataclasses.replace(config, workspace=str(shared), seed=claim(shared, config.seed))
        try:
            yield RunStart(folder, config, start=start)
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
        with interrupts.interruptible():
            config, saved = resuming.starting_point(folder, snapshot, changes, trust)
        yield RunStart(folder, config, resumed=saved)


def _warn_of_left_out_arguments(config: Config) -> None:
    for key in left_out(storable(config.env_kwargs)):
        warn(
            f"env_kwargs[{key!r}] is not ordinary data of at most 2 MB, so the run folder cannot hold it. "
            f"To evaluate or resume this run, pass it again from Python: env_kwargs={{{key!r}: ...}}."
        )
