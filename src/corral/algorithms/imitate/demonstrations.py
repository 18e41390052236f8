"""Demonstrations as fragments: each env gets a place in the dataset, from which it reads on."""

import dataclasses
import math
from typing import Any

import numpy as np

from corral.algorithms.imitate.playback import playback_of
from corral.data.tensors import to_numpy
from corral.devices.memory_account import MemoryAccount, Need, Use
from corral.learning.datasets import Dataset
from corral.learning.fragment import Fragment
from corral.learning.learner import Learner
from corral.learning.shards import PER_ENV
from corral.policy import noise
from corral.policy.acting import Weights

_MEMORY = f"{PER_ENV}demonstration_memory"
_OUTCOMES = ("reward", "terminated", "truncated")
_GOLDEN_SHARE = 0.618034
"""Jumps by this share of a dataset spread evenly over it."""


class Demonstrator:
    """Gives lessons as a `Teacher` does, from a dataset.

    All episodes lie one after another on the engine's device, and after the last comes the first.
    """

    def __init__(self, name: str, learner: Learner, account: MemoryAccount) -> None:
        spec, config = learner.policy, learner.config
        engine = self._engine = learner.engine
        dataset = Dataset(name, spec, needs_privileged=False)
        account.reserve([_need(dataset, learner)])
        episodes = list(dataset.read(learner.info_keys))
        dataset.add_checksum(learner.state)

        by_leaf = zip(*(one.observations for one in episodes), strict=True)
        self._leaves = [engine.upload(np.concatenate(leaf)) for leaf in by_leaf]
        self._samples = engine.upload(np.concatenate([one.samples for one in episodes]))
        self._outcomes = {key: np.concatenate([getattr(one, key) for one in episodes]) for key in _OUTCOMES}
        self._infos = {key: np.concatenate([one.infos[key] for one in episodes]) for key in learner.info_keys}
        lengths = [len(one.reward) for one in episodes]
        steps = sum(lengths)
        self._rows = np.arange(steps) + np.repeat(np.arange(len(episodes)), lengths)
        """Where each step's observation is in the leaves, which also hold each episode's last."""
        privileged = [position for position, reading in enumerate(spec.readings) if reading.privileged]
        self._lacking = [] if dataset.has_privileged else privileged

        keys = noise.stream_keys(config.seed, noise.Stream.BATCHES, config.population, config.envs_per_member)
        self._starts = (keys >> np.uint64(1)).astype(int)[learner.shard.members, learner.shard.envs] % steps
        # A memory has to follow whole episodes. Without one, each fragment can come from other places.
        self._stride = learner.fragment_steps if spec.memory_width else _stride_through(steps)
        self._playback = playback_of(learner.architecture, engine) if spec.memory_width else None
        if self._playback:
            self._memory = learner.state[_MEMORY] = np.zeros((*self._starts.shape, spec.memory_width), "f4")

    def lesson(self, fragment: Fragment, number: int, weights: Weights) -> Fragment:
        """The dataset's `number`th fragment, in the shape of the student's own. The student has these `weights`."""
        upload, take = self._engine.upload, self._engine.take
        offsets = number * self._stride + np.arange(fragment.reward.shape[2] + 1)
        with_next = (self._starts[..., None] + offsets) % len(self._rows)
        steps, rows = with_next[..., :-1], upload(self._rows[with_next])
        observations = [take(leaf, rows) for leaf in self._leaves]
        finals = [take(leaf, rows[..., :-1] + 1) for leaf in self._leaves]
        for position in self._lacking:  # The student's own tell the normaliser their size.
            observations[position] = upload(fragment.observations[position])
            finals[position] = observations[position][:, :, 1:]
        extras = {
            "sample": take(self._samples, upload(steps)),
            "log_probability": self._engine.zeros(steps.shape, "f4"),
        }
        outcomes: dict[str, Any] = {name: table[steps] for name, table in self._outcomes.items()}
        if self._playback:
            seen = {position: leaf[:, :, :-1] for position, leaf in enumerate(observations)}
            _, memories = self._playback(
                weights, seen, outcomes["terminated"] | outcomes["truncated"], self._memory
            )
            extras["memory"], self._memory[:] = memories[:, :, :-1], to_numpy(memories[:, :, -1])
        return dataclasses.replace(
            fragment,
            observations=observations,
            final_observations=finals,
            extras=extras,
            valid=np.ones(steps.shape, bool),
            infos={key: numbers[steps] for key, numbers in self._infos.items()},
            **outcomes,
        )


def _stride_through(steps: int) -> int:
    """A long jump, which reaches every one of so many steps in time."""
    return next(
        stride for stride in range(int(_GOLDEN_SHARE * steps), steps + 1) if math.gcd(stride, steps) == 1
    )


def _need(dataset: Dataset, learner: Learner) -> Need:
    """Twice its size, since joining the episodes copies them."""
    leaves, actions = learner.features.leaves, learner.actions
    row_bytes = sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in leaves)
    row_bytes += actions.options + 4 * (actions.width + len(learner.info_keys)) + 16
    size_bytes = 2 * (dataset.steps + dataset.episodes) * row_bytes
    return Need("The demonstrations", Use.DEMONSTRATIONS, size_bytes, dataset.fix)
