"""PettingZoo's envs, parallel and turn-based. Each becomes one env whose observation and action hold all its seats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Iterator, NamedTuple

import numpy as np

from ...data import games, masks, spaces
from ...data.games import MOVES, TERMINATED, TRUNCATED, Game, Standing
from ...data.masks import KEY, BadMask, MaskForm
from ...data.spaces import CRITIC, Description
from ...refusal import Refusal
from .. import infos, masking
from ..values import BadValue, lone_number

_CHECKING_WRAPPERS = {
    "pettingzoo.utils.wrappers.assert_out_of_bounds.AssertOutOfBoundsWrapper",
    "pettingzoo.utils.wrappers.clip_out_of_bounds.ClipOutOfBoundsWrapper",
    "pettingzoo.utils.wrappers.order_enforcing.OrderEnforcingWrapper",
    "pettingzoo.utils.wrappers.terminate_illegal.TerminateIllegalWrapper",
}
"""These keep no rewards, flags or turns of their own."""
_ZEROS_AND_ONES = ({0, 1}, {1})
"""The bytes that a sound mask of one byte for each option holds. Checking for those is the quick way."""


class _News(NamedTuple):
    """What the env has told one agent."""

    agent: Any
    observation: Any
    reward: float
    status: int
    info: Any


class _Seat(NamedTuple):
    number: int
    group: games.Group
    place: int
    """Within its group."""
    leaves: list[spaces.Leaf]
    mask: MaskForm | None


class _Simultaneous:
    """The moves of a `ParallelEnv`."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, **arguments: Any) -> list[_News]:
        observations, given = self._env.reset(**arguments)
        return self._news(observations, {}, {}, {}, given, before=[])

    def step(self, actions: dict[Any, Any], is_last: bool) -> list[_News]:
        before = list(self._env.agents)
        observations, rewards, terminations, truncations, given = self._env.step(actions)
        return self._news(observations, rewards, terminations, truncations, given, before)

    def _news(
        self,
        observations: dict,
        rewards: dict,
        terminations: dict,
        truncations: dict,
        given: dict,
        before: list,
    ) -> list[_News]:
        present = set(self._env.agents)
        news = []
        for agent in dict.fromkeys([*before, *self._env.agents, *rewards]):
            status = _ending(terminations.get(agent), truncations.get(agent))
            if not status and agent not in present:
                status = TERMINATED
            if not status and agent in observations:
                status = MOVES
            news.append(
                _News(agent, observations.get(agent), rewards.get(agent, 0), status, given.get(agent))
            )
        return news


class _InTurns:
    """The moves of an `AECEnv`. An agent is told what it has earned when its next turn comes."""

    def __init__(self, env: Any) -> None:
        self._env = self._ledger = env
        """The ledger is the layer that is asked who has earned what. Each wrapper on the way would slow that down."""
        while f"{type(self._ledger).__module__}.{type(self._ledger).__name__}" in _CHECKING_WRAPPERS:
            self._ledger = self._ledger.env

    def reset(self, **arguments: Any) -> list[_News]:
        self._env.reset(**arguments)
        return list(self._until_next_move())

    def step(self, actions: dict[Any, Any], is_last: bool) -> list[_News]:
        """If the step `is_last`, the waiting agents get no further turn, so they are told now."""
        self._env.step(*actions.values())
        news = list(self._until_next_move())
        if is_last and news and news[-1].status == MOVES:
            news += [self._news(agent, TRUNCATED) for agent in self._ledger.agents if agent != news[-1].agent]
        return news

    def _until_next_move(self) -> Iterator[_News]:
        ledger = self._ledger
        retired = set()
        while ledger.agents:
            news = self._selected()
            yield news
            if news.status == MOVES:
                return
            if news.agent in retired:
                raise Refusal(
                    f"{news.agent} is done, and is still selected after its step(None). "
                    "Call self._was_dead_step(action) in step(), as PettingZoo asks."
                )
            retired.add(news.agent)
            self._env.step(None)

    def _selected(self) -> _News:
        agent = self._ledger.agent_selection
        if self._ledger is not self._env:
            return self._news(agent, MOVES)
        observation, reward, terminated, truncated, info = self._env.last()  # It may be the user's own.
        return _News(agent, observation, reward, _ending(terminated, truncated) or MOVES, info)

    def _news(self, agent: Any, status_if_alive: int) -> _News:
        ledger = self._ledger
        status = _ending(ledger.terminations[agent], ledger.truncations[agent]) or status_if_alive
        observation = None if status == TERMINATED else self._env.observe(agent)
        return _News(agent, observation, ledger._cumulative_rewards[agent], status, ledger.infos[agent])


