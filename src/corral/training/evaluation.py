"""Loads a trained policy, and scores it on fresh episodes."""

import dataclasses
from pathlib import Path
from typing import Any

from corral import storage
from corral.config import values
from corral.config.run import Config
from corral.config.settings import checked, suggestion
from corral.config.simulators import SimulatorConfig, Source
from corral.errors import ConfigError, SnapshotError
from corral.policy.loaded import Policy
from corral.policy.noise import Stream
from corral.policy.spec import PolicySpec
from corral.runs.folder import RunFolder
from corral.runs.snapshots import Snapshot
from corral.training.cautions import warn_of_running_statistics
from corral.training.evaluator import Evaluation, Evaluator

_OVERRIDES = (*SimulatorConfig.fields_by_key(), "seed", "num_envs", "eval_max_episode_steps", "encoder")


def load(
    folder: str | Path,
    *,
    member: int | None = None,
    snapshot: str | int | None = None,
    encoder: Source | None = None,
) -> Policy:
    """The policy of a run's best member in its newest snapshot, or of those given. No env is imported or built.

    The run's own encoder factory is imported. Pass it as `encoder` if it had no import name, or has moved.
    """
    run = RunFolder.open(folder)
    saved = run.snapshots.open(snapshot)
    return Policy(_with_encoder(saved, encoder), saved.groups["weights"], chosen_member(run, saved, member))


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
    for name in sorted(settings.keys() - {*_OVERRIDES}):
        raise ConfigError(
            f"evaluate cannot change {name}.{suggestion(name, _OVERRIDES)} It can: {', '.join(_OVERRIDES)}."
        )
    run = RunFolder.open(folder)
    saved, config = run.snapshots.open(snapshot), run.read_config({"gpu_share": "none", **settings})
    if "backend" not in settings:
        config = dataclasses.replace(
            config.for_evaluation, **{key: settings[key] for key in settings.keys() & {"workers", "gpus"}}
        )
    spec, member = _with_encoder(saved, config.encoder), chosen_member(run, saved, member)
    episodes = checked("episodes", episodes, values.whole(1, 1_000_000))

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


def _with_encoder(snapshot: Snapshot, encoder: Source | None) -> PolicySpec:
    spec = snapshot.policy
    if spec.encoder in ("flat", "cnn"):
        return spec
    if not (encoder or spec.encoder):
        raise ConfigError("This run's encoder factory had no import name. Pass it again, as encoder=...")
    return dataclasses.replace(spec, encoder=encoder or spec.encoder)


def chosen_member(run: RunFolder, snapshot: Snapshot, member: int | None) -> int:
    diverged = snapshot.details["diverged"]
    member = (
        snapshot.best_member
        if member is None
        else checked("member", member, values.whole(0, len(diverged) - 1))
    )
    if diverged[member]:
        advice = run.snapshots.advice_after_divergence(member)
        others = "" if all(diverged) else " Or choose another member."
        raise SnapshotError(
            f"Member {member} diverged by step {snapshot.step:,}, so it has no policy. {advice}{others}"
        )
    return member
