"""Learning from replay: fragments are stored, and the updates that are due draw batches from the store."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from corral.config.algorithms import ReplayConfig
from corral.data.shared import Arrays, Layout
from corral.data.tensors import like, picked
from corral.devices.memory_account import MemoryAccount, Need, Use
from corral.learning import sharing
from corral.learning.experience import Experience
from corral.learning.feature_scales import ORIGIN, FeatureScales
from corral.learning.fragment import Fragment
from corral.learning.goals import Goals
from corral.learning.hindsight import Hindsight
from corral.learning.learner import Learner, Metrics
from corral.learning.priorities import Priorities
from corral.learning.replay import Extent, Outcomes, Places, Replay, Tables, slot_bytes
from corral.learning.returns import horizon
from corral.learning.reward_sizes import RewardSizes
from corral.learning.symmetry import ReplayedImages
from corral.policy import noise
from corral.policy.acting import Weights
from corral.policy.normaliser import normalise, reward_scale

REPLAY_START = "env.replay_start"
"""Names `Replay.start` in the state of a learner whose reward weights may change."""
_STEPS_PER_ROUND = 32
_CHUNK_BYTES = 8 << 20
"""Batches are sampled for many updates at once, but at most this much, which fits in the processor's cache."""
_GPU_CHUNK_BYTES = 128 << 20


class _Sampling(NamedTuple):
    """What all batches after one fragment share. It goes to the device once."""

    extent: Extent
    normaliser: dict[str, Any]
    gamma: Any
    """[P, 1, 1]"""
    origin: Any
    """[P, 1, 1, F] what replay has taken off the features, or None."""


