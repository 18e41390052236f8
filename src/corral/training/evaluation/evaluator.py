"""Scores members on fresh episodes, on envs that training does not use."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from corral.algorithms.config import Config
from corral.collection.supervised import Supervised
from corral.collection.usage import batch_usage, game_usage, kwargs_usage, trained_usage
from corral.config import values
from corral.config.files import overlay_arguments, without_arguments
from corral.config.settings import checked, suggestion
from corral.config.simulators import SimulatorConfig
from corral.data.games import Game
from corral.errors import ConfigError
from corral.host.envs.masking import mask_usage
from corral.host.infos.info_numbers import FLAG
from corral.learning.episodes import info_columns, info_means, mean_and_count, unmarked
from corral.policy.acting import PopulationPolicy, Weights
from corral.policy.architecture import quickest_loader
from corral.policy.noise import Stream, bits, stream_keys
from corral.policy.spec import PolicySpec
from corral.pool.hosts import HOST
from corral.pool.incident import Incident
from corral.pool.supervisor import IncidentHandler, Pool, warn_of_incident
from corral.training.evaluation.players import Table, TrainedPlayer
from corral.training.evaluation.tally import Episode, Tally

ENV_OVERRIDES = (*SimulatorConfig.fields_by_key(), "seed", "num_envs", "eval_max_episode_steps")
"""The settings in which an evaluation's envs may differ from the run's."""
STEP_CAP = 30_000
"""Where an env has no time limit, an evaluation episode ends here. Atari's own limit is 27,000."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A member's raw returns.

    An episode that a NaN, an infinity or a crash cut short has failed, and counts as the worst episode of the
    evaluation. If all have failed, there is no score: the returns are NaN.
    """

    member: int
    step: int
    """How far the policy had been trained."""
    episodes: int
    mean_return: float
    std_return: float
    mean_length: float
    """Of the episodes that have not failed."""
    returns: tuple[float, ...]
    info: dict[str, float]
    """The means of the numbers in the episodes' last infos, such as `is_success`, or as `info_metrics` sums them up."""
    info_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    """For each key that some episodes lack, how many have it. A flag that is missing is false, and needs no count."""
    capped: int
    """How many episodes were ended only because the env has no time limit."""
    non_finite: int = 0
    """How many were cut short by a NaN or an infinity from the env."""
    crashed: int = 0
    """How many were cut short by a crash."""
    deterministic: bool = True
    """Whether the actions were the most likely ones, or else samples."""
    reason: str = ""
    """Why the policy is an earlier one than the snapshot's newest, if it is."""
    lengths: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    infos: tuple[dict[str, float], ...] = dataclasses.field(default=(), repr=False)
    failed: tuple[bool, ...] = dataclasses.field(default=(), repr=False)
    """These three have an entry for each episode, in the order of `returns`."""
    flags: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    """The keys of `info` that are flags."""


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
        every_task: bool = True,
    ) -> None:
        """Build the envs.

        Args:
            episodes: for each member.
            warned_topics: within a run, its pool's, so that these envs do not repeat its warnings.
            every_task: round `episodes` up, so that each of a member's listed envs gets the same number.
        """
        tasks = min(config.listed_envs or 1, config.envs_per_member) if every_task else 1
        episodes = math.ceil(episodes / tasks) * tasks
        envs = min(episodes, config.envs_per_member) // tasks * tasks
        limit = config.eval_max_episode_steps or config.max_episode_steps
        self._members = members
        self._incidents: list[Incident] = []
        """Those of the step in hand."""
        self._seats = np.repeat(np.arange(len(members)), envs)
        """[rows] each row's position in `members`."""
        # Every env has a fixed share. Taking the first episodes to finish would favour short ones.
        self._shares = np.tile(np.bincount(np.arange(episodes) % envs), len(members))

        def note_incident(incident: Incident, is_replaced: bool) -> None:
            self._incidents.append(incident)
            on_incident(incident, is_replaced)

        self._pool = Pool(
            HOST,
            dataclasses.replace(config, max_episode_steps=limit).simulators,
            config.member_sources(members, envs),
            None,
            note_incident,
            first_index=config.population * config.envs_per_member,
            seed=config.seed,
            learning=batch_usage(config, envs)
            | kwargs_usage(config, held_out=config.eval_env_kwargs)
            | mask_usage(spec.masked)
            | trained_usage(spec.observation_space)
            | (self._game_usage(config, spec) if spec.agents else {}),
        )
        if warned_topics is not None:
            self._pool.warned_topics = warned_topics
        self._keys = np.tile(stream_keys(config.seed, stream, 1, envs)[0], len(members))
        """[rows] the keys of the episodes' seeds and of the actions' noise. All members have the same."""
        try:
            self._seat(spec, config.seed)
            self._simulators = Supervised(self._pool)
        except BaseException:
            self._pool.close()
            raise
        self._simulators.arrays["seed_key"][:] = self._keys

    def run(
        self,
        weights: Weights,
        step: int,
        on_frame: Callable[[np.ndarray], object] | None = None,
        players: list[int] | None = None,
        *,
        deterministic: bool = True,
        flags: Collection[str] = (),
    ) -> list[Evaluation]:
        """Play each member's episodes.

        Args:
            on_frame: is given each frame of the first episode.
            players: the rows of `weights` that play on the members' envs, if not the members' own.
            deterministic: take the most likely actions. Otherwise they are sampled, as in training.
            flags: the keys of the infos that training has shown to be flags. They count even if no episode has them.
        """
        players = players or self._members
        self._policy.load({name: array[players] for name, array in weights.items()})
        if isinstance(self._policy, Table):
            self._policy.player.begin(samples=not deterministic)
        by_seat: list[list[Episode]] = [[] for _ in players]
        for seat, episodes in zip(self._seats, self._play(on_frame, deterministic), strict=True):
            by_seat[seat] += episodes
        return _summaries(players, by_seat, step, deterministic, flags)

    def _seat(self, spec: PolicySpec, seed: int) -> None:
        """Make the policy, and find the leaves that it reads."""
        description, game = self._pool.description, self._pool.task.game
        if not spec.agents:
            self._policy = PopulationPolicy(spec, quickest_loader(), self._seats)
            self._positions = spec.positions_in(description)
            return
        if not game:
            raise ConfigError("This run was trained on an env with several agents, and this env has one.")
        self._policy = self._table(game, spec, seed)
        self._positions = list(range(len(description["observation_space"]["parts"])))

    def _game_usage(self, config: Config, spec: PolicySpec) -> dict[str, Any]:
        """A policy that was trained without masks gets none."""
        is_masked = any(group.masked for group in spec.groups)
        return game_usage(config, central_critic=False, action_mask=None if is_masked else False)

    def _table(self, game: Game, spec: PolicySpec, seed: int) -> Table:
        return Table(game, TrainedPlayer(game, spec, self._seats, ~self._keys, samples=False))

    def _play(
        self, on_frame: Callable[[np.ndarray], object] | None, deterministic: bool = True
    ) -> list[list[Episode]]:
        """Each row's episodes."""
        tally = self._begin()
        while not tally.is_done:
            if on_frame and not tally.finished[0]:
                on_frame(self._render())
            self._advance(tally, deterministic)
        return tally.finished

    def _begin(self) -> Tally:
        arrays, task = self._simulators.arrays, self._pool.task
        arrays["episode"][:] = 0
        self._policy.forget(slice(None))
        self._simulators.reset()
        cap = np.inf if task.time_limit else STEP_CAP
        return Tally(arrays, self._shares, cap, can_rewind=not task.batch)

    def _advance(self, tally: Tally, deterministic: bool) -> list[np.ndarray]:
        """Take one step in all rows. Returns the leaves of their actions."""
        arrays = self._simulators.arrays
        observations = [arrays.get(f"obs.{position}") for position in self._positions]
        actions = self._actions(observations, tally, deterministic)
        for position, leaf in enumerate(actions):
            arrays[f"action.{position}"][:] = leaf
        self._incidents.clear()
        final_infos = dict(self._simulators.step(tally.commands))
        for batch in self._simulators.final_columns:
            final_infos |= batch.by_row()
        tally.add_step(final_infos, self._rows_at_fault())
        self._policy.forget(arrays["terminated"] | arrays["truncated"] | ~arrays["valid"])
        return actions

    def _actions(self, observations: list[Any], tally: Tally, deterministic: bool) -> list[np.ndarray]:
        policy = self._policy
        if deterministic or isinstance(policy, Table):  # A table's players draw their own noise.
            return policy.choose(observations)
        # An episode that is played again gets the same noise again.
        moments = (tally.numbers << 32) + tally.length
        keys = bits(self._keys + moments.astype(np.uint64), 0, 1)[:, 0]
        return policy.sampled_actions(policy.outputs(observations), keys)

    def _rows_at_fault(self) -> set[int]:
        """Those in which the step in hand crashed. If a worker cannot tell which, all of its rows."""
        rows: set[int] = set()
        for incident in self._incidents:
            if incident.env is None or self._pool.task.batch:
                rows.update(range(self._pool.size)[self._pool.rows[incident.worker]])
            else:
                rows.add(incident.env)
        return rows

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


