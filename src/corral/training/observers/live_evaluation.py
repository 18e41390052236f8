"""Evaluates members while they train: every `eval_steps`, and when the user asks."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from corral.algorithms.config import Config
from corral.config.files import overlay_arguments
from corral.config.settings import checked
from corral.config.simulators import SimulatorConfig
from corral.interrupts import Interrupts
from corral.learning.learner import Metrics
from corral.learning.scores import flags_in
from corral.pool.supervisor import IncidentHandler
from corral.training.evaluation.evaluator import (
    ENV_OVERRIDES,
    Evaluation,
    Evaluator,
    checked_episodes,
    require_overridable,
    with_held_out_kwargs,
    with_kwargs_for_all,
    with_placement,
)
from corral.training.evaluation.measures import as_metrics
from corral.training.observers.advance import Advance
from corral.training.trainer import Trainer


class LiveEvaluation:
    def __init__(self, trainer: Trainer, on_incident: IncidentHandler, interrupts: Interrupts) -> None:
        self._trainer = trainer
        self._on_incident = on_incident
        self._interrupts = interrupts
        self._config = config = with_held_out_kwargs(trainer.config.for_evaluation)
        self._periodic: Evaluator | None = None
        if config.eval_steps:
            self._periodic = self._open(config, list(range(config.population)), config.eval_episodes)
        self._kept: dict[tuple[int, int], Evaluator] = {}
        """That of the latest request, by its episodes and whose envs it has. Building simulators is slow."""

    def if_due(self, update: Advance) -> Metrics:
        interval = self._config.eval_steps
        if not (self._periodic and interval and update.passes(interval)):
            return {}
        with self._interrupts.interruptible():
            evaluations = self._run(self._periodic)
        metrics = as_metrics(evaluations)
        diverged = self._trainer.learner.diverged()
        return {name: np.where(diverged, np.nan, column) for name, column in metrics.items()}

    def on_request(
        self, episodes: int, member: int, deterministic: bool, settings: Mapping[str, Any]
    ) -> Evaluation:
        require_overridable(settings, ENV_OVERRIDES)
        episodes = checked_episodes(episodes)
        config = self._config
        if settings:
            with self._open(_overridden(config, settings), [member], episodes) as evaluator:
                return self._run(evaluator, deterministic=deterministic)[0]
        envs_differ = config.member_env_kwargs or config.listed_envs
        key = (episodes, member if envs_differ else 0)
        if key not in self._kept:
            self._close_kept()
            self._kept[key] = self._open(config, [member], episodes)
        evaluator = self._kept.pop(key)  # One that is interrupted in mid-episode is not used again.
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(evaluator)
            (result,) = self._run(evaluator, players=[member], deterministic=deterministic)
            on_error.pop_all()
        self._kept[key] = evaluator
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_kept()
        if self._periodic:
            self._periodic.close()

    def _open(self, config: Config, members: list[int], episodes: int) -> Evaluator:
        policy = self._trainer.learner.policy
        topics = self._trainer.source.pool.warned_topics
        return Evaluator(config, policy, members, episodes, self._on_incident, warned_topics=topics)

    def _run(self, evaluator: Evaluator, **options: Any) -> list[Evaluation]:
        population = self._trainer.population
        weights = population.learner.weights(population.fragments)
        return evaluator.run(weights, population.step, flags=flags_in(population.scores.state), **options)

    def _close_kept(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()


def _overridden(config: Config, settings: Mapping[str, Any]) -> Config:
    parse = SimulatorConfig.fields_by_key()["env_kwargs"].metadata["parse"]
    given = checked("env_kwargs", settings.get("env_kwargs", {}), parse)
    changes = with_placement({**settings, "env_kwargs": overlay_arguments(config.env_kwargs, given)})
    return with_kwargs_for_all(dataclasses.replace(config, **changes), given)
