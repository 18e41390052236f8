"""Hindsight replay (Andrychowicz et al. 2017): a step also teaches how to reach what its episode reached later.

Goals are drawn afresh for every batch, so replay holds nothing twice. The envs say what the steps earn under them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from corral.data.shared import Arrays, Layout
from corral.data.tensors import to_numpy
from corral.errors import warn
from corral.learning.engines import Engine
from corral.learning.fragment import Fragment
from corral.learning.goals import Goals
from corral.learning.outliers import Outliers
from corral.learning.replay import Outcomes, Places, Replay
from corral.learning.returns import horizon
from corral.learning.shards import PER_ENV
from corral.policy import noise

_EPISODE = f"{PER_ENV}hindsight_episode"
_NO_EPISODE = 0


class Verdict(NamedTuple):
    """The envs' answer for n pairs of goals. Each is [n]."""

    reward: np.ndarray
    terminated: np.ndarray
    knows_terminations: np.ndarray

    @classmethod
    def blank(cls, pairs: int) -> "Verdict":
        return cls(np.zeros(pairs, np.float32), *np.zeros((2, pairs), bool))

    def enter(self, pairs: Any, rewards: np.ndarray, terminated: np.ndarray | None) -> None:
        """Take an env's answer for some of the pairs."""
        self.reward[pairs] = rewards
        if terminated is not None:
            self.terminated[pairs] = terminated
            self.knows_terminations[pairs] = True


Judge = Callable[[np.ndarray, np.ndarray, np.ndarray], Verdict]
"""Asks the envs in some rows [n] what their achieved and desired goals [n, ...] earn."""


