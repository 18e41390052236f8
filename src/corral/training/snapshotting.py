"""Turns a trainer into a snapshot, and brings a new trainer to one."""

import dataclasses

import numpy as np

from corral.config.run import MOST_STEPS
from corral.data.shared import Arrays
from corral.errors import ConfigError
from corral.learning.clock import TimeSpent, last_step
from corral.learning.learner import SETTING
from corral.runs.snapshots import Snapshot
from corral.training.trainer import Trainer


def take_snapshot(trainer: Trainer, **details: object) -> Snapshot:
    population, learner, rollouts = trainer.population, trainer.learner, trainer.rollouts
    return Snapshot(
        step=population.step,
        policy=learner.policy,
        best_member=population.best_member(),
        groups={
            "weights": learner.weights(population.fragments),
            "learner": learner.state_to_save(),
            "scores": population.scores.state,
            "next_weights": rollouts.early_weights,
            "episodes": rollouts.position(),
            "curricula": rollouts.curricula.stored(),
        },
        details={
            "fragments": population.fragments,
            "steps": trainer.config.steps,
            "minutes": trainer.config.minutes,
            "time_spent": dataclasses.asdict(population.time_spent),
            "timed_round": [population.timed_rounds, population.timed_round_at],
            "returns": population.returns(),
            "diverged": learner.diverged(),
            "standings": population.merits(),
            "changed_at": population.changed_at,
            "lineages": list(population.lineages),
            "varied": sorted(population.varied),
            "members_are_seeds": members_are_seeds(trainer),
            "auto_took_gpu": trainer.device != "cpu" if trainer.plan.site.weighs_gpu else None,
            "calls": rollouts.log.stored(),
            **population.details(),
            **details,
        },
    )


def detached(snapshot: Snapshot) -> Snapshot:
    """A copy that stays as it is while training goes on."""
    groups = {
        group: {name: np.array(array) for name, array in arrays.items()}
        for group, arrays in snapshot.groups.items()
    }
    return dataclasses.replace(snapshot, groups=groups)


def members_are_seeds(trainer: Trainer) -> bool:
    """As the config says, unless the user's loop has since treated one member differently."""
    settings = [trainer.learner.setting(name) for name in trainer.population.varied]
    are_alike = all((values == values[0]).all() for values in settings)
    share_calls = trainer.config.population == 1 or all(
        call.member is None for call in trainer.rollouts.log.calls
    )
    return trainer.config.members_are_seeds and are_alike and share_calls


def restore(trainer: Trainer, snapshot: Snapshot) -> None:
    """Call it before the first fragment, and after any replay is loaded."""
    population = trainer.population
    groups, details = snapshot.groups, snapshot.details
    snapshot.policy.positions_in(trainer.source.pool.description, goes_on_training=True)
    for trained, built in zip(snapshot.policy.groups, trainer.learner.policy.groups, strict=False):
        trained.require_constants(built.constants)
    state = trainer.learner.state_from_saved(groups["learner"])
    _require_same_shapes(state, trainer.learner.state)
    trainer.learner.write_state(state)
    population.scores.state.update(groups["scores"])
    population.fragments = details["fragments"]
    population.changed_at = details.get("changed_at", 0)
    population.timed_rounds, population.timed_round_at = details.get("timed_round", (0, 0))
    population.note_time(TimeSpent.stored_in(details))
    _keep_pace_of_schedules(trainer, details["steps"] or MOST_STEPS, details.get("minutes"))
    population.lineages = details.get("lineages", population.lineages)
    population.varied.update(details.get("varied", ()))
    if population.step != snapshot.step:
        raise ConfigError(
            f"With these settings the snapshot would be at step {population.step:,}, but it is at "
            f"{snapshot.step:,}. Undo any edit of fragment_steps in config.toml."
        )
    trainer.rollouts.restore(
        groups.get("episodes", {}),
        groups.get("next_weights", {}),
        details.get("calls"),
        groups.get("curricula", {}),
    )


def _keep_pace_of_schedules(trainer: Trainer, steps: int, minutes: float | None) -> None:
    """A run that is made longer must not go back in a schedule, such as that of DQN's exploration."""
    learner, population = trainer.learner, trainer.population
    planned = last_step(population.step, population.time_spent.share_of(minutes), steps)
    stretch = max(population.last_step / planned, 1) if population.step else 1
    for name in trainer.config.algorithm.shares_of_run:
        learner.write_state({SETTING + name: learner.setting(name) / stretch})


def _require_same_shapes(saved: Arrays, built: Arrays) -> None:
    for name in {**saved, **built}:
        then, now = (own[name].shape if name in own else "missing" for own in (saved, built))
        if then != now:
            raise ConfigError(
                f"The snapshot's networks do not fit the run's settings: {name} is {then} in the snapshot, and "
                f"{now} by the settings. Undo any edits to config.toml, or to your own networks."
            )
