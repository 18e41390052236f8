"""An A3C actor may stand still at any point of an update, for any time, and harms nobody by that."""

import itertools
import sys

import numpy as np
import pytest
import torch

from corral.algorithms.a3c.rmsprop import apply_rmsprop
from corral.policy.normaliser import Moments, summarise


def with_a_stop_at(line, function, work, meanwhile):
    """Runs `work`, and `meanwhile` before the `line`th line that `function` executes. Returns whether it got there."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            meanwhile()
        return trace if frame.f_code is function.__code__ else None

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return next(lines) > line


def test_a_step_stays_small_however_far_the_shared_average_has_decayed():
    for line in itertools.count():
        parameters, squares = torch.zeros(1, 4), torch.ones(1, 4)
        arguments = parameters, squares, torch.full((1, 4), 0.3), torch.tensor([1000]), torch.tensor([1e-3])
        if not with_a_stop_at(line, apply_rmsprop, lambda: apply_rmsprop(*arguments), squares.zero_):  # noqa: B023
            break
        assert 0 < parameters.abs().max() <= 10 * 1e-3
    assert line > 3


def merge(moments, batch):
    moments.merge_summary(batch.shape[1], *summarise(batch))


def test_a_stale_first_batch_never_passes_for_all_the_data():
    others = np.random.default_rng(0).normal(5, 2, (1, 100_000, 1))
    for line in itertools.count():
        moments = Moments.add_to({}, "return", 1, 1)
        first, meanwhile = (lambda: merge(moments, np.zeros((1, 40, 1)))), (lambda: merge(moments, others))  # noqa: B023
        if not with_a_stop_at(line, Moments.merge_summary, first, meanwhile):
            break
        merge(moments, others[:, :4000])
        assert (moments.mean.item(), moments.variance.item()) == pytest.approx((5, 4), rel=0.1)
    assert line > 5
