"""Warns of what would otherwise make a run quietly wrong, at its start and as its data arrives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.config.algorithms import MANY_ROWS
from corral.config.run import USUAL_STEPS, RunSettings
from corral.data.games import AgentStatus, Game
from corral.data.tensors import to_numpy
from corral.errors import warn
from corral.learning.fragment import Fragment
from corral.learning.learner import Learner
from corral.learning.outliers import RATIO
from corral.learning.scores import LONGEST_USUAL_EPISODE
from corral.pool.task import Task
from corral.training.trainer import Trainer, Update

_LARGEST_RAW_INPUT = 1e5
_FRAGMENTS_BETWEEN_SCALE_CHECKS = 64
_MOST_USUAL_GRADIENT_STEPS = 5000
_FEWEST_USUAL_UPDATES = 50
_GAMES_TO_SHOW_A_FIXED_SUM = 16


def _warn_of_sizes(learner: Learner, task: Task) -> None:
    """Settings that suit a few envs go badly wrong with thousands, and the other way round."""
    config = learner.config
    envs, prefix = config.envs_per_member, config.algorithm.prefix
    if str(task.device).startswith("cuda") and config.num_envs is None:
        warn(
            f"The simulator is on a GPU, where {envs} envs for each member leave it idle. Set num_envs, such as 4096."
        )
    if learner.gradient_steps() > _MOST_USUAL_GRADIENT_STEPS:
        warn(
            f"Each update takes {learner.gradient_steps():,} gradient steps, where trainers for so many envs take "
            f"about 20. Raise {prefix}minibatch."
        )
    updates = math.ceil(USUAL_STEPS / (envs * learner.fragment_steps))
    if envs >= MANY_ROWS and updates < _FEWEST_USUAL_UPDATES and config.steps == USUAL_STEPS:
        warn(f"With {envs:,} envs, {USUAL_STEPS:,} steps make only {updates} updates. Set steps far higher.")


def _warn_of_emulated_bf16(trainer: Trainer) -> None:
    if trainer.config.precision != "bf16" or trainer.device != "cpu":
        return
    from corral.learning.arithmetic import has_native_bf16  # It imports torch.

    if not has_native_bf16():
        warn(
            "precision is bf16, but this processor has no bf16 instructions, so torch emulates them, and learning "
            "is slower than in float32, often many times. Leave precision out, or resume with --precision float32."
        )


def _uses_of_mean_return(config: RunSettings, game: Game) -> list[str]:
    """A sentence for each thing that the run chooses by the mean return of all a game's agents."""
    names = [f"return/{game.groups[0].name}"] if len(game.groups) == 1 else []
    has_rivals = config.population > 1 or config.pbt
    uses = []
    if has_rivals and config.ranking in ("return", *names):
        chooser = "PBT has nothing to select by" if config.pbt else "the best member is an arbitrary one"
        uses.append(f"So {chooser}: turn self_play on, which ranks members by a rating.")
    if config.best_by in ("eval_return_mean", *(f"eval_info/{name}" for name in names)):
        uses.append(
            f"So best_by {config.best_by} cannot tell snapshots apart: leave it out, and with self_play the best "
            "one goes by the rating."
        )
    return uses


class _FixedSumCheck:
    """Warns if a run chooses by the agents' mean return, in a game where one loses what another wins."""

    def __init__(self, config: RunSettings, game: Game) -> None:
        self._uses = _uses_of_mean_return(config, game)
        self._is_decided = not self._uses
        self._earned = np.zeros((0, len(game.agents)))
        """[games, seats] the returns of the latest games."""

    def check(self, fragment: Fragment) -> None:
        if self._is_decided:
            return
        latest = AgentStatus.within(fragment.final_observations).earned[fragment.ended & fragment.valid]
        earned = np.concatenate([self._earned, latest])
        self._earned = earned[-_GAMES_TO_SHOW_A_FIXED_SUM:]
        if len(earned) < _GAMES_TO_SHOW_A_FIXED_SUM:
            return
        means = earned.mean(axis=1)
        rounding = 1e-6 * np.abs(earned).max()
        if np.ptp(means) > rounding:
            self._is_decided = True
        elif np.ptp(earned, axis=0).max() > rounding:  # Games that all end alike show nothing.
            self._is_decided = True
            mean = means[0] if abs(means[0]) > rounding else 0
            warn(
                f"In every game so far, some agents lost what others won, and their mean return was {mean:g}. "
                + " ".join(self._uses)
            )


