"""Scores members on fresh episodes, on envs that training does not use."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from corral.collection.supervised import Supervised
from corral.config.run import Config
from corral.errors import ConfigError
from corral.host.data import steps
from corral.learning.engines import make_policy, quickest_binder
from corral.policy.acting import Weights
from corral.policy.noise import Stream, stream_keys
from corral.policy.spec import PolicySpec
from corral.pool.hosts import HOST
from corral.pool.supervisor import IncidentHandler, Pool, warn_of_incident

STEP_CAP = 30_000
"""Where an env has no time limit, an evaluation episode ends here. Atari's own limit is 27,000."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Raw returns of a member's most likely actions."""

    member: int
    step: int
    """How far the policy had been trained."""
    episodes: int
    mean_return: float
    std_return: float
    mean_length: float
    returns: tuple[float, ...]
    info: dict[str, float]
    """The means of the numbers in the episodes' last infos, such as `is_success`."""
    capped: int
    """How many episodes were ended only because the env has no time limit."""


class Evaluator:
    """Envs of its own, on which some members each play the same episodes."""

    def __init__(
        self,
        config: Config,
        spec: PolicySpec,
        members: list[int],
        episodes: int,
        on_incident: IncidentHandler = warn_of_incident,
        stream: Stream = Stream.EVALUATION,
    ) -> None:
        envs = min(episodes, config.envs_per_member)
        limit = config.eval_max_episode_steps or config.max_episode_steps
        self._pool = Pool(
            HOST,
            dataclasses.replace(config, max_episode_steps=limit).simulators,
            config.env_sources(envs) * len(members),
            None,
            on_incident,
            first_index=config.population * config.envs_per_member,
            seed=config.seed,
        )
        try:
            self._positions = spec.positions_in(self._pool.description)
        except ConfigError:
            self._pool.close()
            raise
        self._members, self._owners = members, np.repeat(members, envs)
        # Every env has a fixed share. Taking the first episodes to finish would favour short ones.
        self._shares = np.tile(np.bincount(np.arange(episodes) % envs), len(members))
        self._simulators = Supervised(
            self._pool, np.tile(stream_keys(config.seed, stream, 1, envs)[0], len(members))
        )
        self._policy = make_policy(spec, quickest_binder(), self._owners)

    def run(
        self, weights: Weights, step: int, on_frame: Callable[[np.ndarray], object] | None = None
    ) -> list[Evaluation]:
        """`on_frame` is given each frame of the first episode."""
        arrays, rows = self._simulators.arrays, len(self._owners)
        cap = np.inf if self._pool.description["time_limit"] else STEP_CAP
        observations = [arrays.get(f"obs.{position}") for position in self._positions]
        self._policy.load(weights)
        arrays["episode"][:] = self._policy.memory[:] = 0
        self._simulators.reset()
        finished: list[list[tuple]] = [[] for _ in range(rows)]
        left, earned, length = self._shares.copy(), np.zeros(rows), np.zeros(rows, int)
        commands = np.full(rows, steps.STEP)
        while left.any():
            if on_frame and not finished[0]:
                on_frame(self._render())
            arrays["action.0"][:] = self._policy.best_actions(self._policy.outputs(observations))
            final_infos = self._simulators.step(commands)
            earned += arrays["reward"]
            length += arrays["valid"]
            ended = arrays["terminated"] | arrays["truncated"]
            capped = ~ended & (length >= cap)
            # An episode that a crash cut is played again. One that blew up counts, as far as it got.
            counts = arrays["valid"] | (arrays["non_finite"] > 0)
            for row in np.flatnonzero((ended | capped) & counts & (left > 0)).tolist():
                finished[row].append((earned[row], length[row], capped[row], final_infos.get(row, {})))
                left[row] -= 1
            earned[ended | capped] = length[ended | capped] = 0
            self._policy.memory[ended | ~arrays["valid"]] = 0
            commands = np.where(left == 0, steps.SKIP, np.where(capped, steps.RESET, steps.STEP))
        return [
            _summary(member, step, [*itertools.chain(*itertools.compress(finished, self._owners == member))])
            for member in self._members
        ]

    def _render(self) -> np.ndarray:
        (frame,) = self._simulators.hosts.call("call", "render", {0: ((), {})})
        if np.ndim(frame) != 3:
            raise ConfigError(
                "The env's render() gave no image. For a video it needs render_mode='rgb_array'."
            )
        return np.asarray(frame)

    @property
    def description(self) -> Mapping[str, Any]:
        return self._pool.description

    @property
    def frames_per_s(self) -> float:
        return self._pool.description["metadata"].get("render_fps") or 30

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()


def _summary(member: int, step: int, episodes: list[tuple]) -> Evaluation:
    returns, lengths, capped, infos = zip(*episodes, strict=True)
    keys = sorted({key for info in infos for key in info})
    return Evaluation(
        member=member,
        step=step,
        episodes=len(episodes),
        mean_return=float(np.mean(returns)),
        std_return=float(np.std(returns)),
        mean_length=float(np.mean(lengths)),
        returns=tuple(map(float, returns)),
        info={key: float(np.mean([info[key] for info in infos if key in info])) for key in keys},
        capped=int(sum(capped)),
    )
