"""Changes members while a run goes on: by rounds of PBT, or by a schedule."""

import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from corral import storage
from corral.collection import shaping
from corral.errors import CorralWarning, SnapshotError
from corral.host.data import spaces
from corral.host.data.shared import Arrays
from corral.pbt import space
from corral.pbt.rules import Standings, select
from corral.pbt.workspace import Workspace
from corral.policy.noise import Stream, generator_at
from corral.policy.readings import choose_readings
from corral.policy.spec import PolicySpec
from corral.pool.recipes import import_name
from corral.runs.snapshots import Snapshot
from corral.terminal import printable
from corral.training.trainer import Trainer

EVENTS = ("copy", "mutation", "skipped")


@dataclass(frozen=True, kw_only=True)
class _Candidate:
    record: Path | None
    """Where another group's member lies."""
    index: int
    step: int
    score: float
    error: float
    lineage: list[dict[str, Any]]


class Selector:
    def __init__(self, trainer: Trainer, record_event: Callable[..., None]) -> None:
        config = trainer.config
        self._trainer, self._config, self._record_event = trainer, config, record_event
        self._workspace = Workspace(Path(config.workspace), config.seed) if config.workspace else None
        self._warned: set[str] = set()

    def act(self) -> None:
        """Do what has fallen due. Call it between updates."""
        trainer, config = self._trainer, self._config
        if trainer.step < trainer.next_change:
            return
        if config.pbt:
            candidates = self._own_candidates()
            self._publish(candidates)
        # A last round would only wipe out scores. It stays due, for a run that is made longer.
        if trainer.step < config.steps:
            self._hold_round(candidates) if config.pbt else trainer.follow_schedule()
            trainer.changed_at = trainer.step

    @property
    def _round_step(self) -> int:
        """Groups whose fragments differ in length pass the same round at slightly different steps."""
        assert self._config.pbt_steps
        return self._trainer.step - self._trainer.step % self._config.pbt_steps

    def _hold_round(self, candidates: list[_Candidate]) -> None:
        trainer, config = self._trainer, self._config
        candidates = candidates + self._other_candidates()
        standings = Standings(
            scores=np.array([one.score for one in candidates], float),
            errors=np.array([one.error for one in candidates], float),
            diverged=np.pad(trainer.learner.diverged(), (0, len(candidates) - config.population)),
            outdated=np.array([one.step <= self._round_step - (config.pbt_steps or 0) for one in candidates]),
        )
        generator = generator_at(config.seed, Stream.SELECTION, trainer.step)
        sources: dict[Path | None, Arrays] = {None: trainer.learner.heritable_state()}
        copies = {}
        for member, chosen in select(standings, config.pbt_fraction, generator).items():
            donor = candidates[chosen]
            if member < config.population and self._fetch(donor, sources):
                inherited = {**trainer.learner.settings_of(member), **self._searched(donor)}
                settings = inherited | space.mutate(config.search, inherited, generator)
                state = {name: array[donor.index] for name, array in sources[donor.record].items()}
                copies[member] = state | {f"setting.{name}": value for name, value in settings.items()}
                trainer.lineages[member] = [*donor.lineage, trainer.lineage_entry(member, settings)]
                self._tell(candidates[member], donor, inherited, settings)
        trainer.replace_members(copies)
        trainer.scores.begin_round()

    def _searched(self, donor: _Candidate) -> dict[str, float]:
        return {
            name: one for name, one in donor.lineage[-1]["settings"].items() if name in self._config.search
        }

    def _own_candidates(self) -> list[_Candidate]:
        trainer = self._trainer
        scores, errors = trainer.scores.of_round(self._config.rank_by)
        scores[trainer.learner.diverged()] = np.nan
        details = {"step": self._round_step, "scores": scores, "errors": errors, "lineages": trainer.lineages}
        return _candidates(None, details)

    def _other_candidates(self) -> list[_Candidate]:
        records = (
            self._workspace.others(self._round_step, self._kind(), self._skip) if self._workspace else {}
        )
        return [candidate for pair in records.items() for candidate in _candidates(*pair)]

    def _publish(self, candidates: list[_Candidate]) -> None:
        if self._workspace is None:
            return
        record = Snapshot(
            step=self._round_step,
            policy=self._trainer.stored_policy(),
            best_member=self._trainer.best_member(),
            groups={"learner": self._trainer.learner.heritable_state()},
            details={
                "kind": self._kind(),
                "scores": [one.score for one in candidates],
                "errors": [one.error for one in candidates],
                "lineages": self._trainer.lineages,
            },
        )
        try:
            self._workspace.publish(record)
        except SnapshotError as problem:  # A shared file system that falters is no reason to stop training.
            self._skip(str(problem))

    def _fetch(self, donor: _Candidate, sources: dict[Path | None, Arrays]) -> bool:
        """Whether the donor's arrays are in `sources` now. Its group may have removed them since the ranking."""
        if donor.record not in sources:
            assert self._workspace and donor.record
            try:
                sources[donor.record] = self._workspace.members(donor.record)
            except SnapshotError as problem:
                self._skip(str(problem))
        return donor.record in sources

    def _kind(self) -> dict[str, Any]:
        """What groups must share for their scores to be comparable, and their weights to fit."""
        config, learner, policy = self._config, self._trainer.learner, self._trainer.stored_policy()
        shapes = {name: array.shape[1:] for name, array in learner.heritable_state().items()}
        kind = {
            "env": import_name(config.first_env),
            "algo": config.algo,
            "rank_by": config.rank_by,
            "shaping": sorted(shaping.weights_of(learner, 0)),
            "spaces": [str(spaces.signature(one)) for one in (policy.public_space, policy.action_space)],
            "conventions": _beyond_first_conventions(policy),
            "networks": [policy.sizes, policy.activation, policy.encoder, policy.memory, shapes],
        }
        return json.loads(storage.to_json(kind))

    def _tell(
        self, old: _Candidate, donor: _Candidate, before: Mapping[str, float], after: Mapping[str, float]
    ) -> None:
        step, member = self._trainer.step, old.index
        self._record_event(
            "copy",
            step,
            member=member,
            score=old.score,
            donor=donor.index,
            donor_group=donor.lineage[-1]["group"],
            donor_step=donor.step,
            donor_score=donor.score,
        )
        for name in after:
            if after[name] != before[name]:
                change = {"setting": name, "before": before[name], "after": after[name]}
                self._record_event("mutation", step, member=member, **change)

    def _skip(self, reason: str) -> None:
        self._record_event("skipped", self._trainer.step, reason=reason)
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(printable(f"PBT skips a record. {reason}"), CorralWarning, stacklevel=2)


def _beyond_first_conventions(policy: PolicySpec) -> dict[str, Any] | None:
    """What the weights mean. None where that is as in format 1, whose records say nothing of it."""

    def meaning(one: PolicySpec) -> dict[str, Any]:
        pictures = [raw.picture for raw in one.features().raw if raw.picture]
        return {
            "readings": [(each.kind, each.channels_last) for each in one.readings if not each.privileged],
            "averaged": [each.shrink_factor > 1 and each.keeps_every_pixel for each in pictures],
            "actions": [one.actions().centre.tolist(), one.actions().radius.tolist()],
        }

    encoder = "auto" if policy.encoder == "cnn" else policy.encoder
    readings = choose_readings(policy.public_space, encoder, conventions=1)
    first = replace(policy, observation_space=policy.public_space, readings=readings, conventions=1)
    return None if meaning(policy) == meaning(first) else meaning(policy)


def _candidates(record: Path | None, details: Mapping[str, Any]) -> list[_Candidate]:
    members = zip(details["scores"], details["errors"], details["lineages"], strict=True)
    return [
        _Candidate(
            record=record, index=index, step=details["step"], score=score, error=error, lineage=lineage
        )
        for index, (score, error, lineage) in enumerate(members)
    ]