class Hindsight:
    """Draws batches from a replay in which a share of the samples aim at a goal that was reached later."""

    judge: Judge
    """Whoever holds the envs sets it. They must be idle during an update."""

    def __init__(
        self,
        goals: Goals,
        rings: tuple[int, int],
        engine: Engine,
        state: Arrays,
        share: float,
        keys: np.ndarray,
        outliers: Outliers | None,
        skips_met_goals: bool = False,
    ) -> None:
        """`rings` is (members, envs). `share` of the samples get another goal. `keys` is [P].

        With `skips_met_goals`, a sample keeps its real goal if the other would have ended its episode a step before.
        """
        self._skips_met_goals = skips_met_goals
        self._goals = goals
        self._engine = engine
        self._share = share
        self._keys = keys
        self._outliers = outliers
        self._episodes = state[_EPISODE] = np.full(rings, _NO_EPISODE + 1, np.int32)
        """[P, N] the number of each env's running episode."""
        self._has_terminated = False
        self.warn: Callable[[str], None] = warn
        """A worker that learns has another way to reach the user."""

    @staticmethod
    def notes_layout(goals: Goals) -> Layout:
        """The tables that a replay must keep beside its own.

        Each step keeps the goal that it reached, and the number of its episode.
        """
        return {"reached": (goals.leaf.shape, goals.leaf.dtype), "episode": ((), "i4")}

    def notes(self, fragment: Fragment) -> Arrays:
        """[P, N, T, ...] what replay must keep of each step. Call it once for each fragment."""
        reached = self._goals.reached(fragment)
        self._check_for_terminations(fragment, reached)
        ends = fragment.ended | ~fragment.valid
        episodes = self._episodes[..., None] + ends.cumsum(axis=-1, dtype=np.int32) - ends
        self._episodes += ends.sum(axis=-1, dtype=np.int32)
        return {"reached": reached, "episode": episodes * fragment.valid}

    def cut(self) -> None:
        """The running episodes will not go on."""
        self._episodes += 1

    def as_learned_from(self, features: Any, notes: Arrays) -> Any:
        """Features [P, N, T, F] for the normaliser: each with its real goal, and again with the one it reached.

        Real goals alone may never vary in an entry in which reached ones do.
        """
        if not self._goals.are_features:
            return features
        real = to_numpy(features)
        return np.concatenate([real, self._goals.in_features(real, notes["reached"])], axis=2)

    def largest_success(self, fragment: Fragment, gamma: np.ndarray) -> np.ndarray:
        """[P] the largest size of a step's return, had it reached its goal and then stayed there or terminated.

        Replay is full of such steps, even if no real one has ever succeeded. `gamma` is [P].
        """
        is_sound, rows = _sound_steps(fragment)
        reached = self._goals.reached(fragment)[is_sound]
        verdict = self._ask_for_learning(rows, reached, self._goals.as_desired(reached))
        members = rows // is_sound.shape[1]
        returns = np.zeros(is_sound.shape)
        returns[is_sound] = verdict.reward * np.where(verdict.terminated, 1, horizon(gamma)[members])
        return np.asarray(np.abs(returns).max(axis=(1, 2)))

    def words(self, first_sample: int, samples: int) -> np.ndarray:
        """[P, samples] random words for `gather`. `first_sample` is how many each member has drawn before."""
        return np.asarray(noise.bits(self._keys, first_sample, samples))

    def gather(
        self, replay: Replay, places: Places, words: np.ndarray, return_steps: int, gamma: Any
    ) -> dict[str, Any]:
        """As `replay.gather`, with other goals. `words` [P, updates, B] has one for each place."""
        shape = tuple(places.slots.shape)
        flat = Places(*(np.broadcast_to(to_numpy(part), shape).ravel() for part in places))
        for_choice, for_goal = noise.halves(words.ravel())
        is_real_step = replay.read("episode", flat) != _NO_EPISODE
        samples = np.flatnonzero(is_real_step & (for_choice < self._share * 2**32))
        chosen = flat.pick(samples)

        later_steps = _later_steps(replay, chosen)
        distance = for_goal[samples] * (later_steps + 1) >> 32
        goals = self._goals.as_desired(replay.read("reached", replay.later(chosen, distance)))
        # A ring that all members share, as that of demonstrations, is judged by each one's first env.
        envs = self._episodes.shape[1]
        rows = samples // words[0].size * envs + chosen.rings // replay.slots % envs
        if self._skips_met_goals:
            kept = ~self._were_met(replay, chosen, rows, goals)
            samples, later_steps, goals, rows = (one[kept] for one in (samples, later_steps, goals, rows))
            chosen = chosen.pick(kept)

        steps = np.arange(return_steps)[:, None]
        outcomes = replay.read("outcomes", replay.later(flat, steps))
        # Each pair is one step of one sample's transition.
        step, sample = np.nonzero(steps <= later_steps)
        paired = replay.later(chosen.pick(sample), step)
        verdict = self._ask_for_learning(rows[sample], replay.read("reached", paired), goals[sample])
        reward, continuing, _ = Outcomes.of(outcomes)
        reward[step, samples[sample]] = verdict.reward
        # A real termination stands, since it may have a cause other than the goal, and nothing after it is stored.
        continuing[step, samples[sample]] *= ~verdict.terminated

        relabelled = self._engine.upload(outcomes.reshape(return_steps, *shape, -1))
        batches = replay.gather(places, return_steps, gamma, relabelled)
        self._goals.put_in(batches, samples, goals, self._engine)
        return batches

    def _were_met(self, replay: Replay, places: Places, rows: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """[n] whether the step before each place would have terminated its episode, with these goals."""
        before = replay.later(places, -1)
        follows = replay.read("episode", before) == replay.read("episode", places)
        were_met = np.zeros(len(rows), bool)
        reached = replay.read("reached", before.pick(follows))
        were_met[follows] = self._ask(rows[follows], reached, goals[follows]).terminated
        return were_met

    def _ask_for_learning(self, rows: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> Verdict:
        """As `_ask`, with outlying rewards limited as real ones are."""
        verdict = self._ask(rows, achieved, desired)
        if self._outliers:
            members = rows // self._episodes.shape[1]
            verdict.reward[:] = self._outliers.limit_relabelled(verdict.reward, members)
        return verdict

    def _ask(self, rows: np.ndarray, achieved: np.ndarray, desired: np.ndarray) -> Verdict:
        """Ask what each pair of goals earns, of the env whose step it was."""
        return self.judge(rows, achieved, desired) if len(rows) else Verdict.blank(0)

    def _check_for_terminations(self, fragment: Fragment, reached: np.ndarray) -> None:
        """At the first real termination, warn if the env cannot say whether a goal ends an episode."""
        is_sound, rows = _sound_steps(fragment)
        terminated = fragment.terminated[is_sound]
        if self._has_terminated or not terminated.any():
            return
        self._has_terminated = True
        goals = reached[is_sound][terminated]
        if not self._ask(rows[terminated], goals, self._goals.as_desired(goals)).knows_terminations.all():
            self.warn(
                "This env terminates episodes, but has no compute_terminated(achieved_goal, desired_goal, info). "
                "So a relabelled step terminates only if the real one did. Add it, if a goal ends an episode."
            )


def _later_steps(replay: Replay, places: Places) -> np.ndarray:
    """How many steps of its episode are stored after each place. It is a binary search, for all at once."""
    episodes = replay.read("episode", places)
    room = replay.steps_to_newest(places)

    def lasts(steps: Any) -> np.ndarray:
        found = replay.read("episode", replay.later(places, np.minimum(steps, room)))
        return np.asarray(found == episodes)  # The newest slot belongs to no episode.

    stride = 1
    while lasts(stride).any():
        stride *= 2
    steps = np.zeros_like(room)
    while stride := stride // 2:
        steps += stride * lasts(steps + stride)
    return steps


def _sound_steps(fragment: Fragment) -> tuple[np.ndarray, np.ndarray]:
    """[P, N, T] which steps have goals that an env can judge, and [n] the row of each of those."""
    is_sound = fragment.valid & (fragment.non_finite == 0)[..., None]
    return is_sound, np.flatnonzero(is_sound) // is_sound.shape[2]
