"""PettingZoo's envs, parallel and turn-based. Each becomes one env whose observation and action hold all its seats."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, Iterator, NamedTuple

import numpy as np

from ...data import games, masks, spaces
from ...data.games import MOVES, TERMINATED, TRUNCATED, WAITS, AgentStatus, Game
from ...data.refusal import Refusal
from ...data.spaces import CRITIC, Description
from ..envs import build, masking
from ..envs.notices import Notices
from ..envs.values import BadValue, WholeNumberCheck, cast, lone_number, whole_number_check
from ..infos.episode_infos import AgentInfos
from ..infos.info_numbers import AS_GIVEN
from ..single import returns
from .masks import GameMasks
from .mistakes import require_seed_parameter, require_space_methods
from .moves import News, moves_of, streamlined
from .state import GameState


class _Seat(NamedTuple):
    number: int
    group: games.Group
    place: int
    """Within its group."""
    leaves: list[spaces.Leaf]
    """Of its observation, without the mask that travels after them."""
    mask: masking.MaskReader | None
    overlooks_masks: bool
    """Whether it has discrete actions, and showed no mask when the env was built."""


class GameEnv:
    """Its own reward is the mean of all agents', and it ends when nobody is left to move."""

    def __init__(self, env: Any, usage: Mapping[str, Any], time_limit: int | None) -> None:
        """`usage` has the run's `agent_groups`, `central_critic` and `action_mask`, and may ask for `by_agent`."""
        if hasattr(env, "num_envs"):
            raise Refusal(
                "This batched simulator has a space for each agent. Wrap it as a VectorEnv that lists "
                "possible_agents, with one agent's single spaces and arrays of the shape [envs, agents, ...]."
            )
        self.env = env = streamlined(env)
        require_seed_parameter(env)
        self.metadata = getattr(env, "metadata", None)
        self.render_mode = getattr(env, "render_mode", None)
        self._max_episode_steps = time_limit
        self._moves = moves_of(env)
        self._usage = usage
        self._steps = 0
        self._steps_of_earlier_games = 0
        first_news = self._moves.reset(seed=0)  # Only this shows a mask in the infos, or a state.
        if not hasattr(env, "possible_agents"):
            raise Refusal("The env has no possible_agents. List there every agent that may ever join.")
        require_space_methods(env)
        agents = {str(agent): agent for agent in env.possible_agents}
        own_spaces = {name: self._own_spaces(agent) for name, agent in agents.items()}
        self._state = GameState(env) if usage["central_critic"] else None
        if self._state:
            self._moves.at_truncation = self._state.note_final
        self.agent_infos = AgentInfos()
        self.passes_on_infos = False
        """Whether each step's info holds the agents' own, by their seats."""
        self._masks = GameMasks(env, {agents[name]: own for name, own in own_spaces.items()})
        self.corral_groups = [
            self._described(name, [agents[one] for one in members], own_spaces[members[0]], first_news)
            for name, members in games.grouped(own_spaces, usage["agent_groups"]).items()
        ]
        """As `Game` takes them."""
        is_masked = any(masks.carries_mask(group["observation_space"]) for group in self.corral_groups)
        if usage["action_mask"] and not is_masked:
            raise Refusal(
                f"action_mask is on, but no agent has discrete actions and a mask, in {masking.IN_OBSERVATION}, "
                f"{masking.FROM_METHOD} or {masking.IN_INFO}. Leave it out."
            )
        self._game = game = Game(self.corral_groups)
        self.observation_space = game.observation_space()
        self.action_space = game.action_space()
        self._seats = dict(self._seats_of(agents))
        self._keeps_keys = {agents[name]: own[0]["kind"] == "Dict" for name, own in own_spaces.items()}
        self._forms = [(leaf.shape, leaf.dtype) for leaf in spaces.leaves(self.observation_space)]

    def report_to(self, notices: Notices, row: int) -> None:
        """Before the first reset: where to tell of faults, such as whole numbers that do not fit a space."""
        self._notices = notices
        self._rows = [row]
        self._checks = {
            agent: [whole_number_check(leaf, notices) for leaf in seat.leaves]
            for agent, seat in self._seats.items()
        }

    def reset(self, **arguments: Any) -> tuple[dict[str, np.ndarray], dict]:
        self._steps_of_earlier_games += self._steps
        self._steps = 0
        self._earned = np.zeros(len(self._seats))
        self._last_seen: dict[Any, list[np.ndarray]] = {}
        """For each agent whose episode is under way, its group's leaves at its latest move."""
        self._gone: set[Any] = set()
        self.agent_infos.reset()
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
        observation, agent_status = self._observed(news, is_last)
        reward = sum(agent_status.reward.tolist()) / len(self._seats)
        info = {AS_GIVEN: self._infos_by_seat(news)} if self.passes_on_infos else {}
        if self._movers:
            return observation, reward, False, False, info
        if not is_last:
            _require_nobody_waits(news)
        if complaint := self._moves.complaint:
            if not is_last:
                raise Refusal(complaint)
            self._notices.add(self._rows[0], complaint)  # It might have paid, had it gone on.
        truncated = bool((agent_status.status & TRUNCATED).any())
        earned = games.returns_in_info(self._game, self._earned, bool(self._usage.get("by_agent")))
        return observation, reward, not truncated, truncated, {**self.agent_infos.means(), **earned, **info}

    def render(self) -> Any:
        return self.env.render()

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._owner_of(name), name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self._owner_of(name), name, value)

    def _owner_of(self, name: str) -> Any:
        """The outermost layer that has this attribute itself. Some wrappers hand on every attribute, and some few."""
        layers = [*build.layers(self.env), getattr(self.env, "unwrapped", self.env)]
        owners = (layer for layer in layers if name in vars(layer) or hasattr(type(layer), name))
        proxies = (layer for layer in layers if hasattr(layer, name))
        return next(itertools.chain(owners, proxies), self.env)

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
        self,
        name: str,
        agents: list[Any],
        own_spaces: tuple[Description, Description],
        first_news: list[News],
    ) -> dict[str, Any]:
        observation, action = own_spaces
        if self._state:
            observation = games.with_state(observation, self._state.space)
        if self._usage["action_mask"] is not False and self._masks.are_given(agents, first_news):
            observation = masks.with_mask(observation, self._masks.readers[agents[0]].form.options)
        names = [str(agent) for agent in agents]
        return {"name": name, "agents": names, "observation_space": observation, "action_space": action}

    def _seats_of(self, agents: Mapping[str, Any]) -> Iterator[tuple[Any, _Seat]]:
        """`agents` has the env's own name for each."""
        wants_masks = self._usage["action_mask"] is not False
        for group in self._game.groups:
            leaves = spaces.leaves(masks.without_mask(group.observation_space))
            is_masked = masks.carries_mask(group.observation_space)
            for place, name in enumerate(group.agents):
                reader = self._masks.readers[agents[name]]
                mask = reader if is_masked else None
                overlooks = wants_masks and not is_masked and reader.form.options > 0
                yield agents[name], _Seat(group.seats.start + place, group, place, leaves, mask, overlooks)

    def _observed(self, news: list[News], is_last: bool) -> tuple[dict[str, np.ndarray], AgentStatus]:
        """The game's observation. A value that does not fit in the very first round is a mistake, not a glitch."""
        try:
            return self._seated(news, is_last)
        except BadValue as problem:
            if self._steps_of_earlier_games + self._steps > len(self._seats):
                raise
            raise Refusal(
                f"In the env's first moves, {problem}. Give each agent one number as its reward, and an "
                "observation that fits observation_space(agent)."
            ) from None

    def _seated(self, news: list[News], is_last: bool) -> tuple[dict[str, np.ndarray], AgentStatus]:
        """The news in each agent's seat. A seat that neither moves nor has just ended shows zeros."""
        leaves = [np.zeros(shape, dtype) for shape, dtype in self._forms]
        agent_status = AgentStatus.within(leaves)
        # A memoryview takes single values several times faster than an array does.
        statuses: Any = agent_status.status.data
        rewards: Any = agent_status.reward.data
        if is_last:
            news = [one._replace(status=TRUNCATED) if one.status in (MOVES, WAITS) else one for one in news]
        state = self._state.after_step(one.status for one in news) if self._state else None
        self._masks.forget()
        self._movers = []
        for agent, observation, reward, status, info in news:
            if agent not in self._seats:
                raise Refusal(f"The agent {agent!r} has joined, but is not among the env's possible_agents.")
            seat = self._seats[agent]
            arrays = leaves[seat.group.observations]
            if status > MOVES or self.agent_infos.rules:
                self._note_info(agent, info, status)
            if status == MOVES:
                if seat.mask:
                    arrays[-1][seat.place] = seat.mask.legal(observation, info, "for its move")
                elif seat.overlooks_masks and masking.mask_in(info) is not None:
                    raise masking.late_mask(str(agent))
                self._write(agent, observation, state, arrays)
                self._movers.append(agent)
                self._last_seen[agent] = arrays
            elif status != WAITS:
                status = self._write_final(agent, observation, state, arrays, status)
            statuses[seat.number] |= status
            rewards[seat.number] += lone_number(reward)
        self._earned += agent_status.reward
        agent_status.earned[:] = self._earned
        return dict(zip(self.observation_space["keys"], leaves)), agent_status

    def _infos_by_seat(self, news: list[News]) -> dict[int, Any]:
        """Of an agent that ends and joins again in one step, the first counts, which answers its move."""
        return {self._seats[one.agent].number: one.info for one in reversed(news)}

    def _note_info(self, agent: Any, info: Any, status: int) -> None:
        """An agent's infos count from after its first move to its end, however often the env repeats that end."""
        has_ended = status in (TERMINATED, TRUNCATED)
        if agent in self._last_seen:
            self.agent_infos.add(agent, info, has_ended)
        elif has_ended and info is not None and agent not in self._gone:
            self.agent_infos.add(agent, info, is_last=True)
        if has_ended:
            self._gone.add(agent)

    def _write_final(self, agent: Any, own: Any, state: Any, arrays: list[np.ndarray], status: int) -> int:
        """Write the observation with which an agent's episode has ended, and return how that end counts."""
        seat = self._seats[agent]
        last_seen = self._last_seen.pop(agent, None)
        if status == TRUNCATED and own is not None:
            self._write(agent, own, state, arrays)
        elif not last_seen:
            return TERMINATED
        elif status == TRUNCATED:  # Its future is estimated from where it last moved.
            for array, earlier in zip(arrays, last_seen):
                array[seat.place] = earlier[seat.place]
        elif not self._write_if_sound(agent, own, state, arrays):
            for array in arrays:
                array[seat.place] = 0
        if seat.mask:
            arrays[-1][seat.place] = True
        return status

    def _write_if_sound(self, agent: Any, own: Any, state: Any, arrays: list[np.ndarray]) -> bool:
        """For a terminated agent. Only a user's loss reads its observation, and many games have none to give."""
        if own is None:
            return False
        try:
            self._write(agent, own, state, arrays, is_terminal=True)
        except (BadValue, Refusal, TypeError):
            return False
        place = self._seats[agent].place
        return all(np.isfinite(array[place]).all() for array in arrays if array.dtype.kind == "f")

    def _write(
        self, agent: Any, own: Any, state: Any, arrays: list[np.ndarray], is_terminal: bool = False
    ) -> None:
        seat = self._seats[agent]
        observation = own
        if self._state:
            observation = {**(own if self._keeps_keys[agent] else {games.OWN: own}), CRITIC: state}
        for leaf, check, array in zip(seat.leaves, self._checks[agent], arrays):
            value = _leaf_of(agent, leaf, observation)
            try:
                if check and (value.dtype != array.dtype or leaf.space["kind"] != "Box"):
                    value = _checked(check, value, array.dtype, self._rows, is_terminal)
                array[seat.place] = value
            except (OverflowError, TypeError, ValueError):
                raise _misfit(agent, leaf, observation) from None