def with_placement(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An evaluation's settings, and what follows from them: it places no learner, and inline no worker."""
    unplaced = {"gpus": ()} if settings.get("backend") == "inline" else {}
    return {"device": "auto", **unplaced, **settings}


def with_kwargs_for_all(config: Config, keys: Collection[str]) -> Config:
    """The `env_kwargs` that an evaluation was given also win over a member's own."""
    tables = [
        {key: value for key, value in own.items() if key not in keys} for own in config.member_env_kwargs
    ]
    return dataclasses.replace(config, member_env_kwargs=tuple(tables))


def with_held_out_kwargs(config: Config, but: Mapping[str, Any] | None = None) -> Config:
    """With `eval_env_kwargs` in force, except for those that this evaluation was given itself."""
    given = but or {}
    held_out = without_arguments(config.eval_env_kwargs, given)
    changed = dataclasses.replace(config, env_kwargs=overlay_arguments(config.env_kwargs, held_out))
    return with_kwargs_for_all(changed, [*held_out, *given])


def _summaries(
    members: list[int],
    played: list[list[Episode]],
    step: int,
    deterministic: bool,
    known_flags: Collection[str],
) -> list[Evaluation]:
    """All members' episodes are looked at together, to find the worst return and the infos' flags."""
    worst = min(episode.earned for episodes in played for episode in episodes)
    unset = {FLAG + key: 0.0 for key in known_flags}
    all_infos = [unset | dict(episode.info) for episodes in played for episode in episodes]
    _, flags = unmarked(info_columns(all_infos))
    completed = iter(info_means(all_infos).episodes)
    evaluations = []
    for member, episodes in zip(members, played, strict=True):
        earned, lengths, endings, _ = zip(*episodes, strict=True)
        failed = tuple(episode.has_failed for episode in episodes)
        returns = np.where(failed, math.nan if all(failed) else worst, earned)
        infos = info_means([next(completed) for _ in episodes])
        evaluation = Evaluation(
            member=member,
            step=step,
            episodes=len(episodes),
            mean_return=float(returns.mean()),
            std_return=float(returns.std()),
            mean_length=float(mean_and_count(np.where(failed, np.nan, lengths))[0]),
            returns=tuple(returns.tolist()),
            info=infos.means,
            info_counts=infos.counts,
            capped=endings.count("capped"),
            non_finite=endings.count("non_finite"),
            crashed=endings.count("crashed"),
            deterministic=deterministic,
            lengths=lengths,
            infos=infos.episodes,
            failed=failed,
            flags=tuple(sorted(flags & infos.means.keys())),
        )
        evaluations.append(evaluation)
    return evaluations
