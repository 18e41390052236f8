"""Joins a population to a source: it asks for each fragment with the right weights, and reaches the envs between."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from corral.collection.allocation import allocation_for
from corral.collection.curricula import Curricula
from corral.collection.env_calls import CallLog, EnvCall, reward_weights
from corral.collection.goal_judge import goal_judge
from corral.collection.positions import Position, position_at
from corral.collection.source import Collected, RolloutJob, RolloutSource
from corral.data.shared import Arrays
from corral.errors import ConfigError, warn
from corral.learning.fragment import Fragment
from corral.learning.learner import Metrics
from corral.learning.population import Population
from corral.policy.acting import Weights


class RolloutManager:
    """Gets each fragment from a source and hands it to the population, and makes calls on the envs in between.

    Where collection overlaps learning, the workers are a fragment ahead of the population.

    A snapshot is always of the moment between the two, and a change to the envs takes hold one fragment later.
    """

    def __init__(self, population: Population, source: RolloutSource) -> None:
        self.source = source
        self.allocation = allocation_for(population.config, source.pool.task.game)
        self.log = CallLog()
        self.curricula = Curricula(source.pool)
        self.early_weights: Weights = {}
        """If collection overlaps learning, what the next fragment acts with: the weights before the last update."""
        self._population = population
        self._learner = population.learner
        self._marked: Arrays = {}
        self._restored_position: Position = {}
        self._held: Collected | None = None
        """The next fragment, if it had to be finished before the envs could be called."""
        self._owed_calls: collections.deque[EnvCall] = collections.deque()
        """Those of a resumed run that its envs have not had yet."""
        self._must_restart = False
        source.start(self._learner, self.allocation)
        if self._learner.hindsight:
            self._learner.hindsight.judge = goal_judge(source.pool, self._minding_restarts)
        if reward_weights(self._learner, 0):
            self._make(EnvCall.of_shaping(self._learner))

    def collect(self) -> Fragment:
        """The next fragment. The wait for it may be interrupted without harm to a snapshot."""
        population, source = self._population, self.source
        following = population.fragments + 1
        end_step = population.step + population.steps_per_fragment
        # Nothing is collected while members are changed, so no fragment is from a policy that is gone.
        overlaps = self._learner.overlaps and end_step < population.next_change
        if self._owed_calls:
            self._make_idle()
        if not (self._held or source.pending):
            source.request(self._job(population.fragments, self.early_weights))
        self._next_weights = self._learner.collecting_weights(following) if overlaps else {}
        # Only an idle worker can say where its curriculum stands.
        has_curriculum = source.pool.task.has_curriculum
        goes_on = overlaps and end_step < population.config.step_limit and not has_curriculum
        if self._held:
            self._collected, self._held = self._held, None
            if goes_on:
                source.request(self._job(following, self._next_weights))
        elif goes_on:
            self._collected = source.exchange(self._job(following, self._next_weights))
        else:
            self._collected = source.receive(copy=self._learner.overlaps)
        with self._minding_restarts():
            self.curricula.note()
        return self._collected.fragment

    @property
    def workers_learning_s(self) -> float:
        """How much of the last `collect` the workers spent on an update."""
        return self._collected.learned.seconds if self._collected.learned else 0.0

    def learn(self, fragment: Fragment) -> Metrics:
        """Let the population learn from the fragment that was just collected."""
        population = self._population
        learned = self._collected.learned
        with population.changing():
            if learned:
                for envs in learned.crashes:
                    population.scores.add_crash(envs)
                population.scores.forget_episodes(learned.restarted)
            elif self._collected.job.restart:
                population.forget_episodes()
            update = learned.update if learned else self._learner.update
            metrics = population.learn(fragment, update)
            self._marked = self._collected.marked
            self.early_weights = self._next_weights
        return metrics

    def call(self, call: EnvCall) -> list[Any]:
        """Make a call on the envs, and keep it. Returns each env's result."""
        if (
            call.member is not None
            and self.allocation.members > 1
            and self.source.pool.task.batch is not None
        ):
            raise ConfigError(
                "A batched simulator is one object for all members, so a call cannot name one member."
            )
        if call.member is not None and self._learner.config.share_replay:
            raise ConfigError(
                "Members that share replay must have the same envs, so a call cannot name one member. Call them all."
            )
        self.log.require_room(call)
        self._make_idle()
        call = dataclasses.replace(call, fragment=self._population.fragments + bool(self._held))
        with self._minding_restarts():
            results, call = call.make_first(self.source.pool, self.allocation)
        self.log.add(call)
        with self._minding_restarts():
            self.curricula.note()
        for position in (self._marked, self._restored_position):
            if "env_state" in position and not self._held:
                position["env_state"] = self.source.arrays["env_state"].copy()
        return results

    @contextlib.contextmanager
    def following_settings(self) -> Iterator[None]:
        """Afterwards, hand the envs any reward weights that have changed."""
        members = range(self.allocation.members)
        before = [reward_weights(self._learner, member) for member in members]
        yield
        changed = [member for member in members if reward_weights(self._learner, member) != before[member]]
        if changed:
            self.call(EnvCall.of_shaping(self._learner))
            self._learner.forget_rewards(changed)

    def clear_memory(self, members: Iterable[int]) -> None:
        """Clear these members' recurrent state, since other policies have taken their places in mid-episode."""
        for arrays in (self.source.arrays, self._marked):
            if "memory" in arrays:
                self.allocation.by_member(arrays["memory"])[list(members)] = 0

    def position(self) -> Position:
        return (
            position_at(self._marked, self.source.pool.history) if self._marked else self._restored_position
        )

    def restore(
        self,
        position: Position,
        early_weights: Weights,
        calls: Iterable[Mapping[str, Any]] | None,
        curricula: Arrays,
    ) -> None:
        """Bring the envs to where a snapshot's stood. `calls` is None if it is from before they were kept."""
        self.early_weights = early_weights if self._learner.overlaps else {}
        self._restored_position = position
        self.log = CallLog(calls or ())
        self._owed_calls = collections.deque(self.log.calls)
        if calls is None and reward_weights(self._learner, 0):
            self.log.add(EnvCall.of_shaping(self._learner))
            self._owed_calls.extend(self.log.calls)
        self._make_owed_calls(0)
        is_exact = not position or self._play_to(position)
        self._make_owed_calls(self._population.fragments)
        self.curricula.restore(curricula)
        arrays = self.source.arrays
        for name in position.keys() & arrays.keys() & {"episode", "memory"}:
            arrays[name][:] = position[name]
        if not is_exact:
            message = "The running episodes could not be played again exactly, so training goes on with new episodes."
            warn(message)
            self._must_restart = True
            if "env_state" in position and "env_state" in arrays:
                arrays["env_state"][:] = position["env_state"]
                arrays["env_state_is_given"][:] = True

    def _play_to(self, position: Position) -> bool:
        """Play the running episodes again up to a position, and return whether that worked.

        Each call is made again at the step of the running episodes at which it first was.
        """
        population = self._population
        scores = population.scores.state
        earned = np.where(scores["inherited"], np.nan, scores["running.return"]).ravel()
        if population.config.schedule:
            # A snapshot may lack the calls that changed the reward weights on the way.
            earned[:] = np.nan
        longest = int(position["length"].max()) if "length" in position else 0
        stops = {}
        for call in self._owed_calls:
            steps_left = (population.fragments - call.fragment) * self._learner.fragment_steps
            if steps_left > 0:
                stops[min(steps_left, longest + 1)] = functools.partial(self._make_owed_calls, call.fragment)
        return self.source.play_to({**position, "return": earned}, stops)

    def _make_owed_calls(self, up_to_fragment: int, is_repeat: bool = True) -> None:
        while self._owed_calls and self._owed_calls[0].fragment <= up_to_fragment:
            self._make(self._owed_calls.popleft(), is_repeat)

    def _make_idle(self) -> None:
        """Finish the fragment under way. One that could be under way is collected too, so that all sources agree."""
        number = self._population.fragments
        if self.early_weights and not self._held:
            if not self.source.pending:
                self.source.request(self._job(number, self.early_weights))
            self._held = self.source.receive(copy=True)
        self.source.pause()
        self._make_owed_calls(number + 1, is_repeat=False)  # The envs' stored states do not have these yet.

    def _make(self, call: EnvCall, is_repeat: bool = False) -> None:
        with self._minding_restarts():
            call.make(self.source.pool, self.allocation, is_repeat)

    @contextlib.contextmanager
    def _minding_restarts(self) -> Iterator[None]:
        """If a worker is replaced within, let the next fragment begin new episodes.

        A worker that is replaced between fragments has no episodes to go on with.
        """
        restarts = self.source.pool.restarts
        try:
            yield
        finally:
            self._must_restart |= self.source.pool.restarts != restarts

    def _job(self, number: int, early_weights: Weights) -> RolloutJob:
        restart, self._must_restart = self._must_restart, False
        return RolloutJob(
            weights=self.allocation.dealt(early_weights or self._learner.collecting_weights(number)),
            number=number,
            version=number - bool(early_weights),
            restart=restart,
            pause_step=int(min(self._population.next_change, self._population.config.step_limit)),
        )
