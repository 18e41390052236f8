"""`train`: the one loop, for every algorithm."""

from collections.abc import Callable

from corral.config.run import Config
from corral.errors import ConfigError, PlacementError, SimulatorError
from corral.pool.incident import Incident
from corral.pool.supervisor import warn_of_incident
from corral.runs.folder import RunFolder
from corral.runs.snapshots import write_snapshot
from corral.training.interrupts import Interrupts, Stop
from corral.training.journal import Journal, Run
from corral.training.trainer import Trainer


def train(config: Config, on_progress: Callable[[Run], None] | None = None) -> Run:
    """Train to `config.steps`, and return where the run ended. `on_progress` hears of every row of metrics."""
    if not isinstance(config, Config):
        raise ConfigError(
            f"train takes a Config, not {config!r}. Write corral.train(corral.Config(env=...))."
        )
    folder = RunFolder.create(config)
    trainer = None

    def on_incident(incident: Incident, replacing: bool) -> None:
        folder.record_incident(incident, trainer.step if trainer else 0, replacing)
        warn_of_incident(incident, replacing)

    try:
        trainer = Trainer(config, folder.logs, on_incident)
    except (ConfigError, PlacementError, KeyboardInterrupt):
        folder.discard()
        raise
    with trainer, Interrupts() as interrupts:
        folder.write_config(trainer.config)
        placements = trainer.source.pool.placements
        folder.record_event(
            "start", 0, engine=trainer.engine.name, device=trainer.engine.device, workers=placements
        )
        journal = Journal(folder, trainer, on_progress)
        journal.announce()
        try:
            while trainer.step < config.steps:
                with interrupts.interruptible():
                    fragment = trainer.collect()
                journal.record(trainer.learn(fragment))
        except (Stop, SimulatorError):
            write_snapshot(folder.snapshots / f"step-{trainer.step}", trainer.snapshot())
            raise
        write_snapshot(folder.snapshots / f"step-{trainer.step}", trainer.snapshot())
        folder.record_event("finish", trainer.step)
        return journal.standing()
