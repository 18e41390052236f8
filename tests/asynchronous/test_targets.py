"""V-trace and n-step returns against values worked out by hand, and against the paper's own sum."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from corral.algorithms.a3c.rmsprop import apply_rmsprop
from corral.learning import returns

REWARDS, VALUES = [1.0, 2.0, 3.0], [4.0, 2.0, 6.0, 8.0]


def targets(ratio=None, rewards=REWARDS, values=VALUES, next_values=None, decay=1.0, **flags):
    """The critic's targets for one env, with a discount of a half."""
    steps = len(rewards)
    flags = {"terminated": [False] * steps, "truncated": [False] * steps, "valid": [True] * steps} | flags
    arrays = [np.array([[row]]) for row in (rewards, values[:-1], next_values or values[1:], *flags.values())]
    weights = None if ratio is None else np.array([[ratio]])
    return (returns.advantages(*arrays, np.array([0.5]), np.array([decay]), weights) + arrays[1])[
        0, 0
    ].tolist()


def test_n_step_returns_run_to_the_value_after_the_fragment():
    assert targets() == [1 + 2 / 2 + 3 / 4 + 8 / 8, 2 + 3 / 2 + 8 / 4, 3 + 8 / 2]


def test_n_step_returns_stop_at_a_terminal_state():
    assert targets(terminated=[False, True, False]) == [1 + 2 / 2, 2, 3 + 8 / 2]


def test_n_step_returns_continue_from_the_final_observation_of_a_time_limit():
    assert targets(truncated=[False, True, False], next_values=[2, 20, 8]) == [
        1 + 2 / 2 + 20 / 4,
        2 + 20 / 2,
        7,
    ]


def test_v_trace_by_hand():
    # The errors are -2, 3 and 1, and the weights 0.5, 1 (truncated from 2) and 0.25.
    last = 0.25 * 1
    middle = 1 * 3 + 0.5 * 1 * last
    first = 0.5 * -2 + 0.5 * 0.5 * middle
    assert targets([0.5, 2.0, 0.25]) == [4 + first, 2 + middle, 6 + last] == [3.78125, 5.125, 6.25]


def test_v_trace_learns_nothing_through_a_crash():
    crash = {"valid": [True, False, True], "truncated": [False, True, False]}

    assert targets([0.5, np.nan, 1.0], **crash) == [4 + 0.5 * -2, 2, 7]


@given(st.integers(0, 2**32), st.integers(1, 12), st.floats(0, 1))
def test_v_trace_is_the_sum_that_defines_it(seed, steps, decay):
    generator = np.random.default_rng(seed)
    rewards, values, ratio = (
        generator.normal(size=steps),
        generator.normal(size=steps + 1),
        generator.lognormal(size=steps),
    )
    weight = np.minimum(ratio, 1)
    errors = weight * (rewards + 0.5 * values[1:] - values[:-1])
    expected = [
        values[s] + sum(np.prod(0.5 * decay * weight[s:t]) * errors[t] for t in range(s, steps))
        for s in range(steps)
    ]

    assert targets(ratio, rewards, values, decay=decay) == pytest.approx(expected)
    assert targets(1 + ratio, rewards, values, decay=decay) == pytest.approx(
        targets(None, rewards, values, decay=decay)
    )


def test_rmsprop_starts_with_a_step_of_its_rate_and_ends_as_torchs_own():
    generator = torch.Generator().manual_seed(0)
    ours, squares, rate = torch.zeros(1, 5), torch.zeros(1, 5), torch.tensor([0.1])
    theirs = torch.zeros(1, 5, requires_grad=True)
    reference = torch.optim.RMSprop([theirs], 0.1, 0.99, 1e-5)
    for step in range(1, 1501):
        theirs.grad, before = torch.randn(1, 5, generator=generator), (ours.clone(), theirs.detach().clone())
        apply_rmsprop(ours, squares, theirs.grad, torch.tensor([step]), rate)
        reference.step()
        if step == 1:
            torch.testing.assert_close(ours, -0.1 * theirs.grad.sign(), atol=1e-4, rtol=0)

    torch.testing.assert_close(ours - before[0], theirs.detach() - before[1])
