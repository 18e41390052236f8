"""Plays random actions through a host as training would, and measures what the env does, for the doctor."""

from __future__ import annotations

import os
import sys
import time
import zlib
from typing import Any

import numpy as np

from ..data import games, masks, steps
from ..data.spaces import UNBOUNDED, leaves, pick
from .envs import generators
from .envs.values import random_values

_REPEATED_STEPS = 50
_STEPS = 2000
_STEPS_TO_FIND_AN_END = 5000
_REPEAT_BUDGET_S = 0.5
_PLAY_BUDGET_S = 2.0


class RowDriver:
    """Drives the first row of an attached host, single or batched, and keeps what it shows."""

    def __init__(self, host: Any) -> None:
        self._host = host
        self._arrays = host.arrays
        self._actions = steps.named_leaves("action", host.description["action_space"])
        self._observed = [name for name in self._arrays if name.startswith("obs.")]
        self._is_masked = masks.carries_mask(host.description["observation_space"])
        self._mask_form = masks.MaskForm(host.description["action_space"])
        self._random = np.random.default_rng(0)
        self.notices: list[str] = []
        self._rewards: list[float] = []
        self._episodes = 0
        self._lowest: dict[str, np.ndarray] = {}
        self._highest: dict[str, np.ndarray] = {}

    def reset(self) -> None:
        """Start the same episode as before, and the same actions, if the env follows its seed."""
        self._random = np.random.default_rng(0)
        self._arrays["command"][:] = steps.RESET
        self._take(self._host.step(None, [{"seed": 0}]))

    def step(self) -> None:
        arrays = self._arrays
        carried = self._write_actions()
        arrays["command"][:] = steps.STEP
        self._take(self._host.step(carried))
        self._rewards.append(self._reward())
        if arrays["valid"][0] and (arrays["terminated"][0] or arrays["truncated"][0]):
            self._episodes += 1
            self._note_range("final_")

    def observations(self) -> list[np.ndarray]:
        return [own for values in self._shown("").values() for own in values]

    def measure(self) -> dict[str, Any]:
        """Play one episode's start twice, and then on. Returns plain data, which the doctor judges."""
        first = self._play_from_seed(_REPEATED_STEPS, _REPEAT_BUDGET_S)
        printed_before = _printed_bytes()
        second = self._play_from_seed(len(first) - 1, float("inf"))
        printed = _printed_bytes() - printed_before
        deadline = time.monotonic() + _PLAY_BUDGET_S
        while len(self._rewards) < self._wanted_steps() and time.monotonic() < deadline:
            self.step()
        drawn = generators.fingerprints()
        return {
            "notices": list(dict.fromkeys(self.notices)),
            "repeats": first == second,
            "generators": self._generators_used(drawn),
            "printed_bytes_per_step": printed / len(second),
            "rewards": self._rewards,
            "episodes": self._episodes,
            "lowest": self._lowest,
            "highest": self._highest,
            "env_class": self._host.notices.env_names[0],
        }

    def _write_actions(self) -> dict[str, list]:
        """Write random legal actions. Returns the leaves that have no fixed size."""
        arrays = self._arrays
        carried = {}
        legal_choices = self._legal_choices()
        for name, leaf in self._actions.items():
            if leaf.path in legal_choices:
                arrays[name][:1] = legal_choices[leaf.path]
            elif name in arrays:
                arrays[name][0] = random_values(leaf, self._random, 1)[0]
            else:
                space = self._host.envs[0].action_space
                space.seed(int(self._random.integers(1 << 31)))
                carried[name] = [pick(space.sample(), leaf.path)]
        return carried

    def _reward(self) -> float:
        return float(self._arrays["reward"][0])

    def _shown(self, prefix: str) -> dict[str, np.ndarray]:
        """By name, [observations, *shape] each leaf of what a policy may be shown now."""
        return {name: self._arrays[prefix + name][:1] for name in self._observed}

    def _legal_choices(self) -> dict[tuple, np.ndarray]:
        """Random ones, by their paths in the action. There are none without a mask."""
        if not self._is_masked:
            return {}
        legal = self._arrays[self._observed[-1]][:1]
        return self._mask_form.best(legal + self._random.random(legal.shape))

    def _generators_used(self, drawn: dict[str, Any]) -> list[str]:
        """Those that have moved on from where the host's seed had put them."""
        generators.Generators().seed(generators.EPISODES, 0)
        return [name for name, seeded in generators.fingerprints().items() if drawn[name] != seeded]

    def _wanted_steps(self) -> int:
        return _STEPS if self._episodes or self._host.description["time_limit"] else _STEPS_TO_FIND_AN_END

    def _play_from_seed(self, count: int, budget_s: float) -> list[int]:
        """A checksum of the reset, and of each step."""
        self.reset()
        deadline = time.monotonic() + budget_s
        checksums = [self._checksum()]
        while len(checksums) <= count and time.monotonic() < deadline:
            self.step()
            checksums.append(self._checksum())
        return checksums

    def _checksum(self) -> int:
        names = (*self._observed, "reward", "terminated")
        return zlib.crc32(b"".join(self._arrays[name].tobytes() for name in names))

    def _take(self, reply: dict | None) -> None:
        self.notices += (reply or {}).get("notices", [])
        self._note_range("")

    def _note_range(self, prefix: str) -> None:
        for name, values in self._shown(prefix).items():
            if len(values):
                lowest = values.min(axis=0, keepdims=True)
                highest = values.max(axis=0, keepdims=True)
                self._lowest[name] = np.minimum(self._lowest.get(name, lowest), lowest)
                self._highest[name] = np.maximum(self._highest.get(name, highest), highest)


class GamePlayer(RowDriver):
    """Plays every seat of a game, and measures each group's observations as a lone agent's."""

    def __init__(self, host: Any) -> None:
        super().__init__(host)
        self._groups = games.Game(host.description["game"]).groups

    def _write_actions(self) -> dict[str, list]:
        for group in self._groups:
            legal_choices = {}
            if masks.carries_mask(group.observation_space):
                legal = self._arrays[self._observed[group.observations][-1]][0]
                legal_choices = masks.MaskForm(group.action_space).best(
                    legal + self._random.random(legal.shape)
                )
            for name, leaf in zip(list(self._actions)[group.actions], leaves(group.action_space)):
                if leaf.path in legal_choices:
                    self._arrays[name][0] = legal_choices[leaf.path]
                else:
                    self._arrays[name][0] = random_values(leaf, self._random, len(group.agents))
        return {}

    def _reward(self) -> float:
        """The agents' largest, since their mean is 0 wherever one wins what another loses."""
        has_ended = self._arrays["terminated"][0] or self._arrays["truncated"][0]
        return max(self._agent_status("final_" if has_ended else "").reward.tolist(), key=abs)

    def _shown(self, prefix: str) -> dict[str, np.ndarray]:
        is_shown = (self._agent_status(prefix).status & (games.MOVES | games.TRUNCATED)).astype(bool)
        return {
            name: self._arrays[prefix + name][0, is_shown[group.seats]]
            for group in self._groups
            for name in self._observed[group.observations]
        }

    def _agent_status(self, prefix: str) -> games.AgentStatus:
        return games.AgentStatus.within([self._arrays[prefix + name][0] for name in self._observed])


def bounded(bound: np.ndarray) -> np.ndarray:
    """Which bounds are meant as such. A huge number stands for "none"."""
    return np.abs(bound.astype(float)) < UNBOUNDED


def _printed_bytes() -> int:
    """How much this worker has printed. All its output goes to one file."""
    sys.stdout.flush()
    return os.fstat(1).st_size
