"""The members of a run: their learner, their scores and their descent."""

import contextlib
import difflib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from corral.config.population import ROUNDS
from corral.config.settings import suggestion
from corral.errors import warn
from corral.host.infos.info_numbers import name_of
from corral.learning.clock import TimeSpent, last_step
from corral.learning.episodes import fails_more
from corral.learning.fragment import Fragment
from corral.learning.learner import SETTING, Learner, Metrics
from corral.learning.scores import Scores

Lineage = list[dict[str, Any]]
"""Who held a member's weights from which step on, and with which settings."""

_DIGITS = re.compile(r"\d+")


class Population:
    """A learner with its members' scores and lineages, and the count of the fragments that it has learned from."""

    def __init__(self, learner: Learner) -> None:
        config = self.config = learner.config
        self.learner = learner
        self.scores = Scores(config.population, config.envs_per_member, config.rank_by, config.rank_sign)
        self.steps_per_fragment = learner.fragment_steps * config.envs_per_member
        self.fragments = 0
        self.changed_at = 0
        """The step at which a round of PBT was last held or put off, or at which the schedule was last followed."""
        self.timed_rounds, self.timed_round_at = 0, 0
        """Where rounds of PBT go by the clock: the number and the step of the latest one that it has called for."""
        self.time_spent = TimeSpent()
        """Up to the end of the latest update."""
        self.is_whole = True
        """False once an exception has cut a change short. A snapshot would then be half old and half new."""
        self.varied = {*config.search, *(name for entry in config.schedule for name in entry)} - {"step"}
        """The settings that may change during the run, and so are logged."""
        self._has_checked_ranking = False
        self.follow_schedule()
        self.lineages: list[Lineage] = [[self.lineage_entry(member)] for member in range(config.population)]

    @property
    def step(self) -> int:
        """Steps that each member's envs have been given. A crash or a step spent on a reset is no transition."""
        return self.fragments * self.steps_per_fragment

    @property
    def last_step(self) -> int:
        """Where the run ends. With `minutes`, that is an estimate from its pace so far."""
        return last_step(self.step, self.time_spent.share_of(self.config.minutes), self.config.step_limit)

    @property
    def is_finished(self) -> bool:
        return self.step >= self.last_step

    @property
    def next_change(self) -> float:
        """The step from which a round of PBT, or an entry of the schedule, is due."""
        if every := self.config.pbt_steps:
            return (self.changed_at // every + 1) * every
        if self.timed_round_at > self.changed_at:
            return self.timed_round_at
        return next((one["step"] for one in self.config.schedule if one["step"] > self.changed_at), math.inf)

    def note_time(self, spent: TimeSpent) -> None:
        """Move the schedules on. A round that is due waits one fragment, since collection may be that far ahead."""
        config, learner = self.config, self.learner
        self.time_spent = spent
        learner.note_progress(spent.share_of(config.minutes))
        rounds = int(ROUNDS * learner.progress(self.fragments))
        is_waiting = self.timed_round_at > self.changed_at
        if config.pbt and not config.pbt_steps and rounds > self.timed_rounds and not is_waiting:
            self.timed_rounds, self.timed_round_at = rounds, self.step + self.steps_per_fragment

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Mark the population as not `is_whole` until the code within has finished."""
        self.is_whole = False
        yield
        self.is_whole = True  # After an exception it stays false.

    def learn(self, fragment: Fragment, update: Callable[[Fragment, int], Metrics]) -> Metrics:
        """Score a fragment and learn from it by `update`."""
        self.scores.add(fragment)
        if not self._has_checked_ranking and self.scores.state["episodes"].any():
            self._has_checked_ranking = True
            if lack := self.lack_of_ranking():
                warn(f"{lack} It counts as false until one has.")
        with np.errstate(all="ignore"):  # A diverged member is reported once, not by every operation.
            metrics = update(fragment, self.fragments)
        self.fragments += 1
        return metrics

    def replace_members(self, copies: Mapping[int, Mapping[str, Any]]) -> None:
        """Give members another's state. Their envs, their counters and their replay stay their own."""
        self.learner.change_members(copies)
        for member in copies:
            self.scores.forget_member(member)

    def set(self, settings: Mapping[int, Mapping[str, float]]) -> None:
        """Change some members' settings from now on."""
        changed = [
            member
            for member, new in settings.items()
            if not new.items() <= self.learner.settings_of(member).items()
        ]
        self.varied.update(*settings.values())
        self.learner.change_members(
            {
                member: {SETTING + name: value for name, value in new.items()}
                for member, new in settings.items()
            }
        )
        for member in changed:
            self.lineages[member] = [*self.lineages[member], self.lineage_entry(member)]

    def follow_schedule(self) -> None:
        """Apply the entries that have fallen due since it was last followed."""
        first = self.changed_at + 1 if self.step else 0
        due = [entry for entry in self.config.schedule if first <= entry["step"] <= self.step]
        settings = {SETTING + name: one for entry in due for name, one in entry.items() if name != "step"}
        if settings:
            self.learner.change_members(dict.fromkeys(range(self.config.population), settings))

    def forget_episodes(self) -> None:
        """The running episodes will not go on."""
        self.learner.forget_episodes()
        self.scores.forget_episodes()

    def lineage_entry(self, member: int, settings: Mapping[str, float] | None = None) -> dict[str, Any]:
        settings = self.learner.settings_of(member) if settings is None else settings
        return {"step": self.step, "group": self.config.seed, "member": member, "settings": settings}

    def returns(self) -> np.ndarray:
        """[P] each member's recent mean return. NaN if it has none, or has diverged."""
        return self.standings("return")

    def standings(self, key: str | None = None) -> np.ndarray:
        """[P] each member's recent mean of `key`, or else of what the members are ranked by."""
        means = self.scores.mean_of(key or self.config.rank_by)
        return np.where(self.learner.diverged(), np.nan, means)

    def merits(self) -> np.ndarray:
        """The standings, with the sign under which higher is better. NaN for a member whose failures rule it out."""
        return np.where(fails_more(*self.scores.failures()), np.nan, self.config.rank_sign * self.standings())

    def of_round(self) -> tuple[np.ndarray, np.ndarray]:
        """[P] what a round of PBT goes by, and its standard error."""
        return self.scores.of_round()

    def details(self) -> dict[str, Any]:
        """What else a snapshot tells of it, as plain data."""
        return {}

    def best_member(self) -> int:
        """Of those that tie, the one with the fewest failures."""
        unscored = np.where(self.learner.diverged(), -np.inf, np.finfo(float).min)
        failures, _ = self.scores.failures()
        return int(np.lexsort((failures, -np.fmax(self.merits(), unscored)))[0])

    @property
    def is_ranking_misspelt(self) -> bool:
        """Whether no episode has had what members are ranked by, but nearly that. `goal_2` is no slip for `goal_3`."""
        key = name_of(self.config.rank_by)
        others = [
            one
            for one in ("return", *self.scores.info_keys())
            if _DIGITS.sub("", one) != _DIGITS.sub("", key)
        ]
        return bool(self.lack_of_ranking() and difflib.get_close_matches(key, others, cutoff=0.8))

    def lack_of_ranking(self) -> str | None:
        """Says so if no episode has had what members are ranked by. A misspelt key looks like a rare success."""
        key, known = name_of(self.config.rank_by), self.scores.info_keys()
        if key in ("return", *known) or not self.scores.state["episodes"].any():
            return None
        return (
            f"rank_by is {key!r}, but no episode has had such a number in its last info."
            f"{suggestion(key, [*known, 'return'])} They have: {', '.join(known) or 'none'}."
        )
