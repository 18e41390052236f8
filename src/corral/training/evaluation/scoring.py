"""Loads a trained policy, and scores it on fresh episodes."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from corral import storage
from corral.algorithms.config import OWN_SECTION, Config
from corral.config.simulators import Source
from corral.learning.scores import flags_in
from corral.policy.loaded import Policy
from corral.policy.noise import Stream
from corral.policy.spec import PolicySpec
from corral.policy.trained import Trained
from corral.runs import choice, provenance
from corral.runs.folder import RunFolder
from corral.runs.snapshots import Snapshot
from corral.runs.trust import require_for_policy
from corral.training.evaluation.evaluator import (
    ENV_OVERRIDES,
    Evaluation,
    Evaluator,
    checked_episodes,
    require_overridable,
    with_held_out_kwargs,
    with_placement,
)
from corral.training.observers import videos

_OVERRIDES = (
    *(*ENV_OVERRIDES, "member_env_kwargs", "eval_env_kwargs", "info_metrics"),
    *("encoder", "actor", "critic", "algo"),
)


class Scored(NamedTuple):
    evaluations: list[Evaluation]
    sampled: list[Evaluation]
    """The same members on the same episodes with sampled actions, if those were tried as well."""


def load(
    folder: str | Path,
    *,
    member: int | None = None,
    snapshot: str | int | None = None,
    agent: str | None = None,
    encoder: Source | None = None,
    actor: Source | None = None,
    critic: Source | None = None,
    algo: Source | None = None,
    trust: bool = False,
) -> Policy:
    """The policy of a run's best member, or of the member and snapshot given. No env is imported or built.

    With no snapshot named it is the newest policy, unless an earlier one proved clearly better. "last" is the newest.
    The run's own networks and algorithm are imported. Pass one again if it had no import name, or has moved.
    Where a game's agents have several policies, `agent` names an agent or its group.
    `trust` lets the code run that someone else's folder names.
    """
    run = RunFolder.open(folder)
    saved = run.snapshots.open(snapshot)
    member = run.chosen_member(saved, member)
    return Policy(trained_agent(run, saved, member, agent, trust, encoder, actor, critic, algo), member)


def trained_agent(
    run: RunFolder,
    saved: Snapshot,
    member: int,
    agent: str | None,
    trust: bool,
    encoder: Source | None = None,
    actor: Source | None = None,
    critic: Source | None = None,
    algo: Source | None = None,
) -> Trained:
    """A member of a snapshot, with the caller's code in the place of any that is stored."""
    require_for_policy(run, saved, trust, encoder=encoder, actor=actor, critic=critic, algo=algo)
    spec = saved.policy.with_code(encoder=encoder, actor=actor, critic=critic, algorithm=algo)
    spec.require_code_for_acting()
    return Trained.of_member(spec, saved.groups["weights"], saved.groups["learner"], member, agent)


def score(
    run: RunFolder,
    saved: Snapshot,
    members: list[int],
    episodes: int,
    settings: Mapping[str, Any],
    deterministic: bool | None,
    video: str | Path | None = None,
) -> Scored:
    """All play the same episodes, side by side. A video is of the first. The caller has checked the run's trust.

    With `deterministic` None they take the most likely actions, and discrete ones are then sampled as well.
    """
    config = config_for_evaluation(run, settings)
    spec = with_code_of(config, saved.policy)
    episodes = checked_episodes(episodes)
    file = None if video is None else storage.output_file(video, ".mp4", ".gif")

    def open_evaluator(settings: Config) -> Evaluator:
        evaluator = Evaluator(settings, spec, members, episodes, stream=Stream.FRESH_EVALUATION)
        provenance.tell_of_changes(run, evaluator.description)
        return evaluator

    def play(deterministic: bool, on_frame: Any = None) -> list[Evaluation]:
        weights, flags = saved.acting_weights, flags_in(saved.groups["scores"])
        played = evaluator.run(weights, saved.step, on_frame, deterministic=deterministic, flags=flags)
        return [
            dataclasses.replace(
                one, step=choice.step_of(saved, one.member), reason=choice.reason(saved, one.member)
            )
            for one in played
        ]

    with videos.open_for_video(config, open_evaluator) if file else open_evaluator(config) as evaluator:
        with videos.writing(file, evaluator) if file else contextlib.nullcontext() as on_frame:
            evaluations = play(deterministic is not False, on_frame)
        has_choices = any(group.actions().categories for group in spec.groups)
        # More crashes could use up the restarts, and lose the score that was asked for.
        tries_sampling = deterministic is None and has_choices and not any(one.crashed for one in evaluations)
        return Scored(evaluations, play(deterministic=False) if tries_sampling else [])


def config_for_evaluation(run: RunFolder, settings: Mapping[str, Any]) -> Config:
    """The run's config, with the settings that an evaluation was given."""
    require_overridable(settings, _OVERRIDES)
    config = run.read_config({"gpu_share": "none", **with_placement(settings)})
    given = settings.get("env_kwargs")
    config = with_held_out_kwargs(config, but=given if isinstance(given, Mapping) else None)
    if "backend" not in settings:
        placement = {key: settings[key] for key in settings.keys() & {"workers", "gpus"}}
        config = dataclasses.replace(config.for_evaluation, **placement)
    return config


def with_code_of(config: Config, spec: PolicySpec) -> PolicySpec:
    """A stored policy, with the user's code as the config has it."""
    algorithm = config.algo if config.section == OWN_SECTION else None
    return spec.with_code(
        encoder=config.encoder, actor=config.actor, critic=config.critic, algorithm=algorithm
    )
