"""Finds out by a trial when a batched simulator that declares no mode resets an ended episode."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np

from ...data import spaces
from ...data.refusal import Refusal
from ...data.tensors import to_numpy
from ..envs.values import random_values
from .vector import FINAL_OBSERVATION_KEYS, NEXT_STEP, SAME_STEP, Adapter

_STARTS = 32
"""So many first observations show what one looks like."""
_ENDS = 16
"""So many ends of episodes must all tell the same."""
_MOST_STEPS = 4000
_MOST_ROWS = 64


class _Steps(NamedTuple):
    """Each is [steps, rows], or [rows] for one step."""

    is_done: Any
    is_paid: Any
    looks_fresh: Any
    """Whether the observation could be the first of an episode."""


def find_mode(simulator: Adapter, on_step: Callable[[], None]) -> str:
    """Play random actions until the ends of episodes leave only one mode. Otherwise raise a `Refusal`."""
    try:
        mode = _play(simulator, on_step)
        doubt = "a trial could not tell"
    except Refusal:
        raise
    except Exception as error:
        mode, doubt = None, f"a trial with random actions failed ({type(error).__name__}: {error})"
    if mode is None:
        raise Refusal(
            f"This batched env does not say when it resets an env whose episode has ended, and {doubt}. In its "
            "class or its factory, set metadata['autoreset_mode'] to 'NextStep' (in the step after the last one), "
            "'SameStep' (in the last step) or 'Disabled' (only when told)."
        )
    return mode


def _play(simulator: Adapter, on_step: Callable[[], None]) -> str | None:
    observation_space, action_space = simulator.spaces()
    rows = min(simulator.rows, _MOST_ROWS)

    def table(observation: Any) -> np.ndarray:
        """[rows, numbers] a copy of the whole observation."""
        leaves = [spaces.pick(observation, leaf.path) for leaf in spaces.leaves(observation_space)]
        return np.hstack([to_numpy(leaf[:rows]).reshape(rows, -1).astype(float) for leaf in leaves])

    def any_in_row(values: Any) -> np.ndarray:
        return (to_numpy(values).reshape(simulator.rows, -1)[:rows] != 0).any(axis=1)

    starts = []
    for seed in range(-(-_STARTS // rows)):
        on_step()
        starts.append(table(simulator.reset(seed, None)[0]))
    lowest, highest = np.vstack(starts).min(axis=0), np.vstack(starts).max(axis=0)
    margin = (highest - lowest) / 2
    random = np.random.default_rng(0)
    played: list[_Steps] = []
    ends = 0
    for _ in range(_MOST_STEPS):
        on_step()
        actions = (random_values(leaf, random, simulator.rows) for leaf in spaces.leaves(action_space))
        observation, reward, terminated, truncated, info = simulator.step(
            spaces.assemble(action_space, actions)
        )
        is_done = any_in_row(terminated) | any_in_row(truncated)
        if is_done.any() and any(key in info for key in FINAL_OBSERVATION_KEYS):
            return SAME_STEP
        shown = table(observation)
        looks_fresh = ((lowest - margin <= shown) & (shown <= highest + margin)).all(axis=1)
        played.append(_Steps(is_done, any_in_row(reward), looks_fresh))
        if ends >= max(_ENDS, 2 * rows):
            break
        ends += int(is_done.sum())
    return _mode_of(_Steps(*map(np.array, zip(*played))))


def _mode_of(steps: _Steps) -> str | None:
    """The mode for which the steps give evidence, unless they also give some for another."""
    times, rows = np.nonzero(steps.is_done[:-1])
    if len(times) < 2 or steps.is_done.all():
        return None
    before, at, after = (steps.looks_fresh[np.maximum(times + shift, 0), rows] for shift in (-1, 0, 1))
    # A step that is spent on a reset pays nothing, ends nothing, and shows a first observation.
    could_be_next = after.all() and not (steps.is_paid | steps.is_done)[times + 1, rows].any()
    extra_steps = _extra_steps(steps.is_done)
    if could_be_next and (at.mean() < 0.5 or extra_steps == 1 or _would_be_paid(steps)):
        return NEXT_STEP
    if at.all() and (extra_steps == 0 or (before.mean() < 0.5 and not could_be_next)):
        return SAME_STEP
    return None


def _would_be_paid(steps: _Steps) -> bool:
    """Whether some step after an end would surely have paid, had those been the first steps of new episodes."""
    has_restarted = steps.is_done.sum() >= _ENDS and steps.is_done.sum(axis=0).max() > 1
    return bool(has_restarted and steps.is_paid[0].all() and steps.is_paid.mean() > 0.5)


def _extra_steps(is_done: np.ndarray) -> int | None:
    """If all episodes last equally long, how many more steps the later ones take than the first."""
    times = np.flatnonzero(is_done[:, 0])
    gaps = set(np.diff(times).tolist())
    is_regular = len(gaps) == 1 and (is_done == is_done[:, :1]).all() and is_done.sum() >= _ENDS // 4
    return gaps.pop() - (int(times[0]) + 1) if is_regular else None