def _leaf_of(agent: Any, leaf: spaces.Leaf, observation: Any) -> np.ndarray:
    try:
        value = np.asarray(spaces.pick(observation, leaf.path))
    except (LookupError, TypeError):
        raise BadValue(f"{leaf.label('observation')} of {agent} is missing") from None
    except ValueError:  # Its parts have different lengths.
        raise _misfit(agent, leaf, observation) from None
    if value.shape != leaf.shape:
        if value.dtype == object:
            raise _misfit(agent, leaf, observation)
        raise BadValue(
            f"{leaf.label('observation')} of {agent} has shape {value.shape}, but its space has shape {leaf.shape}"
        )
    return value


def _misfit(agent: Any, leaf: spaces.Leaf, observation: Any) -> BadValue:
    given = returns.kind_of(spaces.pick(observation, leaf.path))
    return BadValue(
        f"{leaf.label('observation')} of {agent} is {given}, but its space is {spaces.summary(leaf.space)}"
    )


def _checked(
    check: WholeNumberCheck, value: np.ndarray, dtype: np.dtype, rows: list[int], is_terminal: bool
) -> np.ndarray:
    stored = cast(value, dtype)
    check.check(value[None], stored[None], rows, [True] if is_terminal else None)
    return stored


def _require_nobody_waits(news: list[News]) -> None:
    """With nobody to move the game would count as over, though the env says that it is not."""
    waiting = [str(one.agent) for one in news if one.status == WAITS]
    if waiting:
        raise Refusal(
            f"{waiting[0]} is still in env.agents, but no agent was given an observation to act on. "
            "Give one to somebody in every step, or end the episodes of all."
        )
