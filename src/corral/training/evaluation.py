"""Loads a trained policy, and scores it on fresh episodes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corral import storage
from corral.algorithms.config import OWN_SECTION, Config
from corral.config.simulators import Source
from corral.policy.loaded import Policy
from corral.policy.noise import Stream
from corral.policy.spec import PolicySpec
from corral.policy.trained import Trained
from corral.runs.folder import RunFolder
from corral.runs.snapshots import Snapshot
from corral.training import videos
from corral.training.cautions import warn_of_running_statistics
from corral.training.evaluator import (
    ENV_OVERRIDES,
    Evaluation,
    Evaluator,
    checked_episodes,
    require_overridable,
    with_held_out_kwargs,
)

_OVERRIDES = (
    *(*ENV_OVERRIDES, "member_env_kwargs", "eval_env_kwargs", "info_metrics"),
    *("encoder", "actor", "critic", "algo"),
)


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
) -> Policy:
    """The policy of a run's best member in its newest snapshot, or of those given. No env is imported or built.

    The run's own networks and algorithm are imported. Pass one again if it had no import name, or has moved.
    Where a game's agents have several policies, `agent` names an agent or its group.
    """
    run = RunFolder.open(folder)
    saved = run.snapshots.open(snapshot)
    spec = saved.policy.with_code(encoder=encoder, actor=actor, critic=critic, algorithm=algo)
    spec.require_code_for_acting()
    member = run.chosen_member(saved, member)
    return Policy(
        Trained.of_member(spec, saved.groups["weights"], saved.groups["learner"], member, agent), member
    )


def evaluate(
    folder: str | Path,
    episodes: int = 10,
    *,
    member: int | None = None,
    snapshot: str | int | None = None,
    video: str | Path | None = None,
    **settings: Any,
) -> Evaluation:
    """Score the policy that `load` gives. `settings` override the run's, for example `seed` or `env`."""
    run = RunFolder.open(folder)
    saved = run.snapshots.open(snapshot)
    return evaluate_members(run, saved, [run.chosen_member(saved, member)], episodes, video, settings)[0]


def evaluate_members(
    run: RunFolder,
    saved: Snapshot,
    members: list[int],
    episodes: int,
    video: str | Path | None,
    settings: Mapping[str, Any],
) -> list[Evaluation]:
    """All play the same episodes, side by side. A video is of the first."""
    config = config_for_evaluation(run, settings)
    spec = with_code_of(config, saved.policy)
    episodes = checked_episodes(episodes)

    def open_evaluator(settings: Config) -> Evaluator:
        evaluator = Evaluator(settings, spec, members, episodes, stream=Stream.FRESH_EVALUATION)
        warn_of_running_statistics(evaluator.description, config.algorithm.prefix)
        return evaluator

    if video is None:
        with open_evaluator(config) as evaluator:
            return evaluator.run(saved.groups["weights"], saved.step)
    file = storage.output_file(video, ".mp4", ".gif")
    with videos.open_for_video(config, open_evaluator) as evaluator:
        return videos.record(evaluator, file, saved.groups["weights"], saved.step)


def config_for_evaluation(run: RunFolder, settings: Mapping[str, Any]) -> Config:
    """The run's config, with the settings that an evaluation was given."""
    require_overridable(settings, _OVERRIDES)
    config = run.read_config({"gpu_share": "none", **settings})
    config = with_held_out_kwargs(config, but=settings.get("env_kwargs", ()))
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
