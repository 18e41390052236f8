"""Plays a run against an opponent, from every side of a game."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corral import storage
from corral.algorithms.config import Config
from corral.collection.usage import game_usage
from corral.data.games import EARNED, Game
from corral.errors import ConfigError
from corral.host.envs.build import Refusal, look_up
from corral.policy.acting import Weights
from corral.policy.loaded import Policy
from corral.policy.noise import Stream, stream_keys
from corral.policy.spec import PolicySpec
from corral.runs import choice, provenance
from corral.runs.folder import RunFolder
from corral.runs.trust import require_for_evaluation, require_for_policy
from corral.training.evaluation.evaluator import Evaluator, checked_episodes
from corral.training.evaluation.players import FunctionPlayer, Player, RandomPlayer, Table, TrainedPlayer
from corral.training.evaluation.scoring import config_for_evaluation, with_code_of
from corral.training.observers import videos

RANDOM = "random"
USUAL_GAMES = 200
_NORMAL_95 = 1.959964

Opponent = str | Path | Callable[..., Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Match:
    """How a member fared against an opponent."""

    member: int
    step: int
    wins: int
    draws: int
    losses: int
    score: float
    """The share of the points, where a win gives 1, a draw 0.5 and an unfinished game 0."""
    interval: tuple[float, float]
    """Of the score, at 95%. Its upper end allows that the unfinished games would have been won."""
    by_side: dict[str, tuple[int, int, int]]
    """The wins, draws and losses from each side."""
    unfinished: int
    """Games that a NaN or a crash cut short, or that never ended."""
    reason: str = ""
    """Why the policy is an earlier one than the snapshot's newest, if it is."""


class _Stored(NamedTuple):
    spec: PolicySpec
    weights: Weights
    member: int


