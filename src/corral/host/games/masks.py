"""Gives each agent of a PettingZoo game a reader of its own masks."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Sequence

import numpy as np

from ...data.masks import KEY, BadMask, has_mask_key
from ...data.refusal import Refusal
from ...data.spaces import Description
from ..envs import masking
from ..envs.masking import MaskReader, Member, mask_in
from .moves import News


class GameMasks:
    def __init__(self, env: Any, own_spaces: Mapping[Any, tuple[Description, Description]]) -> None:
        """`own_spaces` has each agent's observation space and action space."""
        self._env = env
        self._own_spaces = own_spaces
        self._answers: dict[str, Any] = {}
        """What the game's members have given since its last step. One answer may hold all the agents' masks."""
        self.readers = {agent: self._reader_for(agent) for agent in own_spaces}

    def forget(self) -> None:
        """The game has moved on."""
        self._answers.clear()

    def are_given(self, agents: Sequence[Any], first_news: Sequence[News]) -> bool:
        """Whether a group of agents has masks, to judge by a reset."""
        observation_space, _ = self._own_spaces[agents[0]]
        reader = self.readers[agents[0]]
        if not reader.form.options:
            return False
        if has_mask_key(observation_space):
            return True
        own_news = [one for one in first_news if one.agent in agents]
        if not own_news:  # A group that has no first move is taken to be like those that have.
            return any(map(self._shows_mask_beside, first_news)) or reader.given(None, None) is not None
        if any(map(self._shows_mask_beside, own_news)):
            return True
        if any(mask_in(one.observation) is not None for one in own_news):
            raise Refusal(
                f"The observation of {agents[0]} holds an {KEY!r}, but its space, a {observation_space['kind']}, has "
                "no such key. Let observation_space(agent) return a Dict space with all the observation's keys."
            )
        return False

    def _shows_mask_beside(self, news: News) -> bool:
        """Whether the agent has a mask anywhere but in its observation."""
        if mask_in(news.info) is not None:
            return True
        return news.agent in self.readers and self.readers[news.agent].given(None, None) is not None

    def _reader_for(self, agent: Any) -> MaskReader:
        def members() -> list[Member]:
            found = masking.members_of(self._env, is_game=True)
            return [Member(one.name, functools.partial(self._mask_of, agent, one)) for one in found]

        return MaskReader(self._own_spaces[agent], members, lambda _: str(agent))

    def _mask_of(self, agent: Any, member: Member) -> Any:
        """A member that is not told the agent gives a dict by agent, a row for each, or the mask of whoever moves."""
        if member.takes_agent:
            return member.get(agent)
        if member.name not in self._answers:
            self._answers[member.name] = member.get()
        given = self._answers[member.name]
        if isinstance(given, Mapping):
            is_by_part = bool(given) and self._own_spaces.keys().isdisjoint(given)
            return given if is_by_part else self._entry_of(agent, given)
        if given is None or not len(given) or np.isscalar(given[0]) or self._fits(agent, given):
            return given
        for listed in (self._own_spaces, self._env.agents):
            if len(listed) == len(given):
                return given[list(listed).index(agent)]
        return given

    def _entry_of(self, agent: Any, by_agent: Mapping) -> Any:
        """A wrapper may keep an agent moving that the game itself no longer lists. It may then do anything."""
        reader = self.readers[agent]
        return reader.read(None) if reader.source and agent not in by_agent else by_agent.get(agent)

    def _fits(self, agent: Any, given: Any) -> bool:
        try:
            self.readers[agent].form.read(given)
        except BadMask:
            return False
        return True
