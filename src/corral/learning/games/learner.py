"""A population whose members each hold a policy for every group of a game."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from corral.config.run import RunSettings
from corral.data.games import Game
from corral.data.shared import Arrays
from corral.learning.fragment import Fragment
from corral.learning.games import league
from corral.learning.games.league import League
from corral.learning.games.moves import GameOutcomes, OwnMoves
from corral.learning.learner import SETTING, Learner, Metrics, StepSize
from corral.learning.policy_learner import PolicyLearner
from corral.learning.shards import PER_ENV
from corral.policy.acting import Weights, extras_layout
from corral.policy.seats import own_arrays, prefix_of

_STEPS_MULTIPLE = 8
"""A fragment of moves is padded to a multiple of this, so that its batches take few shapes."""


class GameLearner(Learner):
    """It hands each group's own moves to a learner of that group, which knows nothing of games.

    Its state holds the very arrays of theirs, under `prefix_of` each group. A member's settings serve all its groups.
    Whatever asks about one policy, such as `architecture`, is answered for the first group.
    """

    def __init__(self, config: RunSettings, game: Game, learners: Sequence[PolicyLearner]) -> None:
        first = learners[0]
        super().__init__(config, first.architecture, first.engine, first.shard)
        self.fragment_steps = first.fragment_steps
        self.overlaps = first.overlaps
        self.fixed_settings = first.fixed_settings
        self.info_keys = list(dict.fromkeys(key for learner in learners for key in learner.info_keys))
        self.game = game
        self._learners = learners
        specs = [
            dataclasses.replace(learner.policy, group=group.name, agents=tuple(group.agents))
            for learner, group in zip(learners, game.groups, strict=True)
        ]
        self.policy = dataclasses.replace(specs[0], other_groups=tuple(specs[1:]))
        self.state = {name: array for name, array in first.state.items() if name.startswith(SETTING)}
        settings = dict(self.state)
        self._moves = []
        not_inherited = [league.PREFIX]
        for number, learner in enumerate(learners):
            prefix = prefix_of(number)
            moves = self._own_moves(number)
            self._moves.append(moves)
            own = {name: array for name, array in learner.state.items() if name not in settings}
            own |= {f"{PER_ENV}kept.{name}": array for name, array in moves.kept.items()}
            self.state |= {prefix + name: array for name, array in own.items()}
            learner.state.update(settings)
            not_inherited += [prefix + start for start in learner.not_inherited]
        self.not_inherited = tuple(not_inherited)
        self.league = (
            League(game, self.weights(0), config.past_selves, config.seed) if config.self_play else None
        )
        if self.league:
            self.state |= self.league.state

    @property
    def learners(self) -> Sequence[PolicyLearner]:
        return self._learners

    def update(self, fragment: Fragment, number: int) -> Metrics:
        outcomes = GameOutcomes.of(fragment)
        metrics: Metrics = {}
        for group, learner, moves in zip(self.game.groups, self.learners, self._moves, strict=True):
            suffix = f"/{group.name}" if len(self.learners) > 1 else ""
            learner.experience.requests.require_infos(fragment)  # It is enough that any agent has a key.
            own = _learn(learner, moves.take(fragment, outcomes), number)
            metrics |= {name + suffix: values for name, values in own.items()}
        if self.league:
            self.league.record(fragment, outcomes)
            done = number + 1
            self.league.freeze_if_due(done, self._steps_before(done), self.weights(done), self.diverged())
            metrics[league.RATING] = self.league.standings()[0]
        return metrics

    def weights(self, number: int) -> Weights:
        return {
            prefix_of(group) + name: array
            for group, learner in enumerate(self.learners)
            for name, array in learner.weights(number).items()
        }

    def collecting_weights(self, number: int) -> Weights:
        return self.league.seated(self.weights(number)) if self.league else self.weights(number)

    def gradient_steps(self) -> int:
        return sum(learner.gradient_steps() for learner in self.learners)

    def step_size(self) -> StepSize:
        return max((learner.step_size() for learner in self.learners), key=lambda size: size.work)

    def diverged(self) -> np.ndarray:
        return np.any([learner.diverged() for learner in self.learners], axis=0)

    def read_state(self) -> Arrays:
        for learner in self.learners:
            learner.read_state()
        return self.state

    def write_state(self, changes: Arrays) -> None:
        for number, learner in enumerate(self.learners):
            learner.write_state(self._part(changes, number))
        for name, values in changes.items():
            self.state[name][:] = values

    def change_members(self, changes: Mapping[int, Mapping[str, Any]]) -> None:
        # What a learner makes of a change stands, so they come last. Each must see the old settings, which all share.
        old_settings = {
            name: self.state[name].copy() for name in self.learners[0].state if name.startswith(SETTING)
        }
        for member, own in changes.items():
            for name, value in own.items():
                self.state[name][member] = value
        for number, learner in enumerate(self.learners):
            for name, array in old_settings.items():
                self.state[name][:] = array
            learner.change_members({member: self._part(own, number) for member, own in changes.items()})
        replaced = [member for member, own in changes.items() if "parameters" in own]
        for moves in self._moves:
            moves.forget(replaced)
        if self.league:
            for member in replaced:
                self.league.forget_player(member)

    def start_from(self, changes: Arrays) -> None:
        (learner,) = self.learners
        learner.start_from(changes)
        if self.league:
            self.league.begin_with(self.weights(0))

    def forget_episodes(self) -> None:
        for learner, moves in zip(self.learners, self._moves, strict=True):
            learner.forget_episodes()
            moves.forget()

    def _own_moves(self, number: int) -> OwnMoves:
        learner = self.learners[number]
        multiple = learner.experience.sequence_steps if learner.policy.memory_width else _STEPS_MULTIPLE
        shape = (self.members, self.config.envs_per_member)
        return OwnMoves(self.game, number, extras_layout(learner.policy), shape, multiple)

    def _part(self, arrays: Mapping[str, Any], number: int) -> dict[str, Any]:
        """What the learner of one group holds of these, under its own names."""
        settings = {name: value for name, value in arrays.items() if name.startswith(SETTING)}
        own = own_arrays(dict(arrays), number) | settings
        return {name: value for name, value in own.items() if name in self.learners[number].state}


def _learn(learner: Learner, moves: Fragment, number: int) -> Metrics:
    """Update a group's learner. A member whose agents of that group made no move stays as it is, with NaN metrics.

    It would otherwise drift on its optimiser's momentum, and its normalisers would count the padding.
    """
    is_idle = ~moves.valid.any(axis=(1, 2))
    if not is_idle.any():
        return learner.update(moves, number)
    before = {name: array[is_idle] for name, array in learner.read_state().items()}
    metrics = learner.update(moves, number)
    learner.change_members(
        {
            member: {name: array[position] for name, array in before.items()}
            for position, member in enumerate(np.flatnonzero(is_idle).tolist())
        }
    )
    return {name: np.where(is_idle, np.nan, values) for name, values in metrics.items()}
