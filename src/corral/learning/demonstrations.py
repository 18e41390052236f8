"""Demonstrations beside replay (Ball et al. 2023): a fixed share of every batch is drawn from a dataset."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corral.data.shared import Arrays
from corral.data.steps import INFO
from corral.devices.memory_account import Need, Use
from corral.errors import ConfigError
from corral.learning.datasets import Dataset, Episode
from corral.learning.engines import Engine
from corral.learning.goals import Goals
from corral.learning.hindsight import Judge
from corral.learning.replay import TABLE, Outcomes, Places, Replay, Tables
from corral.learning.requests import Requests
from corral.learning.returns import horizon
from corral.policy import noise
from corral.terminal import printable

_JUDGED_STEPS = 1000
_MOST_MISJUDGED = 0.02
"""The share of steps whose rewards may differ from the env's, as they do where a rounded goal is just on its edge."""


class Demonstrations:
    """A dataset's steps, in a replay of one ring that is filled once. All members draw from it."""

    replay: Replay

    def __init__(self, dataset: Dataset, engine: Engine, goals: Goals | None) -> None:
        self.dataset = dataset
        self._engine = engine
        self._goals = goals
        self._slots = dataset.steps + dataset.episodes
        """Each episode's final observation takes one too."""

    def need(self, slot_bytes: int) -> Need:
        purpose = f"The {self.dataset.steps:,} steps of the demonstrations"
        return Need(purpose, Use.DEMONSTRATIONS, self._slots * slot_bytes, self.dataset.fix)

    def fill(self, tables: Tables, observed: Callable[[Sequence[Any]], Arrays], requests: Requests) -> None:
        """Read the dataset. `observed` makes the tables of some observations."""
        self.replay = Replay(self._engine, (1, 1), self._slots, 0, tables)
        self.replay.add_tables(requests.layout())
        self._unjudged: list[tuple[np.ndarray, ...]] = []
        """The reached goals, desired goals and rewards of the first episodes."""
        step_slots, sizes, first = [], [], 0
        for number, episode in enumerate(self.dataset.read(requests.info_keys), 1):
            last = first + len(episode.reward)
            of_steps = self._step_tables(episode, number, requests)
            rows = observed(episode.observations) | {name: _padded(one) for name, one in of_steps.items()}
            span = {"first": np.array([[first]]), "last": np.array([[last]])}
            self.replay.load(span | {TABLE + name: table for name, table in rows.items()})
            step_slots.append(np.arange(first, last))
            size = np.abs(episode.reward, dtype=float)
            sizes.append((size.sum(), size.max(), size.mean() * episode.truncated[-1]))
            if self._goals and first < _JUDGED_STEPS:
                reached, desired = self._goals.among(episode.observations)
                self._unjudged.append((reached[1:], desired[:-1], episode.reward))
            first = last + 1
        self._step_slots = self._engine.upload(np.concatenate(step_slots))
        self._largest_sum, self._largest_reward, self._largest_rate = np.max(sizes, axis=0)

    def choose(self, words: Any) -> Places:
        """The steps that random words choose, each as likely as the next."""
        steps = noise.halves(words)[1] * len(self._step_slots) >> 32
        slots = self._engine.take(self._step_slots, self._engine.upload(steps))
        return Places(slots * 0, slots)

    def draw(self, words: Any, names: Sequence[str]) -> dict[str, Any]:
        """Some tables of the steps that the words choose, on the engine's device."""
        slots = self.choose(words).slots
        return {name: self._engine.take(self.replay.tables[name], slots) for name in names}

    def largest_return(self, gamma: np.ndarray) -> np.ndarray:
        """[P] a bound on the size of their returns. An episode that was cut off goes on as it began."""
        within = np.minimum(self._largest_sum, self._largest_reward * horizon(gamma))
        return np.maximum(within, self._largest_rate * horizon(gamma))

    def require_rewards_of(self, judge: Judge) -> None:
        """With hindsight, once: refuse rewards that the env would not give, since batches mix the two."""
        if not self._unjudged:
            return
        reached, desired, rewards = map(np.concatenate, zip(*self._unjudged, strict=True))
        self._unjudged = []
        due = judge(np.zeros(len(rewards), np.int64), reached, desired).reward
        differs = ~np.isclose(rewards, due, rtol=1e-3, atol=1e-3)
        if differs.mean() > _MOST_MISJUDGED:
            message = (
                f"The dataset {self.dataset.folder} does not fit the env. It pays {rewards[differs][0]:g} for a step "
                f"for which the env's compute_reward gives {due[differs][0]:g}, and {differs.mean():.0%} of its "
                "steps differ so. Use the env that it was recorded with, or convert its rewards."
            )
            raise ConfigError(printable(message))

    def _step_tables(self, episode: Episode, number: int, requests: Requests) -> Arrays:
        """[T, ...] all that replay keeps of the steps, beside their observations."""
        outcomes = Outcomes(episode.reward, ~episode.terminated, np.ones_like(episode.reward))
        tables = {"actions": episode.samples, "outcomes": np.stack(outcomes, axis=-1, dtype=np.float32)}
        tables |= {INFO + key: numbers for key, numbers in episode.infos.items()}
        if requests.raw_observation:
            leaves = zip(requests.observed_layout().items(), episode.observations, strict=False)
            tables |= {name: leaf[:-1].astype(dtype) for (name, (_, dtype)), leaf in leaves}
        if self._goals:
            reached, _ = self._goals.among(episode.observations)
            tables |= {"reached": reached[1:], "episode": np.full(len(episode.reward), number, np.int32)}
        return tables


def _padded(table: np.ndarray) -> np.ndarray:
    """With a row of zeros, for the slot of a final observation."""
    return np.concatenate([table, np.zeros_like(table[:1])])