class GameEnv:
    """Its own reward is the mean of all agents', and it ends when nobody is left to move."""

    def __init__(self, env: Any, usage: Mapping[str, Any], time_limit: int | None) -> None:
        """`usage` has the run's `agent_groups`, `central_critic` and `action_mask`.

        It may ask for `every_info`, and not only a game's last, and for the returns `by_agent`.
        """
        if hasattr(env, "num_envs"):
            raise Refusal(
                "This batched simulator has a space for each agent. Wrap it as a VectorEnv that lists "
                "possible_agents, with one agent's single spaces and arrays of the shape [envs, agents, ...]."
            )
        self.env = env
        self.metadata = getattr(env, "metadata", None)
        self.render_mode = getattr(env, "render_mode", None)
        self._max_episode_steps = time_limit
        self._moves = _InTurns(env) if hasattr(type(env), "last") else _Simultaneous(env)
        self._usage = usage
        first_news = self._moves.reset(seed=0)  # Only this shows a mask in the infos, or a state.
        if not hasattr(env, "possible_agents"):
            raise Refusal("The env has no possible_agents. List there every agent that may ever join.")
        agents = {str(agent): agent for agent in env.possible_agents}
        own_spaces = {name: self._own_spaces(agent) for name, agent in agents.items()}
        self._state = _state_space(env) if usage["central_critic"] else None
        self._has_masks_in_infos = any(masking.has_key(one.info) for one in first_news)
        self.corral_groups = [
            self._described(name, members, *own_spaces[members[0]])
            for name, members in games.grouped(own_spaces, usage["agent_groups"]).items()
        ]
        """As `Game` takes them."""
        is_masked = any(masks.carries_mask(group["observation_space"]) for group in self.corral_groups)
        if usage["action_mask"] and not is_masked:
            raise Refusal(
                f"action_mask is on, but no agent has discrete actions and a mask, in {masking.IN_OBSERVATION} or "
                f"{masking.IN_INFO}. Leave it out."
            )
        self._game = game = Game(self.corral_groups)
        self.observation_space = game.observation_space()
        self.action_space = game.action_space()
        self._seats = {agents[name]: seat for name, seat in zip(game.agents, _seats_of(game))}
        self._keeps_keys = {agents[name]: own[0]["kind"] == "Dict" for name, own in own_spaces.items()}
        self._forms = [(leaf.shape, leaf.dtype) for leaf in spaces.leaves(self.observation_space)]

    def reset(self, **arguments: Any) -> tuple[dict[str, np.ndarray], dict]:
        self._steps = 0
        self._earned = np.zeros(len(self._seats))
        observation, _ = self._observed(self._moves.reset(**arguments), is_last=False)
        if not self._movers:
            raise Refusal(
                "After reset(), no agent of this env is to move. Put the first ones into env.agents."
            )
        return observation, {}

    def step(self, action: Mapping[str, np.ndarray]) -> tuple:
        leaves = list(action.values())
        actions = {}
        for agent in self._movers:
            seat = self._seats[agent]
            own = [leaf[seat.place] for leaf in leaves[seat.group.actions]]
            actions[agent] = spaces.assemble(seat.group.action_space, iter(own))
        self._steps += 1
        is_last = self._steps == self._max_episode_steps
        news = self._moves.step(actions, is_last)
        observation, standing = self._observed(news, is_last)
        reward = sum(standing.reward.tolist()) / len(self._seats)
        if self._movers:
            return (
                observation,
                reward,
                False,
                False,
                _mean_info(news) if self._usage.get("every_info") else {},
            )
        truncated = bool((standing.status & TRUNCATED).any())
        returns = games.returns_in_info(self._game, self._earned, bool(self._usage.get("by_agent")))
        return observation, reward, not truncated, truncated, {**_mean_info(news), **returns}

    def get_wrapper_attr(self, name: str) -> Any:
        """Parallel envs that were converted from turn-based ones hand on only some attributes."""
        return getattr(self.env if hasattr(self.env, name) else self.env.unwrapped, name)

    def close(self) -> None:
        self.env.close()

    def _own_spaces(self, agent: Any) -> tuple[Description, Description]:
        observation = spaces.describe(self.env.observation_space(agent))
        action = spaces.describe(self.env.action_space(agent))
        for root, space in (("observation", observation), ("action", action)):
            for leaf in spaces.leaves(space):
                if leaf.dtype == "O":
                    raise Refusal(
                        f"{leaf.label(root)} of {agent} is a {leaf.space['kind']} space, which has no fixed size. "
                        "Drop or encode it with a wrapper."
                    )
        return observation, action

    def _described(
        self, name: str, agents: list[str], observation: Description, action: Description
    ) -> dict[str, Any]:
        is_offered = masks.has_mask_key(observation) or self._has_masks_in_infos
        options = MaskForm(action).options
        if self._state:
            observation = games.with_state(observation, self._state)
        if options and is_offered and self._usage["action_mask"] is not False:
            observation = masks.with_mask(observation, options)
        return {"name": name, "agents": agents, "observation_space": observation, "action_space": action}

    def _observed(self, news: list[_News], is_last: bool) -> tuple[dict[str, np.ndarray], Standing]:
        """The game's observation. A seat that neither moves nor was truncated shows zeros."""
        leaves = [np.zeros(shape, dtype) for shape, dtype in self._forms]
        standing = Standing.within(leaves)
        # A memoryview takes single values several times faster than an array does.
        statuses: Any = standing.status.data
        rewards: Any = standing.reward.data
        state = self.env.state() if self._state else None
        self._movers = []
        for agent, observation, reward, status, info in news:
            if agent not in self._seats:
                raise Refusal(f"The agent {agent!r} has joined, but is not among the env's possible_agents.")
            seat = self._seats[agent]
            if is_last and status == MOVES:
                status = TRUNCATED
            if status == TRUNCATED and observation is None:  # There is nothing to estimate its future from.
                status = TERMINATED
            statuses[seat.number] |= status
            rewards[seat.number] += lone_number(reward)
            if status == MOVES:
                self._movers.append(agent)
            if status in (MOVES, TRUNCATED):
                self._write(agent, observation, info, state, leaves[seat.group.observations], status == MOVES)
        self._earned += standing.reward
        standing.earned[:] = self._earned
        return dict(zip(self.observation_space["keys"], leaves)), standing

    def _write(
        self, agent: Any, own: Any, info: Any, state: Any, arrays: list[np.ndarray], moves: bool
    ) -> None:
        seat = self._seats[agent]
        observation = own
        if self._state:
            observation = {**(own if self._keeps_keys[agent] else {games.OWN: own}), CRITIC: state}
        if seat.mask:
            legal = _legal(agent, seat.mask, own, info) if moves else np.ones(seat.mask.options, bool)
            observation = masks.carrying(observation, legal)
        for leaf, array in zip(seat.leaves, arrays):
            try:
                value = np.asarray(spaces.pick(observation, leaf.path))
            except (LookupError, TypeError):
                raise BadValue(f"{leaf.label('observation')} of {agent} is missing") from None
            if value.shape != leaf.shape:
                raise BadValue(
                    f"{leaf.label('observation')} of {agent} has shape {value.shape}, "
                    f"but its space has shape {leaf.shape}"
                )
            array[seat.place] = value


