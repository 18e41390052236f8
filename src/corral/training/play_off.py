"""Lets a member's earlier policies play against its newest, when training may have made it worse.

They play fresh episodes in the run's own envs, since only those are sure to stand at the last stage of a curriculum.
So it comes after the last save, and training cannot go on afterwards.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from corral.algorithms.config import Config
from corral.collection.source import RolloutJob
from corral.data.shared import Arrays
from corral.learning.candidates import Candidate, Merit
from corral.learning.episodes import fails_more
from corral.learning.fragment import Fragment
from corral.learning.learner import SETTING
from corral.learning.scores import WINDOW, Scores
from corral.policy.trained import policy_state
from corral.reporting.statistics import number
from corral.runs.choice import Choice, Earlier
from corral.training.trainer import Trainer

_FEWEST_EPISODES = 16
_SHARE_OF_TRAINING = 1 / 16
"""Between the fewest and a whole window, a policy plays this share of the episodes that its member trained on."""
_BY_GROUP = "info/return/"


class _Result(NamedTuple):
    merit: Merit
    failures: int
    episodes: int
    by_group: tuple[float, ...]
    """In a game, each group's return."""

    def beats(self, other: "_Result", lowest: float) -> bool:
        """In a game no group may do worse, for the agents' mean also falls when one side learns to beat another."""
        counts = np.array([[one.failures, one.episodes] for one in (self, other)])
        is_ruled_out, is_other_ruled_out = fails_more(*counts.T)
        if is_ruled_out or is_other_ruled_out:
            return bool(is_other_ruled_out and math.isfinite(self.merit.mean))
        costs_no_group = all(
            own >= others for own, others in zip(self.by_group, other.by_group, strict=False)
        )
        return costs_no_group and self.merit.is_clearly_above(other.merit, lowest)


def play_off(
    trainer: Trainer, step: int, rivals: Mapping[int, Sequence[Candidate]], lowest: Sequence[float]
) -> Choice:
    """Choose for each member between the learner's policy, which is of `step`, and its `rivals`.

    `lowest` are the members' worst merits.
    """
    learner, population = trainer.learner, trainer.population
    original = {name: array.copy() for name, array in learner.read_state().items()}
    try:
        winners, newest = _winners(_Arena(trainer, original), rivals, lowest)
        state = _with_policies(original, {member: one for member, (one, _) in winners.items()})
        learner.write_state(state)
        weights = learner.weights(population.fragments)
    finally:
        learner.write_state(original)
    merits = np.nan_to_num(population.merits(), nan=-np.inf)
    earlier = {}
    for member, (candidate, result) in winners.items():
        merits[member] = result.merit.mean
        earlier[member] = Earlier(
            candidate.step, _reason(trainer.config, step, candidate, result, newest[member])
        )
    return Choice(earlier=earlier, best_member=int(np.argmax(merits)), weights=weights, learner=state)


def _winners(
    arena: "_Arena", rivals: Mapping[int, Sequence[Candidate]], lowest: Sequence[float]
) -> tuple[dict[int, tuple[Candidate, _Result]], dict[int, _Result]]:
    """By member, its best rival if that beats the newest policy, and how the newest did."""
    newest = arena.play({}, list(rivals))
    winners: dict[int, tuple[Candidate, _Result]] = {}
    for heat in itertools.zip_longest(*rivals.values()):
        playing = {member: one for member, one in zip(rivals, heat, strict=True) if one}
        for member, result in arena.play(playing, list(playing)).items():
            leads = member not in winners or result.merit.mean >= winners[member][1].merit.mean
            if leads and result.beats(newest[member], lowest[member]):
                winners[member] = playing[member], result
    if winners:  # An env that changes as it is played may have become easier meanwhile.
        again = arena.play({}, list(winners))
        winners = {
            member: one for member, one in winners.items() if one[1].beats(again[member], lowest[member])
        }
    return winners, newest


class _Arena:
    """The training envs, in which policies act as they do in training, and nothing is learned."""

    def __init__(self, trainer: Trainer, original: Arrays) -> None:
        self._trainer = trainer
        self._original = original
        self._numbers = itertools.count(trainer.population.fragments + 1)
        trainer.source.pool.settle()
        trainer.source.pending = None
        self._collect(_with_policies(original, {}), restart=True)  # It may hold steps from before.

    def play(self, earlier: Mapping[int, Candidate], members: list[int]) -> dict[int, _Result]:
        """How these members do, each with its `earlier` policy or else its newest."""
        config, population = self._trainer.config, self._trainer.population
        trained_on = population.scores.state["episodes"][members].max()
        episodes = np.clip(trained_on * _SHARE_OF_TRAINING, _FEWEST_EPISODES, WINDOW)
        per_env = math.ceil(episodes / config.envs_per_member)
        state = _with_policies(self._original, earlier)
        scores = Scores(config.population, config.envs_per_member, config.rank_by, config.rank_sign)
        for fragment in range(population.fragments):  # Never for longer than the run itself.
            scores.add(self._collect(state, restart=fragment == 0))
            if not scores.awaits_episodes(per_env)[members].any():
                break
        means, errors = scores.of_round()
        failures, played = scores.failures()
        groups = [one for name, one in sorted(scores.means().items()) if name.startswith(_BY_GROUP)]
        return {
            member: _Result(
                Merit(config.rank_sign * float(means[member]), float(errors[member])),
                int(failures[member]),
                int(played[member]),
                tuple(float(group[member]) for group in groups) if len(groups) > 1 else (),
            )
            for member in members
        }

    def _collect(self, state: Arrays, restart: bool) -> Fragment:
        """Workers that learn by themselves get the state again for each fragment, and a learning rate of 0."""
        trainer, fragment = self._trainer, next(self._numbers)
        learner, rate = trainer.learner, f"{SETTING}learning_rate"
        learner.write_state(state | ({rate: np.zeros(learner.members)} if rate in learner.state else {}))
        job = RolloutJob(
            weights=trainer.rollouts.allocation.dealt(
                learner.collecting_weights(trainer.population.fragments)
            ),
            number=fragment,
            version=fragment,
            restart=restart,
            pause_step=(fragment + 1) * trainer.population.steps_per_fragment,
        )
        trainer.source.request(job)
        return trainer.source.receive(copy=False).fragment


def _with_policies(state: Arrays, earlier: Mapping[int, Candidate]) -> Arrays:
    """The part of a learner's state that makes the policies, with earlier ones for some members."""
    result = {name: array.copy() for name, array in policy_state(state).items()}
    for member, candidate in earlier.items():
        for name, values in candidate.state.items():
            result[name][member] = values
    return result


def _reason(config: Config, step: int, candidate: Candidate, earlier: _Result, newest: _Result) -> str:
    def told(result: _Result) -> str:
        failed = f" ({result.failures} of {result.episodes} episodes failed)" if result.failures else ""
        return number(config.rank_sign * result.merit.mean) + failed

    return (
        f"Training made the policy worse. On fresh episodes at the run's end, the mean {config.rank_by} was "
        f"{told(earlier)} for that of step {candidate.step:,}, and {told(newest)} for the newest, of step "
        f"{step:,}."
    )
