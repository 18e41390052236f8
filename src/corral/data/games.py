"""A game of several agents as data: its groups, and the one observation and action in which all its seats travel.

A game is one env to a worker, so it is stepped, cut and played again as a whole. Each of its agents has a *seat*, and
seats are numbered group after group. Its observation has each group's leaves, with an axis of seats, then
`AgentStatus`.
"""

from __future__ import annotations

import fnmatch
import itertools
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from . import spaces
from .refusal import Refusal
from .spaces import CRITIC, Description

WAITS = 0
MOVES = 1
TERMINATED = 2
TRUNCATED = 4
"""The bits of a seat's status: the next step takes its action, or the last step ended its episode."""

OWN = "observation"
"""The key of an agent's own observation, where that is no Dict and the game's state lies beside it."""
EARNED = "corral/earned/"
"""Starts the key of one agent's return in a game's last info, if those were asked for."""
MOST_AGENTS = 1024
USUAL_SEATING = {"agent_groups": {}, "central_critic": False, "action_mask": None}
"""How a game is seated where no run's settings say."""


class AgentStatus(NamedTuple):
    """The last leaves of a game's observation, [..., seats] each."""

    status: np.ndarray
    reward: np.ndarray
    """What the step that led here paid."""
    earned: np.ndarray
    """The sum of that since the game began."""

    @classmethod
    def within(cls, observations: Sequence[np.ndarray]) -> AgentStatus:
        return cls(*observations[-len(cls._fields) :])


class Group(NamedTuple):
    """Agents that share a policy. The spaces are those of one of them."""

    name: str
    agents: Sequence[str]
    observation_space: Description
    action_space: Description
    seats: slice
    observations: slice
    actions: slice
    """Where its leaves lie among the game's."""


class Game:
    def __init__(self, described: Sequence[Mapping[str, Any]]) -> None:
        """From each group's `name`, `agents`, `observation_space` and `action_space`, as a host describes them."""
        self.groups: list[Group] = []
        seats = observations = actions = slice(0, 0)
        for group in described:
            seats = _following(seats, len(group["agents"]))
            observations = _following(observations, len(spaces.leaves(group["observation_space"])))
            actions = _following(actions, len(spaces.leaves(group["action_space"])))
            self.groups.append(Group(**group, seats=seats, observations=observations, actions=actions))
        self.agents = [agent for group in self.groups for agent in group.agents]
        has_teams = len(self.groups) > 1
        self.sides = [group.name for group in self.groups] if has_teams else self.agents
        """Who plays against whom: the groups, or the agents of an only group."""
        sizes = [len(group.agents) for group in self.groups] if has_teams else 1
        self.side_of_seat = np.repeat(np.arange(len(self.sides)), sizes)
        self._action_leaves = spaces.leaves(self.action_space())

    def observation_space(self) -> Description:
        kinds = AgentStatus(status="u1", reward="f8", earned="f8")  # type: ignore[arg-type]
        agent_status = {
            f"the agents' {name}": box((len(self.agents),), dtype) for name, dtype in kinds._asdict().items()
        }
        return _table({**self._by_seat("observation_space"), **agent_status})

    def action_space(self) -> Description:
        return _table(self._by_seat("action_space"))

    def blank_actions(self, games: int) -> list[np.ndarray]:
        """The leaves of so many games' actions."""
        return [np.zeros((games, *leaf.shape), leaf.dtype) for leaf in self._action_leaves]

    def outcome(self, earned: np.ndarray, side: np.ndarray) -> np.ndarray:
        """[n] 1 where a `side` [n] won, 0.5 for a draw and 0 for a loss, from the seats' returns [n, seats].

        A side wins if its agents earned more than the others, on average.
        """
        is_own = self.side_of_seat == side[:, None]
        own, others = ((earned * seats).sum(axis=1) / seats.sum(axis=1) for seats in (is_own, ~is_own))
        return np.where(np.isclose(own, others, rtol=1e-9, atol=0), 0.5, own > others)

    def _by_seat(self, role: str) -> dict[str, Description]:
        return {
            "/".join([group.name, *map(str, leaf.path)]): box((len(group.agents), *leaf.shape), leaf.dtype)
            for group in self.groups
            for leaf in spaces.leaves(getattr(group, role))
        }