def _mean_info(news: list[_News]) -> dict[str, float]:
    """The mean of each number in the agents' infos."""
    numbers: dict[str, list[float]] = {}
    for info in (one.info for one in news if isinstance(one.info, dict)):
        for key, value in infos.scalars(info).items():
            numbers.setdefault(key, []).append(value)
    return {key: sum(values) / len(values) for key, values in numbers.items()}


def _ending(terminated: Any, truncated: Any) -> int:
    if terminated:
        return TERMINATED
    return TRUNCATED if truncated else 0


def _seats_of(game: Game) -> Iterator[_Seat]:
    for group in game.groups:
        leaves = spaces.leaves(group.observation_space)
        form = MaskForm(group.action_space) if masks.carries_mask(group.observation_space) else None
        for place in range(len(group.agents)):
            yield _Seat(group.seats.start + place, group, place, leaves, form)


def _state_space(env: Any) -> Description:
    try:
        state = np.asarray(env.state(), np.float32)
    except (NotImplementedError, AttributeError):
        raise Refusal(
            "central_critic lets the critic read state(), which this env does not have. Leave it out."
        ) from None
    return games.box(state.shape, state.dtype)


def _legal(agent: Any, form: MaskForm, observation: Any, info: Any) -> np.ndarray:
    is_observed = masking.has_key(observation)
    given: Any = observation[KEY] if is_observed else None
    is_usual = type(given) is np.ndarray and given.shape == (given.nbytes,) == (form.options,)
    if is_usual and len(form.sizes) == 1 and set(given.tobytes()) in _ZEROS_AND_ONES:
        return given
    if not (is_observed or masking.has_key(info)):
        raise Refusal(
            f"{agent} is to move, and has no action mask. Give one in every {masking.IN_OBSERVATION} or "
            f"{masking.IN_INFO}, or turn action_mask off."
        )
    source = masking.IN_OBSERVATION if is_observed else masking.IN_INFO
    try:
        legal = form.read((observation if is_observed else info)[KEY])
    except BadMask as problem:
        raise masking.bad_mask(str(agent), source, problem, form) from None
    if not form.has_legal(legal):
        raise masking.bad_mask(str(agent), source, masking.NO_LEGAL_ACTION, form)
    return legal