def play(
    folder: str | Path,
    against: Opponent,
    episodes: int = USUAL_GAMES,
    *,
    member: int | None = None,
    snapshot: str | int | None = None,
    deterministic: bool = False,
    video: str | Path | None = None,
    trust: bool = False,
    **settings: Any,
) -> Match:
    """Play a run's best member, or the one given, against an opponent. Each side gets an equal share of the games.

    Args:
        against: "random"; another run's folder, or one of its snapshots' folders; or a function, or its
            `module:name`, that takes (agent, observation, mask) and returns an action.
        episodes: how many games to play.
        deterministic: trained policies take their most likely actions. Otherwise they sample, as in training.
        trust: lets the code run that someone else's folders name.
        settings: those of `evaluate`.
    """
    run = RunFolder.open(folder)
    saved = run.snapshots.open(snapshot)
    require_for_evaluation(run, saved, trust, settings)
    config = config_for_evaluation(run, settings)
    spec = with_code_of(config, saved.policy)
    if not spec.agents:
        raise ConfigError(f"{folder} was trained on an env with one agent, so it cannot play an opponent.")
    own = _Stored(spec, saved.acting_weights, run.chosen_member(saved, member))
    sides = len(spec.groups) if spec.other_groups else len(spec.agents)
    per_side = math.ceil(checked_episodes(episodes) / sides)
    opponent = _find(against, trust)

    def open_referee(own_config: Config) -> _Referee:
        referee = _Referee(own_config, own, opponent, per_side, samples=not deterministic)
        provenance.tell_of_changes(run, referee.description)
        return referee

    if video is None:
        with open_referee(config) as referee:
            by_side, unfinished = referee.play(None)
    else:
        file = storage.output_file(video, ".mp4", ".gif")
        with (
            videos.open_for_video(config, open_referee) as referee,
            videos.writing(file, referee) as on_frame,
        ):
            by_side, unfinished = referee.play(on_frame)
    wins, draws, losses = map(sum, zip(*by_side.values(), strict=True))
    games = wins + draws + losses + unfinished
    points = wins + draws / 2
    low, _ = wilson_interval(points / games, games)
    _, high = wilson_interval((points + unfinished) / games, games)
    return Match(
        member=own.member,
        step=choice.step_of(saved, own.member),
        reason=choice.reason(saved, own.member),
        wins=wins,
        draws=draws,
        losses=losses,
        score=points / games,
        interval=(low, high),
        by_side=by_side,
        unfinished=unfinished,
    )


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """At 95% (Wilson 1927). Draws only lower the variance, so with them it is wider than it need be."""
    weight = _NORMAL_95**2 / count
    centre = (share + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(centre - radius, 0.0), min(centre + radius, 1.0)


class _Referee(Evaluator):
    """An evaluator in which the member has one side at a time. Every side is dealt the same games."""

    _policy: Table

    def __init__(self, config: Config, own: _Stored, opponent: Any, games: int, samples: bool) -> None:
        self._own = own
        self._opponent = opponent
        self._samples = samples
        super().__init__(config, own.spec, [own.member], games, stream=Stream.FRESH_EVALUATION)

    def play(self, on_frame: Any) -> tuple[dict[str, tuple[int, int, int]], int]:
        """The wins, draws and losses by side, and how many games had no result."""
        table, game = self._policy, self._policy.game
        by_side, unfinished = {}, 0
        for side, name in enumerate(game.sides):
            table.side = side
            episodes = [one for own in self._play(None if side else on_frame) for one in own]
            # A game that was cut has no returns in its info.
            earned = np.array(
                [[one.info.get(EARNED + agent, np.nan) for agent in game.agents] for one in episodes]
            )
            is_finished = np.isfinite(earned).all(axis=1) & ~np.array([one.has_failed for one in episodes])
            points = game.outcome(earned[is_finished], np.full(is_finished.sum(), side))
            wins, draws, losses = (int(np.count_nonzero(points == one)) for one in (1, 0.5, 0))
            by_side[name] = (wins, draws, losses)
            unfinished += len(episodes) - len(points)
        return by_side, unfinished

    def _game_usage(self, config: Config, spec: PolicySpec) -> dict[str, Any]:
        """The opponent may use masks that the member does not."""
        return game_usage(config, central_critic=False, action_mask=None, by_agent=True)

    def _table(self, game: Game, spec: PolicySpec, seed: int) -> Table:
        if len(game.sides) < 2:
            raise ConfigError(f"{game.agents[0]} is the only agent, so there is no seat for an opponent.")
        rows = len(self._seats)
        own_keys, other_keys = stream_keys(seed, Stream.ACTIONS, 2, rows)

        def seated(
            kind: type[TrainedPlayer], stored: _Stored, keys: np.ndarray, samples: bool
        ) -> TrainedPlayer:
            player = kind(game, stored.spec, np.full(rows, stored.member), keys, samples)
            player.load(stored.weights)
            return player

        opponent: Player
        if isinstance(self._opponent, _Stored):
            opponent = seated(TrainedPlayer, self._opponent, other_keys, self._samples)
        elif self._opponent == RANDOM:
            opponent = seated(RandomPlayer, self._own, other_keys, samples=True)
        else:
            opponent = FunctionPlayer(game, self._opponent)
        return Table(game, seated(TrainedPlayer, self._own, own_keys, self._samples), opponent)


def _find(against: Opponent, trust: bool) -> Any:
    """`RANDOM`, a stored member, or a function."""
    if against == RANDOM:
        return RANDOM
    if isinstance(against, str | Path) and Path(against).is_dir():
        return _stored(Path(against), trust)
    if isinstance(against, str | Path) and Path(against).parent.name == "snapshots":
        kept = sorted(file.parent.name for file in Path(against).parent.glob("*/snapshot.json"))
        raise ConfigError(f"There is no snapshot {against}. That run has: {', '.join(kept) or 'none'}.")
    if isinstance(against, Policy):
        raise ConfigError(
            "against is a loaded policy. Give the folder of its run or of its snapshot instead."
        )
    function: Any = against
    if isinstance(against, str) and ":" in against:
        try:
            function = look_up(against)
        except Refusal as refusal:
            raise ConfigError(f"Cannot find the opponent. {refusal}") from None
    if not callable(function):
        raise ConfigError(
            f"against is {against!r}. Give {RANDOM}, the folder of a run or of a snapshot, or module:function."
        )
    try:
        inspect.signature(function).bind("agent", "observation", "mask")
    except TypeError:
        raise ConfigError("An opponent's function must take (agent, observation, mask).") from None
    return function


def _stored(path: Path, trust: bool) -> _Stored:
    path = path.resolve()
    is_snapshot = (path / "snapshot.json").is_file()
    run = RunFolder.open(path.parent.parent if is_snapshot else path)
    saved = run.snapshots.open(path.name if is_snapshot else None)
    require_for_policy(run, saved, trust)
    saved.policy.require_code_for_acting()
    return _Stored(saved.policy, saved.acting_weights, run.chosen_member(saved, None))