class FromReplay(Experience):
    """Stores each fragment in a replay, and draws batches from there."""

    replay: Replay
    _sources = 1
    """How many steps the statistics count with each of the run's own, mirror images aside."""
    _skips_met_goals = False

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        config = self.config
        assert isinstance(config.algorithm, ReplayConfig)
        self.algorithm = config.algorithm
        envs = config.envs_per_replay
        self.fragment_steps = self.algorithm.fragment_steps or max(1, _STEPS_PER_ROUND // envs)
        self._fewest_per_step = self.algorithm.updates_for_each_step(envs)
        most_per_step = getattr(self.algorithm, "most_updates_per_step", None) or 0
        # Processes that train one member together must agree on their updates, which their clocks would not.
        may_vary = self.shard.process_group.size == 1
        self._updates_per_step = max(self._fewest_per_step, most_per_step if may_vary else 0)
        # One fragment must fit even if each of its steps ends an episode.
        most_slots = max(math.ceil(self.algorithm.replay_steps / envs), 2 * self.fragment_steps) + 1
        # No run can fill more than two slots per step, so a short one needs no large store.
        self._slots = min(
            most_slots, 2 * (config.step_limit // config.envs_per_member + self.fragment_steps) + 1
        )
        self.batch = self.shard.process_group.part_of(self.algorithm.batch)
        self._images = (
            ReplayedImages(self.mirrors[0], self.features, self.feature_dtype) if self.mirrors else None
        )
        self.normalises_returns = getattr(self.algorithm, "normalise_rewards", False)

    def need(self) -> Need:
        return self._need_by_slot(Use.REPLAY, self._tables().slot_bytes)

    def allocate(self) -> None:
        super().allocate()
        if self.normalises_returns:
            self._returns.add_arrays(self.members, self.envs, keeps_largest=True)
        if self._feature_scales:
            self._feature_scales.add_arrays()
        if self._reward_sizes:
            self._reward_sizes.add_arrays(self.members)

        rings = (self.members, self.envs)
        self.replay = Replay(self.engine, rings, self._slots, self.fragment_steps, self._tables())
        if goals := self._goals:
            share, keys = self.config.hindsight_share, self.keys(noise.Stream.HINDSIGHT)
            self.hindsight = Hindsight(
                goals, rings, self.engine, self.state, share, keys, self.outliers, self._skips_met_goals
            )

        self._batch_keys = self.engine.noise_keys(self.keys(noise.Stream.BATCHES))
        self._sampling: _Sampling | None = None
        self._sample_bytes = (
            4 * (2 * self.features.size + 3 * self.actions.width + 16) + 2 * self.features.raw_bytes
        )

    def serve_requests(self, account: MemoryAccount) -> None:
        super().serve_requests(account)
        if layout := self.requests.layout():
            account.reserve([self._need_by_slot(Use.REPLAY, slot_bytes(layout))])
            self.replay.add_tables(layout)
            self._sample_bytes += slot_bytes(layout)

    def store(self, fragment: Fragment) -> None:
        """Put a fragment into replay, and bring the statistics up to date."""
        self._sampling = None
        features = self.features.encode(fragment.observations, self.feature_dtype)
        ends = fragment.ended & fragment.valid
        finals = [picked(leaf, ends) for leaf in fragment.final_observations]
        notes = self.hindsight.notes(fragment) if self.hindsight else {}
        seen = self._as_learned_from(features[:, :, :-1], notes, fragment)
        if self._images:
            self._images.check(fragment.observations)
            seen = self._images.with_images(seen)
        self._observe(seen)
        final_features = self.features.encode(finals, self.feature_dtype)
        if scales := self._feature_scales:
            if not self.replay.written.any():
                scales.place_origin(seen)
            if self.config.init is None:  # Else the networks must go on reading what they have learned from.
                scales.choose(seen)
            features = scales.for_replay(features, np.arange(self.members))
            final_features = scales.for_replay(final_features, np.nonzero(ends)[0])
        rewards = self._rewards(fragment)
        self._observe_rewards(rewards, fragment)
        written = self.replay.written.copy()
        self.replay.add(
            fragment,
            rewards=rewards,
            actions=self._stored_actions(fragment.extras["sample"]),
            observed=self._observed_tables(features, fragment.observations),
            finally_observed=self._observed_tables(final_features, finals),
            notes=notes | self.requests.tables(fragment),
        )
        if self.priorities:
            self.priorities.admit(written)

    def due(self, number: int, affordable: int = 0) -> list[range]:
        """The updates that are due after the `number`th fragment, in chunks for `sample`.

        Updates are numbered as if `most_updates_per_step` were made. Those that are not `affordable` are left out.
        """
        due = range(self.updates_before(number), self.updates_before(number + 1))
        if self._updates_per_step > self._fewest_per_step:
            count = max(len(due) * self._fewest_per_step / self._updates_per_step, affordable)
            delay = getattr(self.algorithm, "policy_delay", 1)  # Or the actor's turn might never come.
            due = due[: math.ceil(count / delay) * delay]
        chunk_bytes = _CHUNK_BYTES if self.engine.device == "cpu" else _GPU_CHUNK_BYTES
        size = max(1, chunk_bytes // (self.members * self.batch * self._sample_bytes))
        return [due[start : start + size] for start in range(0, len(due), size)]

    def sample(self, updates: range) -> dict[str, Any]:
        """The batches of some updates, each table [P, updates, batch, ...] on the engine's device.

        With priorities, they have each sample's importance `weight` too.
        """
        if self._sampling is None:
            normaliser = self._normaliser()
            if self._feature_scales:
                normaliser = self._feature_scales.from_replay(normaliser)
            normaliser = {name: self.engine.upload(one[:, None, None]) for name, one in normaliser.items()}
            gamma = self.engine.upload(self._setting("gamma").astype(np.float32)[:, None, None])
            has_origin = ORIGIN in self.state and self.state[ORIGIN].any()
            origin = self.engine.upload(self.state[ORIGIN][:, None, None]) if has_origin else None
            extent = self.replay.extent(
                self._batch_keys, getattr(self.algorithm, "favour_recent_steps", False)
            )
            self._sampling = _Sampling(extent, normaliser, gamma, origin)
        extent, normaliser, gamma, origin = self._sampling
        words = noise.bits(self._batch_keys, updates.start * self.batch, len(updates) * self.batch)
        words = words.reshape(self.members, len(updates), self.batch)
        batches = self._draw(words, updates, extent, gamma)
        if self._images:
            self._images.mirror_half(batches, origin)
        if self._reward_sizes:
            Outcomes.of(batches["outcomes"]).reward[:] *= self.batch_reward_scale()[..., None]
        if normaliser:
            for name in ("features", "next_features"):
                batches[name] = normalise(batches[name], **normaliser)
        return batches

    @property
    def return_scale(self) -> np.ndarray | float:
        """[P] what a loss must multiply the rewards by, if returns are normalised. Replay holds them unscaled."""
        return self._returns.scale if self.normalises_returns else 1

    def allow_for_rewards(self, sizes: np.ndarray) -> None:
        """Keep `return_scale` low enough for rewards of these sizes [P] on every step."""
        self._returns.make_room_for(sizes * horizon(self._setting("gamma")))

    def batch_reward_scale(self) -> Any:
        """[P, 1] on the device: what the rewards in its batches have been multiplied by."""
        scale = reward_scale(self.state) if self._reward_sizes else np.ones(self.members)
        return self.engine.upload(scale.astype(np.float32)[:, None])

    def in_env_units(self, metrics: Metrics) -> Metrics:
        """The metrics, with their `value` no longer in the units of the batches' scaled rewards."""
        if self._reward_sizes and "value" in metrics:
            return metrics | {"value": metrics["value"] / reward_scale(self.state)}
        return metrics

    def acting_weights(self, number: int) -> Weights:
        # An agent that has been trained before collects better first steps than chance does.
        is_random = self.steps_after_warm_up(number) < 0 and self.config.init is None
        return super().acting_weights(number) | {"random": np.full((self.members, 1), is_random, np.float32)}

    def use_priorities(self, account: MemoryAccount) -> None:
        """Before the first fragment: draw by priority. Each batch's samples must then be assigned new ones."""
        # Only a trial of an algorithm's loss shows that it needs them. No slot has been written by then.
        account.reserve([self._need_by_slot(Use.STATE, Priorities.SLOT_BYTES)])
        self.priorities = Priorities(self.replay, self.state)
        self._batch_keys = self.keys(noise.Stream.BATCHES)  # Priorities stay on the host.

    def too_empty(self) -> np.ndarray:
        """[P] whose replay was just emptied. Many updates on so little would overfit it."""
        if REPLAY_START not in self.state:
            return np.zeros(self.members, bool)
        stored = (self.replay.written - self.replay.start).sum(axis=1)
        return np.asarray(self.process_group.mean(stored) < self.batch)

    def forget_rewards(self, members: list[int]) -> None:
        self.replay.forget(members)
        if self.priorities:
            self.priorities.forget(members)

    def forget_episodes(self) -> None:
        super().forget_episodes()
        self.replay.cut()
        if self.hindsight:
            self.hindsight.cut()

    @functools.cached_property
    def _goals(self) -> Goals | None:
        return Goals(self.policy, self.feature_dtype) if self.config.hindsight else None

    @functools.cached_property
    def _feature_scales(self) -> FeatureScales | None:
        if not self._normalises or self.algorithm.normalise_observations:
            return None
        warm_up_steps, chooses_all = self.algorithm.warm_up_steps, self.algorithm.normalises_all_features
        warm_up_steps *= self._sources * (1 + len(self.mirrors))
        return FeatureScales(
            self.state, self.process_group, self.features.continuous, warm_up_steps, chooses_all
        )

    @functools.cached_property
    def _reward_sizes(self) -> RewardSizes | None:
        return RewardSizes(self.state, self.process_group) if self.algorithm.scales_rewards else None

    def _as_learned_from(self, features: Any, notes: Arrays, fragment: Fragment) -> Any:
        """Features [P, N, T, F] for the normaliser: a fragment's, with whatever else the batches will hold."""
        return self.hindsight.as_learned_from(features, notes) if self.hindsight else features

    def _draw(self, words: Any, updates: range, extent: Extent, gamma: Any) -> dict[str, Any]:
        """The first samples of each batch, as they are stored: one for each of the `words` [P, updates, n]."""
        part = slice(words.shape[-1])
        sources = sharing.dealers(self.members, updates, part.stop) if self.config.share_replay else None
        if not self.priorities:
            places = self.replay.choose(words, extent)
            places = places if sources is None else sharing.dealt_places(places, sources)
            return self._gather(self.replay, places, updates, part, gamma)
        places, weights = self.priorities.choose(words, sources)
        batches = self._gather(self.replay, places, updates, part, gamma)
        return batches | {"weight": self.engine.upload(weights)}

    def _gather(
        self, replay: Replay, places: Places, updates: range, part: slice, gamma: Any
    ) -> dict[str, Any]:
        """A `part` of the batches of some updates."""
        if not self.hindsight:
            return replay.gather(places, self.algorithm.return_steps, gamma)
        words = self.hindsight.words(updates.start * self.batch, len(updates) * self.batch)
        words = words.reshape(self.members, len(updates), self.batch)[..., part]
        return self.hindsight.gather(replay, places, words, self.algorithm.return_steps, gamma)

    def _tables(self, dtype: str | None = None) -> Tables:
        dtype = dtype or ("f4" if self._feature_scales else self.feature_dtype.str)
        observed: Layout = {"features": ((self.features.size,), dtype)}
        observed |= {
            f"raw.{index}": (raw.leaf.shape, raw.leaf.dtype) for index, raw in enumerate(self.features.raw)
        }
        if self.policy.masked:
            observed["mask"] = ((self.actions.options,), "?")
        return Tables(
            observed, self.actions.width, Hindsight.notes_layout(self._goals) if self._goals else {}
        )

    def _observed_tables(self, features: Any, observations: Sequence[Any]) -> dict[str, Any]:
        """All that replay keeps of some observations, by its names in a batch."""
        mask = {"mask": observations[self.policy.mask_position]} if self.policy.masked else {}
        return {"features": features, **self._raw_tables(observations), **mask}

    def _need_by_slot(self, use: Use, each_bytes: float) -> Need:
        slots = self.envs * self._slots
        purpose = f"Replay for {self.members:,} x {slots:,} transitions"
        fix = f"Lower {self.algorithm.prefix}replay_steps or population."
        return Need(purpose, use, self.members * slots * each_bytes, fix)

    def _observe_rewards(self, rewards: np.ndarray, fragment: Fragment) -> None:
        """Update the rewards' scale. With hindsight it allows for successes, since real rewards may all be 0."""
        if self.normalises_returns:
            gamma = self._setting("gamma")
            self._returns.observe(rewards, fragment, gamma)
            if self.hindsight:
                self._returns.make_room_for(self.hindsight.largest_success(fragment, gamma))
            if self.config.share_replay:
                self._returns.make_room_for_all()
        if self._reward_sizes:
            self._reward_sizes.observe(rewards)
            if self.hindsight:
                self._reward_sizes.observe(self.hindsight.largest_success(fragment, np.zeros(self.members)))

    def _stored_actions(self, samples: Any) -> Any:
        """What the env was given, since that is what a critic should judge."""
        actions = self.actions
        if actions.categories or self.policy.distribution == "squashed":
            return samples
        limits = [actions.as_samples(bound).astype(np.float32) for bound in (actions.low, actions.high)]
        return samples.clip(*(like(samples, limit) for limit in limits))

    def steps_after_warm_up(self, number: int) -> int:
        """How many steps have entered a member's replay since its warm-up, before the `number`th fragment."""
        return number * self.fragment_steps * self.config.envs_per_replay - self.algorithm.warm_up_steps

    def updates_before(self, number: int) -> int:
        """How many gradient steps are due before the `number`th fragment."""
        return int(max(self.steps_after_warm_up(number), 0) * self._updates_per_step)
