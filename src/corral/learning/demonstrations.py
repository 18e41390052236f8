"""Demonstrations beside replay (Ball et al. 2023): a fixed share of every batch is drawn from a dataset."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corral.data.shared import Arrays
from corral.data.steps import INFO
from corral.data.tensors import library_of, like, to_numpy
from corral.devices.memory_account import MemoryAccount, Need, Use
from corral.errors import ConfigError
from corral.learning.datasets import Dataset, Episode
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment
from corral.learning.goals import Goals
from corral.learning.hindsight import Judge
from corral.learning.off_policy import FromReplay
from corral.learning.replay import TABLE, Extent, Outcomes, Places, Replay, Tables, slot_bytes
from corral.learning.requests import Requests
from corral.learning.returns import horizon
from corral.policy import noise
from corral.terminal import printable

_JUDGED_STEPS = 1000
_MOST_MISJUDGED = 0.02
"""The share of steps whose rewards may differ from the env's, as they do where a rounded goal is just on its edge."""


class FromReplayAndDemonstrations(FromReplay):
    """Draws the end of each batch from the run's dataset."""

    _sources = 2
    _skips_met_goals = True  # Demonstrations fill the batches with successes already.

    def open_dataset(self, account: MemoryAccount) -> None:
        """Before the first fragment: read it, if the `account` has room."""
        dataset = Dataset(str(self.config.demonstrations), self.policy)
        self._demonstrations = Demonstrations(dataset, self.engine, self._goals)
        account.reserve([self._demonstrations.need(self._tables(self.feature_dtype.str).slot_bytes)])
        self._read_dataset()
        self._demonstration_keys = self.engine.noise_keys(self.keys(noise.Stream.DEMONSTRATIONS))
        demonstrated = round(self.config.demonstration_share * self.batch)
        self._replayed = self.batch - min(max(demonstrated, 1), self.batch - 1)
        """How many samples of a batch are the member's own."""

    def serve_requests(self, account: MemoryAccount) -> None:
        super().serve_requests(account)
        if layout := self.requests.layout():
            account.reserve([self._demonstrations.need(slot_bytes(layout))])
            self._read_dataset()

    def _read_dataset(self) -> None:
        def observed(observations: Sequence[Any]) -> dict[str, Any]:
            return self._observed_tables(self.features.encode(observations, self.feature_dtype), observations)

        self._demonstrations.fill(self._tables(self.feature_dtype.str), observed, self.requests)
        self._demonstrations.dataset.add_checksum(self.state)

    def _draw(self, words: Any, updates: range, extent: Extent, gamma: Any) -> dict[str, Any]:
        own = super()._draw(words[..., : self._replayed], updates, extent, gamma)
        rest = slice(self._replayed, None)
        places = self._demonstrations.choose(words[..., rest])
        shown = self._gather(self._demonstrations.replay, places, updates, rest, gamma)
        library = library_of(own["outcomes"])
        if self._feature_scales:  # Each member has an origin of its own.
            for name in ("features", "next_features"):
                shown[name] = self._feature_scales.for_replay(shown[name], np.arange(self.members))
        if self.priorities:
            shown["weight"] = library.ones_like(Outcomes.of(shown["outcomes"]).valid)
        return {name: library.concatenate([table, shown[name]], axis=2) for name, table in own.items()}

    def _as_learned_from(self, features: Any, notes: Arrays, fragment: Fragment) -> Any:
        """With as many demonstrated steps, whose rewards are observed too.

        So the statistics are of what the batches hold, whatever the size of the dataset.
        """
        own, demonstrations = super()._as_learned_from(features, notes, fragment), self._demonstrations
        shape = fragment.reward.shape
        steps = shape[1] * shape[2]
        words = noise.bits(self._demonstration_keys, fragment.version * steps, steps).reshape(shape)
        drawn = demonstrations.draw(words, ("features", "outcomes", *(["reached"] if self.hindsight else [])))
        shown = drawn["features"]
        if self.hindsight:
            demonstrations.require_rewards_of(self.hindsight.judge)
            shown = self.hindsight.as_learned_from(shown, {"reached": to_numpy(drawn["reached"])})
        if self.normalises_returns:
            self._returns.make_room_for(demonstrations.largest_return(self._setting("gamma")))
        if self._reward_sizes:
            self._reward_sizes.observe(to_numpy(Outcomes.of(drawn["outcomes"]).reward))
        return library_of(own).concatenate([own, like(own, shown)], axis=2)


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
