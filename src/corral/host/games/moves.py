"""PettingZoo's two interfaces behind one: give the movers' actions, and hear what each agent has been told."""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable, NamedTuple

import numpy as np

from ...data.games import MOVES, TERMINATED, TRUNCATED, WAITS
from ...data.refusal import Refusal
from ..envs import build
from .mistakes import (
    LostRewards,
    refuse_active_agent,
    refuse_bookkeeping,
    refuse_parallel_result,
    suspect_lingering,
)

_ALL = "__all__"
"""Under this key of `terminations` or `truncations`, RLlib's games end every agent's episode."""
_PARALLEL = "pettingzoo.utils.env.ParallelEnv"
_TURN_BASED = "pettingzoo.utils.env.AECEnv"
_TURNS_AS_PARALLEL = "pettingzoo.utils.conversions.turn_based_aec_to_parallel_wrapper"
_AS_TURN_BASED = "pettingzoo.utils.conversions.parallel_to_aec_wrapper"
_AS_PARALLEL = "pettingzoo.utils.conversions.aec_to_parallel_wrapper"
_ASSERTING_WRAPPERS = {
    "pettingzoo.utils.wrappers.assert_out_of_bounds.AssertOutOfBoundsWrapper",
    "pettingzoo.utils.wrappers.order_enforcing.OrderEnforcingWrapper",
}
"""These only raise, on mistakes that Corral does not make."""
_PASSING_WRAPPERS = _ASSERTING_WRAPPERS | {
    "pettingzoo.utils.wrappers.clip_out_of_bounds.ClipOutOfBoundsWrapper",
    "pettingzoo.utils.wrappers.terminate_illegal.TerminateIllegalWrapper",
}
"""These keep no rewards, flags or turns of their own."""


class News(NamedTuple):
    """What the env has told one agent."""

    agent: Any
    observation: Any
    reward: float
    status: int
    info: Any


def streamlined(env: Any) -> Any:
    """The same game, without what PettingZoo's outermost wrappers do to no purpose here."""
    if _class_of(env) == _AS_PARALLEL:
        inner = env.aec_env = _inside(env.aec_env, _ASSERTING_WRAPPERS)
        # That wrapper calls last() before each agent's move and drops the result, so all is observed twice.
        if getattr(inner.last, "__module__", None) == "pettingzoo.utils.env":
            inner.last = functools.partial(inner.last, observe=False)
    return _inside(env, _ASSERTING_WRAPPERS)


def moves_of(env: Any) -> Simultaneous | InTurns:
    """An env that inherits from neither of PettingZoo's classes is known by its methods."""
    has_turns = all(callable(getattr(env, name, None)) for name in ("last", "observe"))
    is_turn_based = _is_a(env, _TURN_BASED) or (has_turns and not _is_a(env, _PARALLEL))
    return InTurns(env) if is_turn_based else Simultaneous(env)


class Simultaneous:
    """The moves of a `ParallelEnv`. An agent that is in the game and is given no observation waits."""

    complaint = None
    """As `InTurns` has it. Here rewards are returned, so none can be lost."""
    at_truncation: Callable[[], None] | None = None
    """As `InTurns` has it. Here the env retires its agents itself, so it is never called."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._latest: list[News] = []
        self._turns = _layer_of(env, _TURNS_AS_PARALLEL)
        """That wrapper shows every agent an observation, but plays only the selected one's action."""
        self._has_stepped = False

    def reset(self, **arguments: Any) -> list[News]:
        result = self._env.reset(**arguments)
        try:
            observations, infos = result
            return self._news(observations, {}, {}, {}, infos, before=[])
        except Exception:
            refuse_parallel_result(self._env, "reset", result)
            raise

    def step(self, actions: dict[Any, Any], is_last: bool) -> list[News]:
        """Every agent gets news in every step. After one that `is_last`, none gets another turn."""
        before = list(self._env.agents)
        try:
            result = self._env.step(actions)
        except Exception as error:
            done = [one.agent for one in self._latest if one.status in (TERMINATED, TRUNCATED)]
            suspect_lingering(error, [agent for agent in done if agent in before])
            raise
        try:
            observations, rewards, terminations, truncations, infos = result
            news = self._news(observations, rewards, terminations, truncations, infos, before, is_last)
        except Exception:
            refuse_parallel_result(self._env, "step", result)
            raise
        if not self._has_stepped:
            self._has_stepped = True
            refuse_active_agent({one.agent: one.info for one in news if one.status == MOVES})
        return news

    def _news(
        self,
        observations: dict,
        rewards: dict,
        terminations: dict,
        truncations: dict,
        infos: dict,
        before: list,
        is_last: bool = False,
    ) -> list[News]:
        present = dict.fromkeys(self._env.agents)
        of_all = _ending(terminations.get(_ALL), truncations.get(_ALL))
        selected = None if self._turns is None else self._turns.aec_env.agent_selection
        news = []
        for agent in dict.fromkeys([*before, *present, *rewards]):
            observation, info = observations.get(agent), infos.get(agent)
            status = _ending(terminations.get(agent), truncations.get(agent)) or of_all
            if not status and agent not in present:
                status = TERMINATED
            if not status and selected in (None, agent):
                status = WAITS if observation is None else MOVES
            elif not (status or is_last):
                info = None  # It is repeated until the agent's turn.
            news.append(News(agent, observation, rewards.get(agent, 0), status, info))
        self._latest = news
        return news


