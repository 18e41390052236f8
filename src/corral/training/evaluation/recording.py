"""Records a trained policy's episodes as a Minari dataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corral.config import values
from corral.config.settings import checked
from corral.data import masks, spaces, steps
from corral.errors import ConfigError, SimulatorError
from corral.policy.acting import Weights
from corral.policy.noise import Stream
from corral.runs import choice, provenance
from corral.runs.dataset_writer import DatasetWriter
from corral.runs.folder import RunFolder
from corral.runs.trust import require_for_evaluation
from corral.training.evaluation.evaluator import Evaluator, checked_episodes
from corral.training.evaluation.scoring import config_for_evaluation, with_code_of


class Recording(NamedTuple):
    folder: Path
    member: int
    step: int
    """How far the policy had been trained."""
    reason: str
    """Why it is an earlier one than the snapshot's newest, if it is."""
    episodes: int
    steps: int
    mean_return: float
    failed: int
    """How many more were played, and left out because of a crash, a NaN or an infinity."""


class _Step(NamedTuple):
    """One step of all rows."""

    observations: list[np.ndarray]
    actions: list[np.ndarray]
    reward: np.ndarray


def record(
    folder: str | Path,
    out: str | Path,
    episodes: int = 10,
    *,
    member: int | None = None,
    snapshot: str | int | None = None,
    deterministic: bool = True,
    trust: bool = False,
    **settings: Any,
) -> Recording:
    """Write the episodes that `evaluate` plays with the same arguments as a Minari dataset, in the new folder `out`."""
    writer = DatasetWriter(out)
    run = RunFolder.open(folder)
    saved = run.snapshots.open(snapshot)
    require_for_evaluation(run, saved, trust, settings)
    member = run.chosen_member(saved, member)
    deterministic = checked("deterministic", deterministic, values.switch)
    config = config_for_evaluation(run, settings)
    spec = with_code_of(config, saved.policy)
    if spec.agents:
        raise ConfigError("A Minari dataset holds the steps of one agent, and this run's env has several.")
    with _Recorder(
        config, spec, [member], checked_episodes(episodes), stream=Stream.FRESH_EVALUATION
    ) as recorder:
        provenance.tell_of_changes(run, recorder.description)
        actions = "its most likely" if deterministic else "sampled"
        counts = writer.write(
            masks.without_mask(recorder.description["observation_space"]),
            recorder.description["action_space"],
            recorder.episodes(saved.acting_weights, deterministic),
            algorithm_name=f"Corral's {config.record.title}",
            description=f"Member {member} at step {choice.step_of(saved, member):,}, with {actions} actions.",
        )
    policy = member, choice.step_of(saved, member), choice.reason(saved, member)
    return Recording(writer.folder, *policy, *counts, float(np.mean(recorder.returns)), recorder.failed)


class _Recorder(Evaluator):
    """Keeps each running episode's steps, until it ends."""

    def episodes(self, weights: Weights, deterministic: bool) -> Iterator[dict[str, Any]]:
        """Each whole episode as it ends, as the arguments of Minari's `EpisodeBuffer`."""
        self.returns: list[float] = []
        self.failed = 0
        self._policy.load({name: array[self._members] for name, array in weights.items()})
        arrays = self._simulators.arrays
        tally = self._begin()
        running: list[list[_Step]] = [[] for _ in self._shares]
        while not tally.is_done:
            observations = [leaf.copy() for leaf in self._observed("obs")]
            counts = [len(own) for own in tally.finished]
            actions = self._advance(tally, deterministic)
            step = _Step(observations, actions, arrays["reward"].copy())
            for row, own in enumerate(running):
                if arrays["valid"][row]:
                    own.append(step)
                for episode in tally.finished[row][counts[row] :]:
                    self.failed += episode.has_failed
                    if not episode.has_failed:
                        self.returns.append(episode.earned)
                        yield self._buffer(own, row, is_capped=episode.ending == "capped")
                if not tally.length[row]:
                    own.clear()
        if not self.returns:
            raise SimulatorError(f"All {self.failed} episodes crashed or gave a NaN, so nothing was written.")

    def _buffer(self, played: list[_Step], row: int, is_capped: bool) -> dict[str, Any]:
        """The episode that the step in hand has ended."""
        arrays, space = self._simulators.arrays, self.description["observation_space"]
        last = self._observed("obs" if is_capped else "final_obs")
        observations = _of_row([*(step.observations for step in played), last], row)
        actions = _of_row([step.actions for step in played], row)
        own_space = masks.without_mask(space)
        has_mask_in_info = masks.carries_mask(space) and not masks.has_mask_key(own_space)
        is_last = np.arange(len(played)) == len(played) - 1
        return {
            "observations": spaces.assemble(own_space, iter(observations)),
            "actions": spaces.assemble(self.description["action_space"], iter(actions)),
            "rewards": np.array([step.reward[row] for step in played]),
            "terminations": is_last & arrays["terminated"][row],
            "truncations": is_last & (is_capped or arrays["truncated"][row]),
            "infos": {masks.KEY: observations[-1].astype(np.int8)} if has_mask_in_info else {},
        }

    def _observed(self, prefix: str) -> list[np.ndarray]:
        return [
            self._simulators.arrays[name]
            for name in steps.named_leaves(prefix, self.description["observation_space"])
        ]


def _of_row(by_step: list[list[np.ndarray]], row: int) -> list[np.ndarray]:
    """Per leaf, one row's values [steps, ...]."""
    return [np.stack([leaf[row] for leaf in leaves]) for leaves in zip(*by_step, strict=True)]
