"""Scores members on fresh episodes, on envs that training does not use."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from corral.algorithms.config import Config
from corral.collection.source import batch_usage, game_usage, kwargs_usage
from corral.collection.supervised import Supervised
from corral.config import values
from corral.config.files import overlay
from corral.config.settings import checked, suggestion
from corral.config.simulators import SimulatorConfig
from corral.errors import ConfigError, CorralWarning
from corral.host.data import steps
from corral.host.data.games import Game
from corral.host.envs.masking import mask_usage
from corral.policy.acting import PopulationPolicy, Weights
from corral.policy.architecture import quickest_binder
from corral.policy.noise import Stream, stream_keys
from corral.policy.spec import PolicySpec
from corral.pool.hosts import HOST
from corral.pool.supervisor import IncidentHandler, Pool, warn_of_incident
from corral.training.players import Table, TrainedPlayer

ENV_OVERRIDES = (*SimulatorConfig.fields_by_key(), "seed", "num_envs", "eval_max_episode_steps")
"""The settings in which an evaluation's envs may differ from the run's."""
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
    """The means of the numbers in the episodes' last infos, such as `is_success`, or as `info_metrics` sums them up."""
    capped: int
    """How many episodes were ended only because the env has no time limit."""
    non_finite: int = 0
    """How many were cut short by a NaN or an infinity from the env. They count with what they had earned."""


class _Episode(NamedTuple):
    earned: float
    length: int
    is_capped: bool
    blew_up: bool
    info: Mapping[str, float]


class Evaluator:
    """Envs of its own, on which some members each play the same episodes."""

    _policy: PopulationPolicy | Table

    def __init__(
        self,
        config: Config,
        spec: PolicySpec,
        members: list[int],
        episodes: int,
        on_incident: IncidentHandler = warn_of_incident,
        stream: Stream = Stream.EVALUATION,
        warned_topics: set[str] | None = None,
    ) -> None:
        """Within a run, `warned_topics` is its pool's, so that these envs do not repeat its warnings."""
        envs = min(episodes, config.envs_per_member)
        _warn_of_unplayed_envs(config, envs)
        limit = config.eval_max_episode_steps or config.max_episode_steps
        self._members = members
        self._seats = np.repeat(np.arange(len(members)), envs)
        """[rows] each row's position in `members`."""
        # Every env has a fixed share. Taking the first episodes to finish would favour short ones.
        self._shares = np.tile(np.bincount(np.arange(episodes) % envs), len(members))
        self._pool = Pool(
            HOST,
            dataclasses.replace(config, max_episode_steps=limit).simulators,
            config.member_sources(members, envs),
            None,
            on_incident,
            first_index=config.population * config.envs_per_member,
            seed=config.seed,
            learning=batch_usage(config, envs)
            | kwargs_usage(config, held_out=config.eval_env_kwargs)
            | mask_usage(spec.masked)
            | (self._game_usage(config) if spec.agents else {}),
        )
        if warned_topics is not None:
            self._pool.warned_topics = warned_topics
        try:
            self._seat(spec, config.seed)
            self._simulators = Supervised(self._pool)
        except BaseException:
            self._pool.close()
            raise
        self._simulators.arrays["seed_key"][:] = np.tile(
            stream_keys(config.seed, stream, 1, envs)[0], len(members)
        )

    def run(
        self,
        weights: Weights,
        step: int,
        on_frame: Callable[[np.ndarray], object] | None = None,
        players: list[int] | None = None,
    ) -> list[Evaluation]:
        """`on_frame` is given each frame of the first episode. Other `players` may take the members' envs."""
        players = players or self._members
        self._policy.load({name: array[players] for name, array in weights.items()})
        by_seat: list[list[_Episode]] = [[] for _ in players]
        for seat, episodes in zip(self._seats, self._play(on_frame), strict=True):
            by_seat[seat] += episodes
        evaluations = [
            _summary(member, step, episodes) for member, episodes in zip(players, by_seat, strict=True)
        ]
        for evaluation in evaluations:
            if evaluation.non_finite:
                warnings.warn(
                    f"{evaluation.non_finite} of member {evaluation.member}'s {evaluation.episodes} evaluation "
                    "episodes were cut short by a NaN or an infinity. "
                    "Where rewards are costs, that flatters the score.",
                    CorralWarning,
                    stacklevel=2,
                )
        return evaluations

    def _seat(self, spec: PolicySpec, seed: int) -> None:
        """Make the policy, and find the leaves that it reads."""
        description = self._pool.description
        if not spec.agents:
            self._policy = PopulationPolicy(spec, quickest_binder(), self._seats)
            self._positions = spec.positions_in(description)
            return
        if not description.get("game"):
            raise ConfigError("This run was trained on an env with several agents, and this env has one.")
        self._policy = self._table(Game(description["game"]), spec, seed)
        self._positions = list(range(len(description["observation_space"]["parts"])))

    def _game_usage(self, config: Config) -> dict[str, Any]:
        return game_usage(config, central_critic=False)

    def _table(self, game: Game, spec: PolicySpec, seed: int) -> Table:
        keys = stream_keys(seed, Stream.ACTIONS, 1, len(self._seats))[0]
        return Table(game, TrainedPlayer(game, spec, self._seats, keys, samples=False))

    def _play(self, on_frame: Callable[[np.ndarray], object] | None) -> list[list[_Episode]]:
        """Each row's episodes."""
        arrays, rows = self._simulators.arrays, len(self._seats)
        cap = np.inf if self._pool.description["time_limit"] else STEP_CAP
        observations = [arrays.get(f"obs.{position}") for position in self._positions]
        arrays["episode"][:] = 0
        self._policy.forget(slice(None))
        self._simulators.reset()
        finished: list[list[_Episode]] = [[] for _ in range(rows)]
        left = self._shares.copy()
        earned = np.zeros(rows)
        length = np.zeros(rows, int)
        commands = np.full(rows, steps.STEP)
        while left.any():
            if on_frame and not finished[0]:
                on_frame(self._render())
            for position, leaf in enumerate(self._policy.choose(observations)):
                arrays[f"action.{position}"][:] = leaf
            final_infos = self._simulators.step(commands)
            earned += arrays["reward"]
            length += arrays["valid"]
            ended = arrays["terminated"] | arrays["truncated"]
            capped = ~ended & (length >= cap)
            blew_up = ~arrays["valid"] & (arrays["non_finite"] > 0)
            # An episode that a crash cut is played again. One that blew up counts, as far as it got.
            for row in np.flatnonzero((ended | capped) & (arrays["valid"] | blew_up) & (left > 0)).tolist():
                finished[row].append(
                    _Episode(earned[row], length[row], capped[row], blew_up[row], final_infos.get(row, {}))
                )
                left[row] -= 1
            earned[ended | capped] = length[ended | capped] = 0
            self._policy.forget(ended | ~arrays["valid"])
            commands = np.where(left == 0, steps.SKIP, np.where(capped, steps.RESET, steps.STEP))
        return finished

    def _render(self) -> np.ndarray:
        try:
            (frame,) = self._simulators.hosts.call("call", "render", {0: ((), {})})
        except NotImplementedError:  # What Gymnasium's and PettingZoo's base classes do.
            frame = None
        if np.ndim(frame) != 3:
            raise ConfigError(
                "The env's render() gave no image. For a video it must return an array of the shape "
                "[height, width, 3], as Gymnasium's envs do with render_mode='rgb_array'."
            )
        return np.asarray(frame)

    @property
    def description(self) -> Mapping[str, Any]:
        return self._pool.description

    @property
    def frames_per_s(self) -> float:
        return self._pool.description["metadata"].get("render_fps") or 30

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def checked_episodes(episodes: Any) -> int:
    return checked("episodes", episodes, values.whole(1, 1_000_000))


