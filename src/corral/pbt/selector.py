"""Changes members while a run goes on: by rounds of PBT, or by a schedule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corral.collection.rollouts import RolloutManager
from corral.data.shared import Arrays
from corral.errors import ConfigError, SnapshotError, warn
from corral.learning.episodes import fails_more
from corral.learning.learner import SETTING
from corral.learning.population import Population
from corral.pbt import space
from corral.pbt.kind import kind_of
from corral.pbt.rules import Standings, select
from corral.pbt.workspace import Workspace
from corral.policy.noise import Stream, generator_at
from corral.runs.snapshots import Snapshot

EVENTS = ("copy", "mutation", "skipped")


@dataclass(frozen=True, kw_only=True)
class _Candidate:
    record: Path | None
    """Where another group's member lies."""
    index: int
    step: int
    score: float
    error: float
    failures: int
    episodes: int
    """Of its latest episodes, how many failed, and how many those are."""
    lineage: list[dict[str, Any]]


class Selector:
    """Holds the rounds of PBT, alone or with a workspace's other groups, or follows a schedule."""

    def __init__(
        self, population: Population, rollouts: RolloutManager, record_event: Callable[..., None]
    ) -> None:
        config = population.config
        self._population = population
        self._learner = population.learner
        self._config = config
        self._rollouts = rollouts
        self._record_event = record_event
        self._workspace = Workspace(Path(config.workspace), config.seed) if config.workspace else None
        self._warned: set[str] = set()

    def act(self) -> None:
        """Do what has fallen due. Call it between updates."""
        population, config = self._population, self._config
        if config.pbt and (lack := population.lack_of_ranking()):
            if population.is_finished:
                raise ConfigError(f"{lack} So PBT has selected nothing in this run.")
            if population.is_ranking_misspelt:
                raise ConfigError(
                    f"{lack} PBT would select nothing. Correct it, and start a new run. If the key is right and "
                    "only rare, have the env give it in every episode."
                )
        if population.step < population.next_change:
            return
        if config.pbt:
            candidates = self._own_candidates()
            self._publish(candidates)
        # A last round would only wipe out scores. It stays due, for a run that is made longer.
        if population.is_finished:
            self._warn_if_no_round_was_held()
            return
        with population.changing(), self._rollouts.following_settings():
            if not config.pbt:
                population.follow_schedule()
            elif not self._awaited().any():
                self._hold_round(candidates)
            population.changed_at = population.step

    def _awaited(self) -> np.ndarray:
        """[P] the members that have too few new episodes to be judged by."""
        return self._population.scores.awaits_episodes(self._config.pbt_episodes) & ~self._learner.diverged()

    def _warn_if_no_round_was_held(self) -> None:
        population, config = self._population, self._config
        was_put_off = config.pbt and config.pbt_episodes and population.changed_at
        if was_put_off and not population.scores.state["episodes_before_round"].any():
            warn(
                "PBT held no round, because some member never had the episodes to be judged by: "
                f"{config.pbt_episodes * config.envs_per_member:,} are needed. "
                "Train for longer, or lower num_envs or pbt_episodes."
            )

    @property
    def _round_step(self) -> int:
        """The step at which the present round fell due.

        Groups whose fragments differ in length pass the same round at slightly different steps.
        """
        return self._population.step - self._population.step % (self._config.pbt_steps or 1)

    @property
    def _previous_round_step(self) -> int:
        every = self._config.pbt_steps
        return self._round_step - every if every else self._population.changed_at

    def _hold_round(self, candidates: list[_Candidate]) -> None:
        population, config = self._population, self._config
        candidates = candidates + self._other_candidates()
        fails = fails_more(*np.array([(one.failures, one.episodes) for one in candidates]).T)
        standings = Standings(
            scores=config.rank_sign * np.array([one.score for one in candidates], float),
            errors=np.array([one.error for one in candidates], float),
            diverged=fails | np.pad(self._learner.diverged(), (0, len(candidates) - config.population)),
            outdated=np.array([one.step <= self._previous_round_step for one in candidates]),
        )
        generator = generator_at(config.seed, Stream.SELECTION, population.step)
        sources: dict[Path | None, Arrays] = {None: self._learner.heritable_state()}
        copies = {}
        for member, chosen in select(standings, config.pbt_fraction, generator).items():
            donor = candidates[chosen]
            if member < config.population and self._fetch(donor, sources):
                inherited = {**self._learner.settings_of(member), **self._searched(donor)}
                settings = inherited | space.mutate(config.search, inherited, generator)
                state = {name: array[donor.index] for name, array in sources[donor.record].items()}
                copies[member] = state | {SETTING + name: value for name, value in settings.items()}
                population.lineages[member] = [*donor.lineage, population.lineage_entry(member, settings)]
                self._tell(candidates[member], donor, inherited, settings)
        population.replace_members(copies)
        self._rollouts.clear_memory(copies)
        population.scores.begin_round()

    def _searched(self, donor: _Candidate) -> dict[str, float]:
        return {
            name: one for name, one in donor.lineage[-1]["settings"].items() if name in self._config.search
        }

    def _own_candidates(self) -> list[_Candidate]:
        scores, errors = self._population.of_round()
        scores[self._learner.diverged()] = np.nan
        # Other groups may hold a round while this one waits.
        scores[self._awaited() & self._population.scores.is_newcomer()] = np.nan
        details = {
            "step": self._round_step,
            "scores": scores,
            "errors": errors,
            "failures": np.transpose(self._population.scores.failures()).tolist(),
            "lineages": self._population.lineages,
        }
        return _candidates(None, details)

    def _other_candidates(self) -> list[_Candidate]:
        if self._workspace is None:
            return []
        records = self._workspace.others(self._round_step, kind_of(self._learner), self._skip)
        return [candidate for pair in records.items() for candidate in _candidates(*pair)]

    def _publish(self, candidates: list[_Candidate]) -> None:
        if self._workspace is None:
            return
        record = Snapshot(
            step=self._round_step,
            policy=self._learner.policy,
            best_member=self._population.best_member(),
            groups={"learner": self._learner.heritable_state()},
            details={
                "kind": kind_of(self._learner),
                "scores": [one.score for one in candidates],
                "errors": [one.error for one in candidates],
                "failures": [(one.failures, one.episodes) for one in candidates],
                "lineages": self._population.lineages,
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

    def _tell(
        self, old: _Candidate, donor: _Candidate, before: Mapping[str, float], after: Mapping[str, float]
    ) -> None:
        """Record a copy, and each mutation that came with it, as events."""
        step, member = self._population.step, old.index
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
        self._record_event("skipped", self._population.step, reason=reason)
        warn(f"PBT skips a record. {reason}", once=self._warned)


def _candidates(record: Path | None, details: Mapping[str, Any]) -> list[_Candidate]:
    failures = details.get("failures") or [(0, 0)] * len(details["scores"])
    members = zip(details["scores"], details["errors"], failures, details["lineages"], strict=True)
    return [
        _Candidate(
            record=record,
            index=index,
            step=details["step"],
            score=score,
            error=error,
            failures=failed,
            episodes=episodes,
            lineage=lineage,
        )
        for index, (score, error, (failed, episodes), lineage) in enumerate(members)
    ]