def returns_in_info(game: Game, earned: np.ndarray, by_agent: bool) -> dict[str, Any]:
    """What a game's last info says of the seats' returns [..., seats]: each group's mean, and perhaps each agent's."""
    found = {
        f"return/{group.name}": earned[..., group.seats].sum(-1) / len(group.agents) for group in game.groups
    }
    if by_agent:
        found.update(zip((EARNED + agent for agent in game.agents), earned.T.copy()))
    return found


def usage_in(placement: Mapping[str, Any]) -> Mapping[str, Any]:
    """How the owner of a worker wants a game to be seated. One that has not said cannot take a game."""
    usage = placement["learning"].get("games")
    if usage is None:
        raise Refusal(
            "This env has several agents, which only training with algo ppo or appo takes, or with a "
            "corral.Algorithm that learns from fragments, and eval after that. "
            "Other algorithms, make_vec, Sampler and tune need one agent for each env: for those, give "
            "wrappers that play the other agents and leave a Gymnasium env."
        )
    return usage


def of_first_group(description: Mapping[str, Any]) -> Mapping[str, Any]:
    """An env's description. For a game, its spaces are replaced by those of an agent of the first group."""
    return {**description, **description["game"][0]} if description.get("game") else description


def with_state(own: Description, state: Description) -> Description:
    """An agent's observation space with the game's state, which only critics read."""
    keys, parts = (own["keys"], own["parts"]) if own["kind"] == "Dict" else ([OWN], [own])
    if CRITIC in keys:
        raise Refusal(f"The agents' observations have a {CRITIC!r} already. Leave central_critic out.")
    return {"kind": "Dict", "keys": [*keys, CRITIC], "parts": [*parts, state]}


def grouped(
    own_spaces: Mapping[str, tuple[Description, Description]], preferences: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    """The agents of each group, from each agent's observation and action space.

    `preferences` has patterns of names for some groups. Of the other agents, those with equal spaces form a group.
    """
    if not 0 < len(own_spaces) <= MOST_AGENTS:
        raise Refusal(f"The env has {len(own_spaces):,} possible agents. A game has 1 to {MOST_AGENTS:,}.")
    groups: dict[str, list[str]] = {}
    left = list(own_spaces)
    for name, patterns in preferences.items():
        agents = groups[name] = _matching(name, patterns, list(own_spaces))
        for agent in agents:
            if agent not in left:
                raise Refusal(f"agent_groups puts {agent} into two groups. An agent has one policy.")
            if not _are_equal(own_spaces[agent], own_spaces[agents[0]]):
                raise Refusal(
                    f"agent_groups.{name} has {agents[0]} and {agent}, whose spaces differ, so they cannot share a "
                    "policy. Put them into two groups."
                )
            left.remove(agent)
    while left:
        agents = [agent for agent in left if _are_equal(own_spaces[agent], own_spaces[left[0]])]
        left = [agent for agent in left if agent not in agents]
        name = _common_start(agents).rstrip("0123456789").rstrip("_- ") or "agents"
        is_telling = name not in groups and not any(agent.startswith(name) for agent in left)
        name = name if is_telling else agents[0]
        if name in groups:
            raise Refusal(f"agent_groups.{name} has the name of an agent that is not in it. Rename it.")
        groups[name] = agents
    return groups


def _common_start(names: Sequence[str]) -> str:
    columns = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*names))
    return "".join(letters[0] for letters in columns)


def _matching(group: str, patterns: Sequence[str], agents: list[str]) -> list[str]:
    def matches(agent: str, pattern: str) -> bool:
        return agent == pattern or fnmatch.fnmatchcase(agent, pattern)

    for pattern in patterns:
        if not any(matches(agent, pattern) for agent in agents):
            raise Refusal(
                f"agent_groups.{group} names {pattern!r}, which is no agent of this env. It has: {', '.join(agents)}."
            )
    return [agent for agent in agents if any(matches(agent, pattern) for pattern in patterns)]


def _are_equal(one: Any, other: Any) -> bool:
    """Of descriptions, or sequences of them. Bounds count."""
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_are_equal(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return bool(np.array_equal(one, other))


def _following(previous: slice, count: int) -> slice:
    return slice(previous.stop, previous.stop + count)


def box(shape: tuple[int, ...], dtype: Any) -> Description:
    bounds = {"low": np.array(-np.inf), "high": np.array(np.inf)}
    return {"kind": "Box", "shape": shape, "dtype": np.dtype(dtype).str, **bounds}


def _table(parts: Mapping[str, Description]) -> Description:
    return {"kind": "Dict", "keys": list(parts), "parts": list(parts.values())}