class Cautions:
    """Gives each warning once in a run."""

    def __init__(self, trainer: Trainer) -> None:
        learner, task = trainer.learner, trainer.plan.task
        self._learner = learner
        game = task.game
        self._fixed_sum = _FixedSumCheck(learner.config, game) if game else None
        self._leaves = [group.observations for group in game.groups] if game else [slice(None)]
        """Which of an observation's leaves each of its `learners` reads."""
        self._population = trainer.population
        self._scores = trainer.population.scores
        self._has_time_limit = task.time_limit is not None
        self._given: set[str] = set()
        self._fragments = 0
        _warn_of_emulated_bf16(trainer)
        for own in learner.learners:
            for reading in own.policy.readings:
                if reading.ambiguity:
                    warn(reading.ambiguity)
        if task.batch:
            _warn_of_sizes(learner, task)

    def check(self, update: Update) -> None:
        fragment, step = update.fragment, update.step
        self._check_episodes_end()
        if self._fixed_sum:
            self._fixed_sum.check(fragment)
        if dropped := self._scores.first_dropped:
            self._once(
                "infos",
                f"The infos have more numbers than a run keeps, so {dropped} and later ones are not logged.",
            )
        for learner, leaves in zip(self._learner.learners, self._leaves, strict=True):
            self._check_outliers(learner, step)
            if self._fragments % _FRAGMENTS_BETWEEN_SCALE_CHECKS == 0 and fragment.observations:
                self._check_scales(learner, fragment.observations[leaves])
        self._fragments += 1

    def _check_episodes_end(self) -> None:
        state = self._scores.state
        if state["episodes"].any():
            return
        if blow_ups := state["non_finite"].sum():
            if self._population.is_finished:
                self._once(
                    "blow-ups",
                    f"No episode has a score, because the env gave a NaN or an infinity {blow_ups:,} times. "
                    "Each cuts its episode short.",
                )
            return
        if self._has_time_limit:
            return
        longest = int(state["running.length"].max())
        if longest >= LONGEST_USUAL_EPISODE or self._population.is_finished:
            self._once(
                "time limit",
                f"This env has no time limit that Corral can see, and no episode has ended in {longest:,} steps. "
                "So it gets no score: set max_episode_steps.",
            )

    def _check_outliers(self, learner: Learner, step: int) -> None:
        outliers = learner.outliers
        if outliers is None:
            return
        if outliers.reward.any():
            member = int(np.flatnonzero(outliers.reward)[0])
            self._once(
                "reward",
                f"By step {step:,}, member {member} got a reward of {outliers.reward[member]:g}, far beyond the "
                "usual size. While such rewards are rare, they are limited in learning; reported returns stay raw. "
                "If they are meant, turn limit_outliers off.",
            )
        if outliers.observation.any():
            member = int(np.flatnonzero(outliers.observation)[0])
            label = learner.features.label(int(outliers.feature[member]))
            self._once(
                "observation",
                f"By step {step:,}, {label} of member {member} was {outliers.observation[member]:g}, over {RATIO:,.0f} "
                "times the usual size. The normaliser limits it, so that ordinary values stay apart. Check the env.",
            )

    def _check_scales(self, learner: Learner, observations: Sequence[Any]) -> None:
        """Of the leaves that reach a network as float32, with nothing taken off."""
        features, algorithm = learner.features, learner.config.algorithm
        fixes = {raw.position: "Centre it in a wrapper" for raw in features.raw if raw.picture is None}
        if algorithm.normalise_observations is False:
            fix = f"Turn {algorithm.prefix}normalise_observations on"
            fixes |= {part.position: fix for part in features.flat if part.is_continuous}
        for position, fix in fixes.items():
            latest = to_numpy(observations[position][:, :, -1])
            largest = np.abs(latest.astype(float)).max(initial=0)
            label = features.leaves[position].label("observation")
            if largest > _LARGEST_RAW_INPUT:
                self._once(
                    label,
                    f"{label} reaches {largest:g} and is not normalised. A network learns little from values "
                    f"so large, and float32 keeps only seven of their digits. {fix}.",
                )

    def _once(self, topic: str, message: str) -> None:
        warn(message, once=self._given, topic=topic)
