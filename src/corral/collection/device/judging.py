"""What a batched simulator's step means for a learner, as pure functions of tensors that wait for nothing.

The rules are those of `BatchedHost`, with masks where that has branches.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corral.data.tensors import picked
from corral.host.batched.vector import SAME_STEP


class RowStates(NamedTuple):
    """Where each row stands between two steps."""

    observations: list[Tensor]
    """The latest finite ones."""
    waiting: Tensor
    """Its episode has ended in the simulator, which has not reset it yet."""
    sitting_out: Tensor
    """It was not finite. Its steps are invalid until its next episode."""
    ages: Tensor


class Given(NamedTuple):
    """What the simulator's step returned."""

    observations: list[Tensor]
    finals: list[Tensor] | None
    reward: Tensor
    terminated: Tensor
    truncated: Tensor


class Judged(NamedTuple):
    """What one step means for a learner, and where the rows stand after it."""

    rows: RowStates
    finals: list[Tensor]
    outcomes: Tensor
    """[rows, columns] the table of `StepColumns`."""
    ended: Tensor
    due: Tensor
    """The rows that should be reset now, if the simulator can do so on request."""
    step_sums: Tensor
    """[rows, 1 + leaves] of the reward and of each leaf that the step led to. A NaN in a leaf shows in its sum."""
    start_sums: Tensor
    """[rows, leaves] the same for an episode's first observation."""


class StepColumns(NamedTuple):
    """The columns that leave the device, once per fragment."""

    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor


def in_order(given: Given, order: Tensor) -> Given:
    """Row i of the result is row `order[i]`."""

    def sort(tensors: Sequence[Any]) -> list[Tensor]:
        return [picked(tensor, order) for tensor in tensors]

    return Given(sort(given.observations), given.finals and sort(given.finals), *sort(given[2:]))


def judge(before: RowStates, given: Given, autoreset: str, imposed_limit: int | None) -> Judged:
    """Turn what a step gave into valid or invalid transitions, with every value finite."""
    terminated = given.terminated != 0
    truncated = given.truncated != 0
    done = terminated | truncated
    happened = ~(before.waiting | before.sitting_out)
    fresh = done if autoreset == SAME_STEP else before.waiting & ~done
    waiting = done & ~fresh
    ages = before.ages
    if imposed_limit:
        truncated = truncated | (ages + 1 >= imposed_limit)
        ages = torch.where(fresh, 0, ages + 1)

    observations, sums = _finite_or(given.observations, before.observations)
    start_sums = torch.where(fresh[:, None], sums, 0)
    finals = observations
    if autoreset == SAME_STEP:
        given_finals, final_sums = _finite_or(given.finals or before.observations, before.observations)
        finals = _select(fresh, given_finals, observations) if imposed_limit else given_finals
        sums = torch.where(fresh[:, None], final_sums, sums)
    step_sums = torch.where(happened[:, None], torch.cat([given.reward.float()[:, None], sums], dim=1), 0)

    terminated = terminated & happened
    cut = ~_is_finite(step_sums) & ~terminated
    valid = happened & ~cut
    # As after a crash, an invalid step is truncated, so that no memory runs across it.
    truncated = truncated | ~valid
    reward = torch.where(valid & step_sums[:, 0].isfinite(), given.reward.double(), 0)
    sitting_out = ((before.sitting_out | (cut & ~done)) & ~fresh) | ~_is_finite(start_sums)
    ended = terminated | truncated
    return Judged(
        rows=RowStates(observations, waiting, sitting_out, ages),
        finals=finals,
        outcomes=torch.stack(StepColumns(reward, terminated, truncated, valid), dim=1),
        ended=ended,
        due=(ended & ~fresh) | sitting_out,
        step_sums=step_sums,
        start_sums=start_sums,
    )


def after_reset(before: RowStates, observations: list[Tensor], mask: Tensor) -> tuple[RowStates, Tensor]:
    """The rows once those in `mask` have been reset, and their `start_sums`."""
    observations, sums = _finite_or(_select(mask, observations, before.observations), before.observations)
    rows = RowStates(
        observations=observations,
        waiting=before.waiting & ~mask,
        sitting_out=(before.sitting_out & ~mask) | ~_is_finite(sums),
        ages=torch.where(mask, 0, before.ages),
    )
    return rows, sums


def _finite_or(leaves: Sequence[Tensor], fallbacks: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Copies of the leaves, with the fallback in each row that is not finite, and the sums [rows, leaves]."""
    leaves = [leaf.to(fallback.dtype) for leaf, fallback in zip(leaves, fallbacks, strict=True)]
    sums = torch.stack([_row_sums(leaf) for leaf in leaves], dim=1)
    return _select(_is_finite(sums), leaves, fallbacks), sums


def _row_sums(leaf: Tensor) -> Tensor:
    if not leaf.is_floating_point():
        return torch.zeros(len(leaf), device=leaf.device)
    return leaf.reshape(len(leaf), -1).sum(dim=1, dtype=torch.float32)


def _is_finite(sums: Tensor) -> Tensor:
    return sums.isfinite().all(dim=1)


def _select(mask: Tensor, chosen: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.where(mask.reshape(-1, *[1] * (leaf.ndim - 1)), leaf.to(other.dtype), other)
        for leaf, other in zip(chosen, others, strict=True)
    ]
