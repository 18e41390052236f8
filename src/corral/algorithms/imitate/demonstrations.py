"""Demonstrations as fragments: each env gets a place in the dataset, from which it reads on."""

import dataclasses
from typing import Any

import numpy as np

from corral.algorithms.imitate.playback import Playback
from corral.data.tensors import to_numpy
from corral.devices.memory_account import MemoryAccount, Need, Use
from corral.learning.datasets import Dataset
from corral.learning.fragment import Fragment
from corral.learning.learner import Learner
from corral.learning.shards import PER_ENV
from corral.policy import noise
from corral.policy.acting import Weights

_MEMORY = f"{PER_ENV}demonstration_memory"
_GOLDEN_SHARE = 0.618034
"""Jumps by this share of a dataset spread evenly over it."""


class Demonstrations:
    """All episodes lie one after another, and after the last comes the first."""

    def __init__(self, name: str, learner: Learner, account: MemoryAccount) -> None:
        spec, config = learner.policy, learner.config
        dataset = Dataset(name, spec, needs_privileged=False)
        step_bytes = sum(int(np.prod(one.shape)) * np.dtype(one.dtype).itemsize for one in learner.features.leaves)
        step_bytes += 4 * learner.actions.width + learner.actions.options + 16
        # Joining the episodes makes a copy.
        account.reserve([Need("The demonstrations", Use.STATE, 2 * dataset.steps * step_bytes, dataset.fix)])
        episodes = list(dataset.read(learner.info_keys))
        dataset.add_checksum(learner.state)

        self._leaves = [np.concatenate(leaf) for leaf in zip(*(one.observations for one in episodes), strict=True)]
        self._samples = np.concatenate([one.samples for one in episodes])
        self._outcomes = {
            name: np.concatenate([getattr(one, name) for one in episodes])
            for name in ("reward", "terminated", "truncated")
        }
        self._infos = {key: np.concatenate([one.infos[key] for one in episodes]) for key in learner.info_keys}
        steps = len(self._samples)
        self._rows = np.arange(steps) + np.repeat(np.arange(len(episodes)), [len(one.reward) for one in episodes])
        """Where each step's observation is in the leaves, which also hold each episode's last."""
        hidden = [position for position, reading in enumerate(spec.readings) if reading.privileged]
        self._lacking = [] if dataset.has_privileged else hidden

        keys = noise.stream_keys(config.seed, noise.Stream.BATCHES, config.population, config.envs_per_member)
        self._starts = ((keys >> np.uint64(1)).astype(int) % steps)[learner.shard.members, learner.shard.envs]
        self._stride = learner.fragment_steps if spec.memory_width else int(_GOLDEN_SHARE * steps) | 1
        self._playback = Playback(learner.architecture, learner.engine) if spec.memory_width else None
        if self._playback:
            self._memory = learner.state[_MEMORY] = np.zeros((*self._starts.shape, spec.memory_width), "f4")

    def lesson(self, fragment: Fragment, number: int, weights: Weights) -> Fragment:
        """The `number`th fragment of the dataset, in the shape of the student's own, who has these `weights`."""
        offsets = number * self._stride + np.arange(fragment.reward.shape[2] + 1)
        with_next = (self._starts[..., None] + offsets) % len(self._samples)
        steps = with_next[..., :-1]
        observations = [leaf[self._rows[with_next]] for leaf in self._leaves]
        finals = [leaf[self._rows[steps] + 1] for leaf in self._leaves]
        for position in self._lacking:  # The student's own tell the normaliser their size.
            observations[position] = to_numpy(fragment.observations[position])
            finals[position] = observations[position][:, :, 1:]
        lesson = dataclasses.replace(
            fragment,
            observations=observations,
            final_observations=finals,
            extras={"sample": self._samples[steps], "log_probability": np.zeros(steps.shape, np.float32)},
            valid=np.ones(steps.shape, bool),
            infos={key: numbers[steps] for key, numbers in self._infos.items()},
            **{name: table[steps] for name, table in self._outcomes.items()},
        )
        if not self._playback:
            return lesson
        seen: Any = self._playback.network.needed([leaf[:, :, :-1] for leaf in observations])
        memories = to_numpy(self._playback(weights, seen, lesson.ended, self._memory)[1])
        self._memory[:] = memories[:, :, -1]
        return dataclasses.replace(lesson, extras=lesson.extras | {"memory": memories[:, :, :-1]})
