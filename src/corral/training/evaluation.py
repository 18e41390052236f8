"""Loads a trained policy, and scores it on fresh episodes."""

import dataclasses
from pathlib import Path
from typing import Any

from corral import storage
from corral.algorithms.config import OWN_SECTION, Config
from corral.config.simulators import Source
from corral.errors import ConfigError
from corral.policy.loaded import Policy
from corral.policy.noise import Stream
from corral.policy.spec import PolicySpec
from corral.policy.trained import Trained
from corral.runs.folder import RunFolder
from corral.training.cautions import warn_of_running_statistics
from corral.training.evaluator import (
    ENV_OVERRIDES,
    Evaluation,
    Evaluator,
    checked_episodes,
    require_overridable,
    with_kwargs_for_all,
)

_OVERRIDES = (*ENV_OVERRIDES, "member_env_kwargs", "encoder", "actor", "critic", "algo")


def load(
    folder: str | Path,
    *,
    member: int | None = None,
    snapshot: str | int | None = None,
    encoder: Source | None = None,
    actor: Source | None = None,
    critic: Source | None = None,
    algo: Source | None = None,
) -> Policy:
    """The policy of a run's best member in its newest snapshot, or of those given. No env is imported or built.

    The run's own networks and algorithm are imported. Pass one again if it had no import name, or has moved.
    """
    run = RunFolder.open(folder)
    saved = run.snapshots.open(snapshot)
    spec = saved.policy.with_code(encoder=encoder, actor=actor, critic=critic, algorithm=algo)
    spec.require_code_for_acting()
    member = run.chosen_member(saved, member)
    return Policy(Trained.of_member(spec, saved.groups["weights"], saved.groups["learner"], member), member)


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
    require_overridable(settings, _OVERRIDES)
    run = RunFolder.open(folder)
    saved = run.snapshots.open(snapshot)
    config = run.read_config({"gpu_share": "none", **settings})
    config = with_kwargs_for_all(config, settings.get("env_kwargs", ()))
    if "backend" not in settings:
        placement = {key: settings[key] for key in settings.keys() & {"workers", "gpus"}}
        config = dataclasses.replace(config.for_evaluation, **placement)
    spec = with_code_of(config, saved.policy)
    member = run.chosen_member(saved, member)
    episodes = checked_episodes(episodes)

    def open_evaluator(settings: Config) -> Evaluator:
        evaluator = Evaluator(settings, spec, [member], episodes, stream=Stream.FRESH_EVALUATION)
        warn_of_running_statistics(evaluator.description, config.algorithm.prefix)
        return evaluator

    if video is None:
        with open_evaluator(config) as evaluator:
            return evaluator.run(saved.groups["weights"], saved.step)[0]
    file = storage.output_file(video, ".mp4", ".gif")
    try:
        import imageio.v2 as imageio
        import imageio_ffmpeg  # noqa: F401
    except ModuleNotFoundError:
        raise ConfigError(
            "A video needs two more packages. Run: pip install imageio imageio-ffmpeg"
        ) from None
    rendering = dataclasses.replace(config, env_kwargs={**config.env_kwargs, "render_mode": "rgb_array"})
    try:
        evaluator = open_evaluator(rendering)
    except ConfigError:  # Old `gym` and many factories take no render_mode, and can render all the same.
        evaluator = open_evaluator(config)
    rate = evaluator.frames_per_s
    pace = (
        {"duration": 1000 / rate, "loop": 0}
        if file.suffix == ".gif"
        else {"fps": rate, "macro_block_size": 2}
    )
    with evaluator, imageio.get_writer(file, **pace) as writer:  # type: ignore[arg-type]
        return evaluator.run(saved.groups["weights"], saved.step, writer.append_data)[0]


def with_code_of(config: Config, spec: PolicySpec) -> PolicySpec:
    """A stored policy, with the user's code as the config has it."""
    algorithm = config.algo if config.section == OWN_SECTION else None
    return spec.with_code(
        encoder=config.encoder, actor=config.actor, critic=config.critic, algorithm=algorithm
    )