class InTurns:
    """The moves of an `AECEnv`. An agent is told what it has earned when its next turn comes."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._ledger = _inside(env, _PASSING_WRAPPERS)
        """The layer that is asked who has earned what. Each wrapper on the way would slow that down."""
        self._lost_rewards = LostRewards(self._ledger)
        self._converted = _layer_of(env, _AS_TURN_BASED)
        """That wrapper keeps what an agent has been paid until the round is over."""
        self.at_truncation: Callable[[], None] | None = None
        """Called after a move that has truncated an agent, before any is retired."""

    @property
    def complaint(self) -> str | None:
        """At a game's end: what to tell the user, if the env had rewards and has never paid any."""
        return self._lost_rewards.complaint

    def reset(self, **arguments: Any) -> list[News]:
        self._lost_rewards.complaint = None
        try:
            self._env.reset(**arguments)
            return self._until_next_move(before=[])
        except Exception as error:
            refuse_bookkeeping(self._ledger, error)
            raise

    def step(self, actions: dict[Any, Any], is_last: bool) -> list[News]:
        """If the step `is_last`, the waiting agents get no further turn, so they are told now."""
        before = list(self._ledger.agents)
        lost = self._lost_rewards
        try:
            if self._converted is not None:
                self._converted._cumulative_rewards[self._converted.agent_selection] = 0
            self._env.step(*actions.values())
            if self.at_truncation and any(self._ledger.truncations.values()):
                self.at_truncation()
            if lost.is_watching:
                lost.note_move()
            news = self._until_next_move(before)
        except Exception as error:
            refuse_bookkeeping(self._ledger, error)
            raise
        if lost.is_watching:
            lost.note_paid(one.reward for one in news)
        if is_last:
            told = {one.agent for one in news}
            news = [_detached(one) for one in news]
            news += [_detached(self._news(one, TRUNCATED)) for one in self._ledger.agents if one not in told]
        return news

    def _until_next_move(self, before: list) -> list[News]:
        """Retire the agents that are done, until one is to move or none is left. `before` were in the game."""
        ledger = self._ledger
        if of_all := _ending(ledger.terminations.get(_ALL), ledger.truncations.get(_ALL)):
            return [
                _detached(self._news(agent, of_all)) for agent in dict.fromkeys([*before, *ledger.agents])
            ]
        news = self._of_leavers(before)
        retired = set()
        while ledger.agents:
            selected = self._selected()
            if selected.status == MOVES:
                return [*news, selected]
            if selected.agent in retired:
                raise Refusal(
                    f"{selected.agent} is done, and is still selected after its step(None). "
                    "Call self._was_dead_step(action) in step(), as PettingZoo asks."
                )
            retired.add(selected.agent)
            news.append(_detached(selected))
            others = [agent for agent in ledger.agents if agent != selected.agent]
            ledger.step(None)
            news += self._of_leavers(others)
        return news

    def _of_leavers(self, before: list) -> list[News]:
        """For the agents that the env has just dropped, without the last turn in which they would have been told."""
        present = self._ledger.agents
        if present == before:
            return []
        return [_detached(self._news(agent, TERMINATED)) for agent in before if agent not in present]

    def _selected(self) -> News:
        agent = self._ledger.agent_selection
        if self._ledger is not self._env:
            return self._news(agent, MOVES)
        observation, reward, terminated, truncated, info = self._env.last()  # It may be the user's own.
        return News(agent, observation, reward, _ending(terminated, truncated) or MOVES, info)

    def _news(self, agent: Any, without_flag: int) -> News:
        ledger = self._ledger
        status = _ending(ledger.terminations.get(agent), ledger.truncations.get(agent)) or without_flag
        observation = self._final_observation(agent) if status == TERMINATED else self._env.observe(agent)
        reward = ledger._cumulative_rewards.get(agent, 0)
        return News(agent, observation, reward, status, ledger.infos.get(agent))

    def _final_observation(self, agent: Any) -> Any:
        """None if the env has none for an agent that has terminated."""
        try:
            return self._env.observe(agent)
        except Exception:
            return None


def _detached(news: News) -> News:
    """With an observation of its own, since the env may fill the same array for the next agent."""
    return news._replace(observation=_copied(news.observation))


def _copied(value: Any) -> Any:
    """As `copy.deepcopy`, and several times quicker for arrays and dicts of them."""
    if type(value) is dict:
        return {key: _copied(part) for key, part in value.items()}
    return value.copy() if type(value) is np.ndarray else copy.deepcopy(value)


def _ending(terminated: Any, truncated: Any) -> int:
    if terminated:
        return TERMINATED
    return TRUNCATED if truncated else 0


def _inside(env: Any, wrappers: set[str]) -> Any:
    """The first layer that is none of these wrappers, or to which somebody has added an attribute."""
    while _class_of(env) in wrappers and all(name == "env" or name.startswith("_") for name in vars(env)):
        env = env.env
    return env


def _layer_of(env: Any, class_name: str) -> Any:
    """The outermost layer of this class, or None."""
    return next((layer for layer in build.layers(env) if _is_a(layer, class_name)), None)


def _is_a(env: Any, class_name: str) -> bool:
    return any(f"{base.__module__}.{base.__name__}" == class_name for base in type(env).__mro__)


def _class_of(env: Any) -> str:
    return f"{type(env).__module__}.{type(env).__name__}"