def require_overridable(settings: Collection[str], allowed: Sequence[str]) -> None:
    if unknown := sorted({*settings} - {*allowed}):
        raise ConfigError(
            f"evaluate cannot change {unknown[0]}.{suggestion(unknown[0], allowed)} It can: {', '.join(allowed)}."
        )


def with_kwargs_for_all(config: Config, keys: Collection[str]) -> Config:
    """The `env_kwargs` that an evaluation was given also win over a member's own."""
    tables = [
        {key: value for key, value in own.items() if key not in keys} for own in config.member_env_kwargs
    ]
    return dataclasses.replace(config, member_env_kwargs=tuple(tables))


def with_held_out_kwargs(config: Config, but: Collection[str] = ()) -> Config:
    """With `eval_env_kwargs` in force, except for the keys that this evaluation was given itself."""
    held_out = {key: value for key, value in config.eval_env_kwargs.items() if key not in but}
    changed = dataclasses.replace(config, env_kwargs=overlay(config.env_kwargs, held_out))
    return with_kwargs_for_all(changed, [*held_out, *but])


def _warn_of_unplayed_envs(config: Config, envs: int) -> None:
    trained_on = min(config.listed_envs, config.envs_per_member)
    if envs < trained_on:
        warnings.warn(
            f"A member trains on {trained_on} listed envs, and {envs} episodes reach only some of them. "
            f"Evaluate on a multiple of {trained_on} episodes.",
            CorralWarning,
            stacklevel=3,
        )


def _summary(member: int, step: int, episodes: list[_Episode]) -> Evaluation:
    returns = [float(episode.earned) for episode in episodes]
    infos = [episode.info for episode in episodes]
    keys = sorted({key for info in infos for key in info})
    return Evaluation(
        member=member,
        step=step,
        episodes=len(episodes),
        mean_return=float(np.mean(returns)),
        std_return=float(np.std(returns)),
        mean_length=float(np.mean([episode.length for episode in episodes])),
        returns=tuple(returns),
        info={key: float(np.mean([info[key] for info in infos if key in info])) for key in keys},
        capped=int(sum(episode.is_capped for episode in episodes)),
        non_finite=int(sum(episode.blew_up for episode in episodes)),
    )
