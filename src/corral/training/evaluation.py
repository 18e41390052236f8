"""Loads a trained policy, and scores it on fresh episodes."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any, Self

import numpy as np

from corral.acting.noise import Stream, stream_keys
from corral.acting.policy import PolicySpec, PopulationPolicy, Weights
from corral.agents.engines import make_policy, quickest_binder
from corral.config import values
from corral.config.run import Config
from corral.config.settings import checked
from corral.config.simulators import Source
from corral.errors import ConfigError, SnapshotError
from corral.host import spaces, steps
from corral.pool.hosts import HOST
from corral.pool.supervisor import IncidentHandler, Pool, warn_of_incident
from corral.runs.folder import RunFolder
from corral.runs.snapshots import Snapshot, read_snapshot
from corral.sampling.sources import Supervised

STEP_CAP = 30_000
"""Where an env has no time limit, an evaluation episode ends here. Atari's own limit is 27,000."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Raw returns of a member's most likely actions."""

    member: int
    episodes: int
    mean_return: float
    std_return: float
    mean_length: float
    returns: tuple[float, ...]
    info: dict[str, float]
    """The means of the numbers in the episodes' last infos, such as `is_success`."""
    capped: int
    """How many episodes were ended only because the env has no time limit."""


class Policy:
    """One member's trained policy. Call it with a raw observation, or a batch of them, to get its action.

    A policy with memory remembers its calls, for each row of the batch, until `reset`.
    """

    def __init__(self, spec: PolicySpec, weights: Weights, member: int) -> None:
        self.member, self._spec, self._weights = member, spec, weights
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
            self._acting = rows, make_policy(self._spec, quickest_binder(), np.full(rows, self.member))
            self._acting[1].load(self._weights)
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


def load(folder: str | Path, member: int | None = None, encoder: Source | None = None) -> Policy:
    """The policy of a run's best member, or of the one given. No env is imported or built.

    The run's own encoder factory is imported. Pass it as `encoder` if it had no import name, or has moved.
    """
    snapshot = _latest_snapshot(RunFolder.open(folder))
    return Policy(
        _with_encoder(snapshot, encoder), snapshot.groups["weights"], _chosen_member(snapshot, member)
    )


def evaluate(
    folder: str | Path, episodes: int = 10, member: int | None = None, **settings: Any
) -> Evaluation:
    """Score a run's best member, or the one given. `settings` override the run's, for example `seed` or `env`."""
    run = RunFolder.open(folder)
    snapshot, config = _latest_snapshot(run), run.read_config(settings)
    member = _chosen_member(snapshot, member)
    episodes = checked("episodes", episodes, values.whole(1, 1_000_000))
    with Evaluator(config, _with_encoder(snapshot, config.encoder), [member], episodes) as evaluator:
        return evaluator.run(snapshot.groups["weights"])[0]


class Evaluator:
    """Envs of its own, on which some members each play the same episodes."""

    def __init__(
        self,
        config: Config,
        spec: PolicySpec,
        members: list[int],
        episodes: int,
        on_incident: IncidentHandler = warn_of_incident,
    ) -> None:
        envs = min(episodes, config.envs_per_member)
        limit = config.eval_max_episode_steps or config.max_episode_steps
        self._pool = Pool(
            HOST,
            dataclasses.replace(config, max_episode_steps=limit).simulators,
            [config.env] * (len(members) * envs),
            None,
            on_incident,
        )
        for name in ("observation_space", "action_space"):
            if spaces.signature(self._pool.description[name]) != spaces.signature(getattr(spec, name)):
                self._pool.close()
                raise ConfigError(
                    f"The env's {name} is not the one that was trained on. Use the same env and wrappers."
                )
        self._members, self._owners = members, np.repeat(members, envs)
        # Every env has a fixed share. Taking the first episodes to finish would favour short ones.
        self._shares = np.tile(np.bincount(np.arange(episodes) % envs), len(members))
        self._simulators = Supervised(
            self._pool, np.tile(stream_keys(config.seed, Stream.EVALUATION, 1, envs)[0], len(members))
        )
        self._policy = make_policy(spec, quickest_binder(), self._owners)

    def run(self, weights: Weights) -> list[Evaluation]:
        arrays, rows = self._simulators.arrays, len(self._owners)
        cap = np.inf if self._pool.description["time_limit"] else STEP_CAP
        observations = [array for name, array in arrays.items() if name.startswith("obs.")]
        self._policy.load(weights)
        arrays["episode"][:] = self._policy.memory[:] = 0
        self._simulators.reset()
        finished: list[list[tuple]] = [[] for _ in range(rows)]
        left, earned, length = self._shares.copy(), np.zeros(rows), np.zeros(rows, int)
        commands = np.full(rows, steps.STEP)
        while left.any():
            arrays["action.0"][:] = self._policy.best_actions(observations)
            final_infos = self._simulators.step(commands)
            earned += arrays["reward"]
            length += arrays["valid"]
            ended = arrays["terminated"] | arrays["truncated"]
            capped = ~ended & (length >= cap)
            for row in np.flatnonzero(
                (ended | capped) & arrays["valid"]
            ).tolist():  # A crash is played again.
                finished[row].append((earned[row], length[row], capped[row], final_infos.get(row, {})))
                left[row] -= 1
            earned[ended | capped] = length[ended | capped] = 0
            self._policy.memory[ended | ~arrays["valid"]] = 0
            commands = np.where(left == 0, steps.SKIP, np.where(capped, steps.RESET, steps.STEP))
        return [
            _summary(member, [*itertools.chain(*itertools.compress(finished, self._owners == member))])
            for member in self._members
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()


def _summary(member: int, episodes: list[tuple]) -> Evaluation:
    returns, lengths, capped, infos = zip(*episodes, strict=True)
    keys = sorted({key for info in infos for key in info})
    return Evaluation(
        member=member,
        episodes=len(episodes),
        mean_return=float(np.mean(returns)),
        std_return=float(np.std(returns)),
        mean_length=float(np.mean(lengths)),
        returns=tuple(map(float, returns)),
        info={key: float(np.mean([info[key] for info in infos if key in info])) for key in keys},
        capped=int(sum(capped)),
    )


def _latest_snapshot(run: RunFolder) -> Snapshot:
    found = sorted(run.snapshots.glob("step-*"), key=lambda path: int(path.name[5:]))
    if not found:
        raise SnapshotError(f"{run.path} has no snapshot yet.")
    return read_snapshot(found[-1])


def _with_encoder(snapshot: Snapshot, encoder: Source | None) -> PolicySpec:
    spec = snapshot.policy
    if spec.encoder in ("flat", "cnn"):
        return spec
    if not (encoder or spec.encoder):
        raise ConfigError("This run's encoder factory had no import name. Pass it again, as encoder=...")
    return dataclasses.replace(spec, encoder=encoder or spec.encoder)


def _chosen_member(snapshot: Snapshot, member: int | None) -> int:
    diverged = snapshot.details["diverged"]
    member = (
        snapshot.best_member
        if member is None
        else checked("member", member, values.whole(0, len(diverged) - 1))
    )
    if diverged[member]:
        raise SnapshotError(f"Member {member} diverged, so it has no policy. Choose another member.")
    return member
