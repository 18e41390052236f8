"""Records episodes as videos: for `corral eval`, and every `video_steps` of a run."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

from corral.algorithms.config import Config
from corral.errors import ConfigError, CorralError, warn
from corral.interrupts import Interrupts
from corral.policy.acting import Weights
from corral.pool.supervisor import IncidentHandler
from corral.runs.folder import RunFolder
from corral.training.evaluation.evaluator import Evaluation, Evaluator, with_held_out_kwargs
from corral.training.observers.advance import Advance
from corral.training.trainer import Trainer

Opened = TypeVar("Opened", bound=Evaluator)


def open_for_video(config: Config, open_evaluator: Callable[[Config], Opened]) -> Opened:
    if not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise ConfigError("A video needs two more packages. Run: pip install imageio imageio-ffmpeg")
    rendering = dataclasses.replace(config, env_kwargs={**config.env_kwargs, "render_mode": "rgb_array"})
    try:
        return open_evaluator(rendering)
    except ConfigError:  # Old `gym` and many factories take no render_mode, and can render all the same.
        return open_evaluator(config)


def record(
    evaluator: Evaluator, file: Path, weights: Weights, step: int, players: list[int] | None = None
) -> list[Evaluation]:
    """Run the evaluator, and write its first episode to an .mp4 or a .gif."""
    with writing(file, evaluator) as on_frame:
        return evaluator.run(weights, step, on_frame, players)


@contextlib.contextmanager
def writing(file: Path, evaluator: Evaluator) -> Iterator[Callable[[Any], object]]:
    """Gives the function that takes each frame, at the pace of the evaluator's env."""
    import imageio.v2 as imageio

    rate = evaluator.frames_per_s
    is_gif = file.suffix == ".gif"
    pace: Any = {"duration": 1000 / rate, "loop": 0} if is_gif else {"fps": rate, "macro_block_size": 2}
    with imageio.get_writer(file, **pace) as writer:
        yield writer.append_data


class Videos:
    """Films an episode of the best member every `video_steps`. If that fails, training goes on without."""

    def __init__(
        self, folder: RunFolder, trainer: Trainer, on_incident: IncidentHandler, interrupts: Interrupts
    ) -> None:
        self._folder = folder
        self._trainer = trainer
        self._on_incident = on_incident
        self._interrupts = interrupts
        self._config = with_held_out_kwargs(trainer.config.for_evaluation)
        self._envs_of = 0
        """The member whose envs the evaluator has."""
        self._evaluator = self._open(0) if self._config.video_steps else None

    def if_due(self, update: Advance) -> None:
        interval, population = self._config.video_steps, self._trainer.population
        if not (self._evaluator and interval and update.passes(interval)):
            return
        member = population.best_member()
        if population.learner.diverged()[member]:
            return
        name = f"videos/step-{update.step}.mp4"
        file = self._folder.path / name  # The encoder is another process, so it needs the real path.
        try:
            with self._interrupts.interruptible():
                file.parent.mkdir(exist_ok=True)
                weights = population.learner.weights(population.fragments)
                (episode,) = record(self._evaluator_for(member), file, weights, update.step, [member])
        except KeyboardInterrupt:
            file.unlink(missing_ok=True)
            raise
        except (CorralError, OSError, RuntimeError, ValueError) as problem:
            self._close()
            with contextlib.suppress(OSError):
                file.unlink()
            warn(f"The video of step {update.step:,} failed, so training goes on without videos. {problem}")
            return
        self._folder.record_event("video", update.step, member=member, earned=episode.mean_return, file=name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _evaluator_for(self, member: int) -> Evaluator:
        if self._evaluator is None or (self._config.member_env_kwargs and member != self._envs_of):
            self._close()
            self._evaluator = self._open(member)
        return self._evaluator

    def _open(self, member: int) -> Evaluator:
        self._envs_of = member
        policy = self._trainer.learner.policy
        topics = self._trainer.source.pool.warned_topics
        return open_for_video(
            self._config,
            lambda config: Evaluator(
                config, policy, [member], 1, self._on_incident, warned_topics=topics, every_task=False
            ),
        )

    def _close(self) -> None:
        evaluator, self._evaluator = self._evaluator, None
        if evaluator:
            evaluator.close()
