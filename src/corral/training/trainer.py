"""A population, its simulators and its scores, advanced one fragment at a time. It knows no files."""

import dataclasses
import math
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from corral.algorithms.a3c.learner import A3C
from corral.algorithms.a3c.source import LEARNING_ACTOR, ReportSource
from corral.algorithms.registry import LEARNERS
from corral.collection import shaping
from corral.collection.positions import Position, mark, position_at
from corral.collection.seating import by_rows, episode_keys, start_population
from corral.collection.sources import ActorSource, HostSource, Source, open_source
from corral.config.population import score_name
from corral.config.run import Config
from corral.config.settings import suggestion
from corral.errors import ConfigError, CorralWarning
from corral.host.data.shared import Arrays
from corral.host.envs.adapters import says_batched
from corral.learning.engines import choose_engine
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.learning.scores import Scores
from corral.pbt import search
from corral.policy.acting import Weights
from corral.policy.spec import PolicySpec
from corral.pool.recipes import import_name
from corral.pool.supervisor import IncidentHandler, Pool, warn_of_incident
from corral.runs.snapshots import Snapshot
from corral.training import resolving as batched
from corral.training.assumptions import assumptions, shows_pictures
from corral.training.cautions import Cautions


@dataclasses.dataclass(frozen=True)
class _Boundary:
    """What the next fragment starts from. Actors may be past it already when a snapshot is taken."""

    marked: Arrays
    early_weights: Weights
    """If collection overlaps learning, what that fragment acts with: the weights before the last update."""


def _require_same_shapes(saved: Arrays, built: Arrays) -> None:
    for name in {**saved, **built}:
        then, now = (own[name].shape if name in own else "missing" for own in (saved, built))
        if then != now:
            raise ConfigError(
                f"The snapshot's networks do not fit the run's settings: {name} is {then} in the snapshot, and "
                f"{now} by the settings. Undo any edits to config.toml."
            )


