"""Who sits at a game's seats in an evaluation: a trained member, a random player, or a function of the user's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from corral.data import spaces
from corral.data.games import MOVES, AgentStatus, Game, Group
from corral.data.masks import carries_mask, without_mask
from corral.errors import ConfigError
from corral.policy.acting import Weights
from corral.policy.architecture import quickest_loader
from corral.policy.seats import NOBODY, AgentPolicies, own_arrays, prefix_of
from corral.policy.spec import PolicySpec


class Player(Protocol):
    def move(self, observations: Sequence[np.ndarray], seats: np.ndarray, actions: list[np.ndarray]) -> None:
        """Write the actions of those of its `seats` [A] that are to move."""

    def forget(self, games: np.ndarray | slice) -> None:
        """These games have ended."""


class TrainedPlayer:
    """A run's policies. It may have been trained with other groups, as long as those do not divide the game's."""

    def __init__(
        self, game: Game, spec: PolicySpec, members: np.ndarray, keys: np.ndarray, samples: bool
    ) -> None:
        """`members` [G] indexes the weights, and `keys` [G] are for the noise of a player that `samples`."""
        self._sources = [_source_of(spec, group) for group in game.groups]
        specs = [spec.groups[source] for source in self._sources]
        self._movers = AgentPolicies(game, self._suited(specs, game), quickest_loader(), keys)
        self._members = members[:, None]
        self._memory = np.zeros((len(members), self._movers.memory_width), np.float32)
        self.begin(samples)

    def begin(self, samples: bool) -> None:
        """Say whether actions are sampled from now on, and start their noise again."""
        self._samples = samples
        self._steps = 0

    def load(self, weights: Weights) -> None:
        self._movers.load(
            {
                prefix_of(number) + name: array
                for number, source in enumerate(self._sources)
                for name, array in self._completed(own_arrays(weights, source)).items()
            }
        )

    def move(self, observations: Sequence[np.ndarray], seats: np.ndarray, actions: list[np.ndarray]) -> None:
        players = np.where(seats, self._members, NOBODY)
        self._movers.move(
            observations, players, self._memory, actions, self._steps if self._samples else None
        )
        self._steps += 1

    def forget(self, games: np.ndarray | slice) -> None:
        self._memory[games] = 0

    def _suited(self, specs: list[PolicySpec], game: Game) -> list[PolicySpec]:
        for spec, group in zip(specs, game.groups, strict=True):
            if spec.masked and not carries_mask(group.observation_space):
                raise ConfigError(
                    f"{group.agents[0]} was trained with action masks, and this env gives it none. "
                    "Use the same env, env_kwargs and wrappers."
                )
        return specs

    def _completed(self, weights: Weights) -> Weights:
        return weights


class RandomPlayer(TrainedPlayer):
    """Any run's policies while they warm up: each legal action is as likely as any other."""

    def _suited(self, specs: list[PolicySpec], game: Game) -> list[PolicySpec]:
        return [
            dataclasses.replace(spec, masked=carries_mask(group.observation_space))
            for spec, group in zip(specs, game.groups, strict=True)
        ]

    def _completed(self, weights: Weights) -> Weights:
        return weights | {"random": np.ones((len(weights["parameters"]), 1), np.float32)}


class FunctionPlayer:
    """Calls `function(agent, observation, mask)` for each move."""

    def __init__(self, game: Game, function: Callable[..., Any]) -> None:
        self._game = game
        self._function = function

    def move(self, observations: Sequence[np.ndarray], seats: np.ndarray, actions: list[np.ndarray]) -> None:
        moves = (AgentStatus.within(observations).status & MOVES).astype(bool) & seats
        for group in self._game.groups:
            for row, place in np.argwhere(moves[:, group.seats]).tolist():
                leaves = [leaf[row, place].copy() for leaf in observations[group.observations]]
                mask = leaves.pop() if carries_mask(group.observation_space) else None
                observation = spaces.assemble(without_mask(group.observation_space), iter(leaves))
                agent = group.agents[place]
                action = self._function(agent, observation, None if mask is None else mask.copy())
                checked = _checked(action, agent, group, mask)
                for array, values in zip(actions[group.actions], checked, strict=True):
                    array[row, place] = values

    def forget(self, games: np.ndarray | slice) -> None:
        pass


class Table:
    """An evaluation's policy for games. One player has every seat, unless an opponent has all but one side."""

    def __init__(self, game: Game, player: TrainedPlayer, opponent: Player | None = None) -> None:
        self.game = game
        self.side = 0
        """The player's, if there is an opponent."""
        self.load = player.load
        self.player = player
        self._opponent = opponent

    def choose(self, observations: Sequence[Any]) -> list[np.ndarray]:
        actions = self.game.blank_actions(len(observations[0]))
        own_seats = (self.game.side_of_seat == self.side) | (self._opponent is None)
        self.player.move(observations, own_seats, actions)
        if self._opponent:
            self._opponent.move(observations, ~own_seats, actions)
        return actions

    def forget(self, games: np.ndarray | slice) -> None:
        for player in filter(None, (self.player, self._opponent)):
            player.forget(games)


def _source_of(spec: PolicySpec, group: Group) -> int:
    """Which of a run's policies plays a group. In a larger game, agents that it never had go with the others."""
    known = {agent: number for number, own in enumerate(spec.groups) for agent in own.agents}
    sources = {known[agent] for agent in group.agents if agent in known}
    if not sources:
        raise ConfigError(
            f"The run has no policy for {group.agents[0]}. It was trained for: {', '.join(known) or 'a single agent'}."
        )
    if len(sources) > 1:
        raise ConfigError(
            f"The opponent has several policies for the agents of {group.name}, which share one here. "
            "Let the two runs change places."
        )
    return sources.pop()


def _checked(action: Any, agent: str, group: Group, mask: np.ndarray | None) -> list[np.ndarray]:
    """The leaves of a function's action. A wrong one would stop a worker, or decide the game."""
    refusal = ConfigError(f"The opponent chose {action!r}, which is no legal action for {agent} there.")
    leaves = spaces.leaves(group.action_space)
    try:
        values = [np.asarray(spaces.pick(action, leaf.path), float) for leaf in leaves]
    except (LookupError, TypeError, ValueError):
        raise refusal from None
    first_option = 0
    for leaf, own in zip(leaves, values, strict=True):
        if own.shape != leaf.shape or not np.isfinite(own).all():
            raise refusal
        if leaf.space["kind"] not in spaces.CHOICE_KINDS:
            stored = own.astype(leaf.dtype)
            if (stored < leaf.space["low"]).any() or (stored > leaf.space["high"]).any():
                raise refusal
            continue
        for choice, size, lowest in zip(own.ravel().tolist(), *spaces.categories(leaf), strict=True):
            option = choice - lowest
            if option not in range(size) or (mask is not None and not mask[first_option + int(option)]):
                raise refusal
            first_option += size
    return values
