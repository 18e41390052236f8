"""Loads a trained policy, and scores it on fresh episodes."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from corral import storage
from corral.acting.policy import PolicySpec, PopulationPolicy, Weights
from corral.agents.engines import make_policy, quickest_binder
from corral.config import values
from corral.config.settings import checked, suggestion
from corral.config.simulators import SimulatorConfig, Source
from corral.errors import ConfigError, SnapshotError
from corral.host import spaces
from corral.runs.folder import RunFolder
from corral.runs.snapshots import Snapshot
from corral.training.evaluator import Evaluation, Evaluator

_OVERRIDES = (*SimulatorConfig.fields_by_key(), "seed", "num_envs", "eval_max_episode_steps", "encoder")


class Policy:
    """One member's trained policy. Call it with a raw observation, or a batch of them, to get its action.

    A policy with memory remembers its calls, for each row of the batch, until `reset`.
    """

    def __init__(self, spec: PolicySpec, weights: Weights, member: int) -> None:
        self.member, self.spec, self.weights = member, spec, weights
        self._leaves = spaces.leaves(spec.observation_space)
        self._acting: tuple[int, PopulationPolicy] | None = None

    def __call__(self, observation: Any) -> Any:
        try:
            arrays = [np.asarray(spaces.pick(observation, leaf.path), leaf.dtype) for leaf in self._leaves]
        except (LookupError, TypeError, ValueError):
            arrays = []
        batch = arrays[0].shape[: max(arrays[0].ndim - len(self._leaves[0].shape), 0)] if arrays else ()
        if [array.shape for array in arrays] != [(*batch, *leaf.shape) for leaf in self._leaves]:
            expected = ", ".join(
                f"{leaf.label('observation')} of shape {leaf.shape}" for leaf in self._leaves
            )
            raise ConfigError(
                f"This policy takes {expected}, or a batch of those. Pass what the env returns."
            )
        rows = int(np.prod(batch))
        if self._acting and self._acting[0] != rows and self._acting[1].memory.any():
            raise ConfigError(
                f"This policy remembers {self._acting[0]} envs, but got {rows} observations. Call reset() first."
            )
        if self._acting is None or self._acting[0] != rows:
            self._acting = rows, make_policy(self.spec, quickest_binder(), np.full(rows, self.member))
            self._acting[1].load(self.weights)
        actions = self._acting[1].best_actions(
            [array.reshape(rows, *array.shape[len(batch) :]) for array in arrays]
        )
        return actions.reshape((*batch, *actions.shape[1:]))[()]

    def reset(self, mask: Any = None) -> None:
        """Forget the episode so far. For a batch, `mask` may say in which rows, as `terminated | truncated` does."""
        if self._acting is None:
            return
        rows, acting = self._acting
        if mask is not None and (np.size(mask) != rows or np.asarray(mask).dtype != bool):
            raise ConfigError(f"reset takes one boolean for each of the {rows} envs, or nothing for all.")
        acting.memory[slice(None) if mask is None else np.ravel(mask)] = 0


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
    saved = RunFolder.open(folder).snapshots.open(snapshot)
    return Policy(_with_encoder(saved, encoder), saved.groups["weights"], chosen_member(saved, member))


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
    spec, member = _with_encoder(saved, config.encoder), chosen_member(saved, member)
    episodes = checked("episodes", episodes, values.whole(1, 1_000_000))
    if video is None:
        with Evaluator(config, spec, [member], episodes) as evaluator:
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
        evaluator = Evaluator(rendering, spec, [member], episodes)
    except ConfigError:  # Old `gym` and many factories take no render_mode, and can render all the same.
        evaluator = Evaluator(config, spec, [member], episodes)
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


def chosen_member(snapshot: Snapshot, member: int | None) -> int:
    diverged = snapshot.details["diverged"]
    member = (
        snapshot.best_member
        if member is None
        else checked("member", member, values.whole(0, len(diverged) - 1))
    )
    if diverged[member]:
        raise SnapshotError(f"Member {member} diverged, so it has no policy. Choose another member.")
    return member