class Trainer:
    def __init__(
        self, config: Config, log_folder: Path | None = None, on_incident: IncidentHandler = warn_of_incident
    ) -> None:
        self.engine = choose_engine(config)  # Before any simulator is built, so that a refusal is quick.
        batched.require_suitable(config, says_batched(config.first_env))
        self.scores = Scores(config.population, config.envs_per_member, config.rank_by)
        self.fragments = 0
        self._fragments_without_key = 0
        self.changed_at = 0
        """The step of the last round of PBT, or at which the schedule was last followed."""
        self.simulation_s = self.learning_s = 0.0
        self._boundary = self._next_boundary = _Boundary({}, {})
        self._restored_position: Position = {}
        self._must_restart = False
        opening = (
            config.simulators,
            config.env_sources(config.population * config.envs_per_member),
            log_folder,
            on_incident,
        )
        self.source: Source | ReportSource = (
            ReportSource(Pool(LEARNING_ACTOR, *opening, relay=True, seed=config.seed))
            if config.algo == "a3c"
            else open_source(*opening, must_overlap=config.algo == "appo", seed=config.seed)
        )
        try:
            description = self.source.pool.description
            spaces = description["observation_space"], description["action_space"]
            config = search.resolved(batched.suited(config, self.source.pool))
            self.config = config = config.suited_to(images=shows_pictures(config, spaces[0]))
            """With the encoder and the defaults that the observations call for."""
            if config.needs_torch and (self.engine.name == "fused" or description["batched"]):
                self.engine = choose_engine(config)
            self.learner = LEARNERS[config.algo](config, *spaces, self.engine)
            self.learner.add_shaping(search.first_shaping(config))
            self.assumed = assumptions(config, self.learner.policy, description)
            """What Corral took for granted about the env: a sentence for each topic."""
            self._cautions = Cautions(self.learner, self.scores, description)
            self._start_source()
            self._steps_per_fragment = self.learner.fragment_steps * config.envs_per_member
            self._send_shaping()
            self.follow_schedule()
        except BaseException:
            self.source.pool.close()
            raise
        self.lineages = [
            [self.lineage_entry(member, self.learner.settings_of(member))]
            for member in range(config.population)
        ]
        """For each member, who held its weights from which step on, and with which settings."""

    @property
    def step(self) -> int:
        """Steps that each member's envs have been given. A crash or a step spent on a reset is no transition."""
        return self.fragments * self._steps_per_fragment

    @property
    def next_change(self) -> float:
        """The step from which a round of PBT, or an entry of the schedule, is due."""
        if every := self.config.pbt_steps:
            return (self.changed_at // every + 1) * every
        return next((one["step"] for one in self.config.schedule if one["step"] > self.changed_at), math.inf)

    def collect(self) -> Fragment:
        """The next fragment. The wait for it may be interrupted without harm to a snapshot."""
        started = time.perf_counter()
        if not self.source.pending:
            self._request(self.fragments, self._boundary)
        following = self.fragments + 1
        # Nothing is collected while members are changed, so no fragment is from a policy that is gone.
        overlaps = self.learner.overlaps and self.step + self._steps_per_fragment < self.next_change
        early_weights = self.learner.weights(following) if overlaps else {}
        if isinstance(self.source, ReportSource):
            self.source.pause_step = int(min(self.next_change, self.config.steps))
        goes_on = early_weights and self.step + self._steps_per_fragment < self.config.steps
        if goes_on and isinstance(self.source, ActorSource):
            weights = by_rows(early_weights, self.config.envs_per_member)
            fragment, marked = self.source.exchange(weights, following, self.fragments)
        else:  # Other sources do nothing until they are waited for, so their next request can wait too.
            fragment = self.source.receive(copy=self.learner.overlaps)
            marked = mark(self.source.arrays, self.source.pool.history)
        self._next_boundary = _Boundary(marked, early_weights)
        self.simulation_s += time.perf_counter() - started
        return fragment

    def learn(self, fragment: Fragment) -> Metrics:
        started = time.perf_counter()
        self.scores.add(fragment)
        self._require_ranking_key(fragment)
        with np.errstate(all="ignore"):  # A diverged member is reported once, not by every operation.
            metrics = self.learner.update(fragment, self.fragments)
        self.fragments, self._boundary = self.fragments + 1, self._next_boundary
        self._cautions.check(fragment, self.step)
        self.learning_s += time.perf_counter() - started
        return metrics

    def replace_members(self, copies: Mapping[int, Mapping[str, Any]]) -> None:
        """Give members another's state. Their envs, their counters and SAC's replay stay their own."""
        self._change(copies)
        for member in copies:
            self.scores.forget_member(member)
            for arrays in (self.source.arrays, self._boundary.marked):
                if "memory" in arrays:
                    arrays["memory"].reshape(self.config.population, -1)[member] = 0

    def follow_schedule(self) -> None:
        due = [entry for entry in self.config.schedule if entry["step"] <= self.step]
        settings = {f"setting.{name}": one for entry in due for name, one in entry.items() if name != "step"}
        self._change(dict.fromkeys(range(self.config.population), settings) if settings else {})

    def lineage_entry(self, member: int, settings: Mapping[str, float]) -> dict[str, Any]:
        return {"step": self.step, "group": self.config.seed, "member": member, "settings": settings}

    def returns(self) -> np.ndarray:
        """[P] each member's recent mean return. NaN if it has none, or has diverged."""
        return self.standings("return")

    def standings(self, key: str | None = None) -> np.ndarray:
        """The same for what the members are ranked by."""
        means = self.scores.means().get(score_name(key or self.config.rank_by), np.nan)
        return np.where(self.learner.diverged(), np.nan, means)

    def best_member(self) -> int:
        unscored = np.where(self.learner.diverged(), -np.inf, np.finfo(float).min)
        return int(np.argmax(np.fmax(self.standings(), unscored)))

    def stored_policy(self) -> PolicySpec:
        return dataclasses.replace(
            self.learner.policy, encoder=import_name(self.learner.policy.encoder) or ""
        )

    def snapshot(self) -> Snapshot:
        return Snapshot(
            step=self.step,
            policy=self.stored_policy(),
            best_member=self.best_member(),
            groups={
                "weights": self.learner.weights(self.fragments),
                "learner": self.learner.read_state(),
                "scores": self.scores.state,
                "next_weights": self._boundary.early_weights,
                "episodes": self._position(),
            },
            details={
                "fragments": self.fragments,
                "steps": self.config.steps,
                "returns": self.returns(),
                "diverged": self.learner.diverged(),
                "standings": self.standings(),
                "changed_at": self.changed_at,
                "lineages": self.lineages,
            },
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Take up a saved state, before the first fragment and after any replay is loaded."""
        snapshot.policy.positions_in(self.source.pool.description)
        groups = snapshot.groups
        _require_same_shapes(groups["learner"], self.learner.state)
        self.learner.write_state(groups["learner"])
        self.scores.state.update(groups["scores"])
        self._send_shaping()
        self.fragments, self.changed_at = snapshot.details["fragments"], snapshot.details.get("changed_at", 0)
        self.lineages = snapshot.details.get("lineages", self.lineages)
        position = groups.get("episodes", {})
        self._boundary, self._restored_position = _Boundary({}, groups.get("next_weights", {})), position
        # An episode whose reward weights may have changed on the way will not earn the same again.
        earned = np.where(self.scores.state["inherited"], np.nan, self.scores.state["running.return"]).ravel()
        earned[:] = np.nan if self.config.schedule else earned
        if position and not self.source.play_to({**position, "return": earned}):
            warnings.warn(
                "The running episodes could not be played again exactly, so training goes on with new episodes.",
                CorralWarning,
                stacklevel=2,
            )
            position.pop("length", None)
            self._restart_episodes()
        for name in position.keys() & {"episode", "memory"}:
            self.source.arrays[name][:] = position[name]

    def _change(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        learner = self.learner
        before = {member: shaping.weights_of(learner, member) for member in changes}
        learner.change_members(changes)
        reshaped = [member for member in changes if shaping.weights_of(learner, member) != before[member]]
        if reshaped:
            self._send_shaping()
        if learner.replay:  # Its rewards were earned under the old weights.
            learner.replay.forget(reshaped)

    def _send_shaping(self) -> None:
        if shaping.send(self.learner, self.source.pool):
            self._restart_episodes()

    def _restart_episodes(self) -> None:
        self._must_restart = True
        self.learner.forget_episodes()
        self.scores.forget_episodes()

    def _require_ranking_key(self, fragment: Fragment) -> None:
        key, state = self.config.rank_by, self.scores.state
        if f"recent.{score_name(key)}" in state:
            return
        self._fragments_without_key += (fragment.ended & fragment.valid).any()
        # Each crash may have taken the infos of one fragment with it.
        if self._fragments_without_key > self.source.pool.restarts:
            known = [name.removeprefix("info/") for name in self.scores.means() if name.startswith("info/")]
            raise ConfigError(
                f"rank_by is {key!r}, but an episode ended with no such number in its last info."
                f"{suggestion(key, known)} It has: {', '.join(known) or 'none'}."
            )

    def _position(self) -> Position:
        marked = self._boundary.marked
        return position_at(marked, self.source.pool.history) if marked else self._restored_position

    def _start_source(self) -> None:
        config, learner, source = self.config, self.learner, self.source
        # A worker that was given a GPU sees only that one.
        if isinstance(source, ReportSource):
            assert isinstance(learner, A3C)
            source.start(learner, config.device if config.gpus else "cpu", episode_keys(config))
            return
        device = self.engine.device
        if device != "cpu" and not isinstance(source, HostSource):
            device = "cuda:0" if config.gpus else "cpu"
        bind = self.engine.acting
        if (
            isinstance(source, HostSource)
            and self.engine.name == "torch"
            and device == batched.tensor_device(source.pool)
        ):
            source.device, bind = device, self.engine.bind
        start_population(source, config, learner.policy, bind, learner.fragment_steps, device)

    def _request(self, number: int, after: _Boundary) -> None:
        weights = by_rows(after.early_weights or self.learner.weights(number), self.config.envs_per_member)
        self.source.request(weights, number, number - bool(after.early_weights), self._must_restart)
        self._must_restart = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.source.pool.close()
