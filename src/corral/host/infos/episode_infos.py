"""Puts what an episode's infos come to into its last one: for an env, a game and a batched simulator."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Sequence

import numpy as np

from ...data.tensors import is_tensor, to_numpy
from ..batched.layers import Layer
from ..batched.vector import NEXT_STEP
from . import info_numbers
from .info_numbers import AS_GIVEN, Number, beside, filled
from .summaries import Rules, Summary


class EpisodeInfos:
    """Takes the place of one env's `step` and `reset`. A game's `AgentInfos` only need the rules."""

    def __init__(self, env: Any, rules: Rules) -> None:
        if isinstance(agent_infos := vars(env).get("agent_infos"), AgentInfos):
            agent_infos.rules = rules
            return
        self._step = env.step
        self._reset = env.reset
        self._rules = rules
        self._summary = Summary(rules)
        env.step = self.step
        env.reset = self.reset

    def reset(self, **arguments: Any) -> Any:
        self._summary = Summary(self._rules)
        return self._reset(**arguments)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._step(action)
        own = info if isinstance(info, Mapping) else {}
        self._summary.add(info_numbers.of_one(own, self._rules.summary_of))
        if terminated or truncated:
            self._rules.check_patterns()
            info = {**_with_results(own, self._summary.results()), AS_GIVEN: own}
        return observation, reward, terminated, truncated, info


class AgentInfos:
    """A game's info. Each agent's episode is summed up as a lone env's is, and then the agents are averaged."""

    def __init__(self) -> None:
        self.rules: Rules | None = None
        self.reset()

    def reset(self) -> None:
        self._summaries: dict[Any, Summary] = {}
        self._last: dict[Any, dict[str, Number]] = {}

    def add(self, agent: Any, info: Any, is_last: bool) -> None:
        """Take the info that answers one of an agent's moves. `is_last` if its episode has ended with that."""
        if not (self.rules or is_last):
            return
        info = info if isinstance(info, Mapping) else {}
        if self.rules:
            if agent not in self._summaries:
                self._summaries[agent] = Summary(self.rules)
            self._summaries[agent].add(info_numbers.of_one(info, self.rules.summary_of))
        if is_last:
            self._last[agent] = info_numbers.of_one(info)

    def means(self) -> dict[str, float]:
        """For the game's last info."""
        by_agent = dict(self._last)
        for agent, summary in self._summaries.items():
            by_agent[agent] = {**by_agent.get(agent, {}), **summary.results()}
        if self.rules:
            self.rules.check_patterns()
        means = {}
        for name in dict.fromkeys(name for own in by_agent.values() for name in own):
            values, flags = zip(*(own.get(name, (None, False)) for own in by_agent.values()))
            if any(value is not None and not math.isnan(value) for value in values):
                means[name] = _over_agents(Number(np.array(values, float), any(flags)))
        return info_numbers.marked(means)


class BatchEpisodeInfos(Layer):
    """The same for a batched simulator, on its device. A batched game may give a number for each agent.

    With rules, every step's info has the results so far, since the host may end an episode that the simulator does not.
    """

    def __init__(self, inner: Any, rules: Sequence[Sequence[str]]) -> None:
        super().__init__(inner)
        self._has_rules = bool(rules)
        self._rules = Rules(rules, inner.say)
        self._summary = Summary(self._rules)
        agents = sum(len(group["agents"]) for group in getattr(inner, "corral_groups", ()))
        self._shape = (self.rows, agents) if agents else (self.rows,)
        self._is_step: Any = None
        """By row, whether the next step is more than a reset. None before the first."""

    def reset(self, seed: int | None, options: Any) -> Any:
        self._summary = Summary(self._rules)
        self._is_step = None
        return self._inner.reset(seed, options)

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        if self._is_step is not None:
            rows = self._by_row(beside(self._is_step, mask))
            self._summary.forget(rows)
            self._is_step = self._is_step | rows
        return self._inner.reset_rows(mask, options)

    def step(self, actions: Any) -> Any:
        observation, reward, terminated, truncated, info = self._inner.step(actions)
        ended = (terminated != 0) | (truncated != 0)
        ended = self._by_row(ended if is_tensor(ended) else to_numpy(ended))
        results = self._summed_up(info, ended) if self._has_rules else {}
        if len(self._shape) > 1:
            results = self._of_games(info, ended, results) if ended.any() else {}
        if results:
            final_info = info_numbers.final_info_of(info)
            info = {**_with_results(info, results), AS_GIVEN: info}
            if final_info is not None:
                info["final_info"] = _with_results(final_info, results)
        return observation, reward, terminated, truncated, info

    def _summed_up(self, info: Mapping, ended: Any) -> dict[str, Number]:
        everyone = ended | ~ended
        numbers = info_numbers.of_step(info, ended, self._shape, self._rules.summary_of)
        self._summary.add(numbers, everyone if self._is_step is None else self._is_step)
        if not self._rules.has_checked and ended.any():
            self._rules.check_patterns()
        results = self._summary.results(filled(ended, 0.0))
        self._summary.forget(ended)
        self._is_step = ~ended if self._inner.autoreset == NEXT_STEP else everyone
        return results

    def _of_games(self, info: Mapping, ended: Any, results: Mapping[str, Number]) -> dict[str, Number]:
        numbers = {**info_numbers.of_step(info, ended, self._shape), **results}
        return {name: _over_agents(number) for name, number in numbers.items() if number.value is not None}

    def _by_row(self, mask: Any) -> Any:
        return mask.reshape(self.rows, *[1] * (len(self._shape) - 1))


def _over_agents(number: Number) -> Number:
    """The mean over the last axis. A flag is false for an agent that lacks it, and other numbers leave it out."""
    is_known = ~np.isnan(number.value)
    count = number.value.shape[-1] if number.is_flag else is_known.sum(axis=-1)
    with np.errstate(invalid="ignore"):
        return Number(np.where(is_known, number.value, 0).sum(axis=-1) / count, number.is_flag)


def _with_results(info: Mapping, results: Mapping[str, Number]) -> dict[str, Any]:
    """The results take the place of the step's own values, and of Gymnasium's masks for those."""
    replaced = {*results, *(f"_{name}" for name in results)}
    info = info_numbers.with_tables_spread(info)
    kept = {key: value for key, value in info.items() if info_numbers.name_of(key) not in replaced}
    return {**kept, **info_numbers.marked(results)}
