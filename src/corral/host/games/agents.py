"""A batched simulator that lists `possible_agents`. Each env becomes a game, in which all move at every step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from ...data import games, spaces
from ...data.games import MOVES, TERMINATED, TRUNCATED, AgentStatus, Game
from ...data.refusal import Refusal
from ...data.tensors import to_numpy
from ..batched import curricula, masked
from ..batched.layers import Layer
from ..batched.vector import (
    FINAL_OBSERVATION_KEYS,
    NEXT_STEP,
    SAME_STEP,
    final_observations_in,
    is_one_per_row,
)
from ..envs import build, masking
from ..envs.values import BadValue
from ..infos import info_numbers


def are_declared(env: Any) -> bool:
    """A wrapper that has joined some agents into one leaves their list behind, on a layer with other spaces."""
    own = next(
        (layer for layer in reversed(build.layers(env)) if hasattr(layer, "single_action_space")), None
    )
    return bool(getattr(own, "possible_agents", None) or vars(env).get("possible_agents"))


def _uses_masks(simulator: Any, reader: masking.MaskReader, action_mask: bool | None) -> bool:
    """As any game, it is reset once to show whether it has masks that it does not declare."""
    if reader.is_used(masking.mask_usage(action_mask)["masks"]):
        return True
    if action_mask is False or not reader.form.options:
        return False
    with curricula.held_still(simulator.env):
        return reader.given(*simulator.reset(0, None)) is not None


class Agents(Layer):
    """The simulator's single spaces are one agent's. Its observations, actions and rewards are [envs, agents, ...]."""

    device = None
    """Seats are sorted out on the host, so no tensor leaves this layer."""

    def __init__(self, inner: Any, usage: Mapping[str, Any], name: Callable[[int], str]) -> None:
        """`name` says how a message names the env in a row."""
        if usage["central_critic"]:
            raise Refusal(
                "A batched simulator gives the critic's input as the key 'critic' of each agent's observation. "
                "Leave central_critic out."
            )
        agents = list(inner.find("possible_agents"))
        reader = masked.reader_for(inner, name, agents)
        is_masked = _uses_masks(inner, reader, usage["action_mask"])
        self.masked = masked.Masked(inner, reader) if is_masked else None
        super().__init__(self.masked or inner)
        self._overlooks_masks = not is_masked and reader.form.options > 0 and usage["action_mask"] is None
        own_space, self._action_space = self._inner.spaces()
        self._leaves = spaces.leaves(own_space)
        names = [str(agent) for agent in agents]
        grouped = games.grouped(dict.fromkeys(names, (own_space, self._action_space)), usage["agent_groups"])
        common = {"observation_space": own_space, "action_space": self._action_space}
        self.corral_groups = [{"name": name, "agents": agents, **common} for name, agents in grouped.items()]
        self._game = Game(self.corral_groups)
        self._keys = self._game.observation_space()["keys"]
        self._by_agent = bool(usage.get("by_agent"))
        self.agent_of_seat = np.array([names.index(agent) for agent in self._game.agents])
        self._shape = (inner.rows, len(names))
        self._earned = np.zeros(self._shape)
        self._has_ended = np.zeros(inner.rows, bool)
        self._shown: list[np.ndarray] = []

    def spaces(self) -> tuple[spaces.Description, spaces.Description]:
        return self._game.observation_space(), self._game.action_space()

    def reset(self, seed: int | None, options: Any) -> Any:
        return self._after_reset(np.ones(self._shape[0], bool), *self._inner.reset(seed, options))

    def reset_rows(self, mask: np.ndarray, options: Any) -> Any:
        return self._after_reset(mask, *self._inner.reset_rows(mask, options))

    def step(self, actions: Mapping[str, np.ndarray]) -> Any:
        observation, reward, terminated, truncated, info = self._inner.step(self._as_simulator_takes(actions))
        if self._overlooks_masks and masking.mask_in(info) is not None:
            raise masking.late_mask("The simulator")
        reward = self._by_seat("reward", reward, ()).astype(float)
        terminated, truncated = self._per_env("terminated", terminated), self._per_env("truncated", truncated)
        if self.autoreset == NEXT_STEP:  # Those rows have only been reset.
            reward[self._has_ended] = self._earned[self._has_ended] = 0
        self._earned += reward
        ended = self._has_ended = terminated | truncated
        status = np.select([terminated, truncated], [TERMINATED, TRUNCATED], MOVES)
        returns = self._returns() if ended.any() else {}
        own_info = {key: value for key, value in info.items() if key not in FINAL_OBSERVATION_KEYS}
        before, self._shown = self._shown, self._read(observation)
        if self.autoreset != SAME_STEP or not ended.any():
            joint = self._joint(self._shown, status, reward)
            return joint, reward.mean(axis=1), terminated, truncated, {**own_info, **returns}

        own_info["final_obs"] = self._joint(self._finals(info, ended, before), status, reward)
        given = info_numbers.final_info_of(info)
        own_info["final_info"] = {**(own_info if given is None else given), **returns}
        self._earned[ended] = 0
        joint = self._joint(self._shown, np.full_like(status, MOVES), np.where(ended[:, None], 0, reward))
        return joint, reward.mean(axis=1), terminated, truncated, own_info

    def _after_reset(self, mask: np.ndarray, observation: Any, info: Any) -> Any:
        self._earned[mask] = 0
        self._has_ended = self._has_ended & ~mask
        fresh = self._read(observation)
        if mask.all():
            self._shown = fresh
        for shown, values in zip(self._shown, fresh):
            shown[mask] = values[mask]
        return self._joint(self._shown, np.where(mask, MOVES, 0), np.zeros(self._shape)), info

    def _as_simulator_takes(self, actions: Mapping[str, np.ndarray]) -> Any:
        given = list(actions.values())
        by_leaf = zip(*(given[group.actions] for group in self._game.groups))
        seat_of_agent = np.argsort(self.agent_of_seat)
        return spaces.assemble(
            self._action_space, (np.concatenate(own, 1)[:, seat_of_agent] for own in by_leaf)
        )

    def _read(self, observation: Any) -> list[np.ndarray]:
        return [
            self._by_seat(leaf.label("observation"), spaces.pick(observation, leaf.path), leaf.shape)
            for leaf in self._leaves
        ]

    def _finals(self, info: Mapping, ended: np.ndarray, before: list[np.ndarray]) -> list[np.ndarray]:
        given = final_observations_in(info)
        if given is None:
            self.say(
                "This simulator does not give an episode's final observation, so the one before it stands in."
            )
            return before
        if not is_one_per_row(given):
            return self._read(given)
        for leaf, values in zip(self._leaves, before):
            for row in np.flatnonzero(ended):
                values[row] = to_numpy(spaces.pick(given[row], leaf.path))[self.agent_of_seat]
        return before

    def _joint(
        self, leaves: list[np.ndarray], status: np.ndarray, reward: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The games' observations, from the agents' leaves and each env's `status`."""
        by_group = [leaf[:, group.seats] for group in self._game.groups for leaf in leaves]
        by_seat = np.broadcast_to(status.astype("u1")[:, None], self._shape)
        return dict(zip(self._keys, [*by_group, *AgentStatus(by_seat, reward, self._earned.copy())]))

    def _returns(self) -> dict[str, np.ndarray]:
        return games.returns_in_info(self._game, self._earned, self._by_agent)

    def _by_seat(self, label: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
        """A copy, with the agents in the order of their seats."""
        array, expected = to_numpy(values), (*self._shape, *shape)
        if array.shape != expected:
            raise BadValue(
                f"{label} has shape {array.shape}, but with possible_agents it should have {expected}"
            )
        return array[:, self.agent_of_seat]

    def _per_env(self, label: str, values: Any) -> np.ndarray:
        array = to_numpy(values).astype(bool)
        if array.shape != self._shape[:1]:
            raise Refusal(
                f"{label} has shape {array.shape}. A batched simulator's agents end together, so give one flag for "
                "each env."
            )
        return array
