"""The pure maths against known answers."""

import math
import types

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from corral import PPO
from corral.data.spaces import describe
from corral.learning import optimisers as adam
from corral.learning import returns
from corral.policy import noise
from corral.policy.actions import Actions
from corral.policy.distributions import Categorical, Gaussian, SquashedGaussian
from corral.policy.features import Features
from corral.policy.normaliser import Moments, summarise
from corral.policy.readings import choose_readings


def advantages(reward, values, next_values, terminated, truncated, valid=None, gamma=0.9, gae_lambda=1.0):
    flags = [np.array([[row]], bool) for row in (terminated, truncated, valid or [1] * len(reward))]
    numbers = [np.array([[row]], float) for row in (reward, values, next_values)]
    return returns.advantages(*numbers, *flags, np.array([gamma]), np.array([gae_lambda]))[0, 0].tolist()


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(0, 1, 10), (1, 0, 1), (1, 1, 1)])
def test_only_a_time_limit_bootstraps_and_nothing_leaks_from_the_next_episode(terminated, truncated, target):
    for later_reward in (0, 1000):
        first, last, _ = advantages(
            [1, 1, later_reward], [0, 0, 0], [0, 10, 0], [0, terminated, 0], [0, truncated, 0]
        )
        assert (first, last) == pytest.approx((1 + 0.9 * target, target))


def test_advantages_by_hand():
    # The errors are 1 + 0.5 * 4 - 2 = 1 and 3 + 0.5 * 8 - 4 = 3.
    assert advantages([1, 3], [2, 4], [4, 8], [0, 0], [0, 0], gamma=0.5, gae_lambda=0.5) == [1.75, 3]


def test_the_step_before_a_crash_bootstraps_from_the_last_good_observation():
    assert advantages([1, 0, 5], [0, 10, 0], [10, 99, 0], [0, 0, 0], [0, 1, 0], [1, 0, 1]) == [10, 0, 5]


def ppo_with(**settings):
    agent = PPO()
    agent.settings = types.SimpleNamespace(**{name: torch.tensor(one) for name, one in settings.items()})
    return agent


def test_the_clipped_objective_by_hand():
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([2.0, 2.0, -2.0, -2.0])
    assert ppo_with(clip=0.25).objective(ratio, advantage).tolist() == [2.5, 1, -3, -1.5]


def test_the_clipped_value_error_by_hand():
    # From 0, with a target of 2: a step within the clip, one beyond it, and one away from the target.
    value = torch.tensor([0.25, 1.0, -1.0], requires_grad=True)
    batch = types.SimpleNamespace(value=torch.zeros(3), target=torch.full((3,), 2.0))
    error = ppo_with(value_clip=0.5).value_error(value, batch)
    assert error.tolist() == [1.75**2, 1.5**2, 9]
    assert torch.autograd.grad(error.sum(), value)[0].tolist() == [-3.5, 0, -6]


def test_densities_equal_torchs_distributions():
    torch.manual_seed(0)
    mean, unbounded, unit = torch.randn(3, 1, 5, 2, dtype=torch.float64)
    normal = torch.distributions.Normal(mean, unbounded[:, :1].exp())
    log_probability = Gaussian.log_probability(None, mean, unbounded[:, :1], unit)
    for log_std in (unbounded[0, 0], unbounded[0, 0, :1], unbounded):
        ours, torchs = Gaussian.to_torch(None, mean, log_std), torch.distributions.Normal(mean, log_std.exp())
        torch.testing.assert_close(ours.log_prob(unit), torchs.log_prob(unit).sum(-1))
        torch.testing.assert_close(ours.entropy(), torchs.entropy().sum(-1))
    torch.testing.assert_close(log_probability, normal.log_prob(unit).sum(-1))
    actions, log_probability = SquashedGaussian.draw(
        *SquashedGaussian.mean_and_log_std(torch.cat([mean, unbounded], -1)), unit / 2
    )
    normal = torch.distributions.Normal(mean, (-1.5 + 3.5 * unbounded.tanh()).exp())
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_probability, squashed.log_prob(actions).sum(-1))


def test_adam_equals_torchs():
    torch.manual_seed(0)
    reference = torch.nn.Parameter(torch.randn(1, 9))
    optimiser = torch.optim.Adam([reference], 0.01, eps=1e-5)
    state = adam.Trainable(reference.detach().clone(), torch.zeros(1, 9), torch.zeros(1, 9))
    for step in range(1, 20):
        reference.grad = torch.randn(1, 9) * 1e-4
        optimiser.step()
        state = adam.adam(state, reference.grad, torch.tensor([step]), torch.tensor([0.01]), 1e-5)
    torch.testing.assert_close(state[0], reference.detach())


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.floats(-1e4, 1e4))
def test_merged_moments_equal_those_of_all_the_data(sizes, centre):
    batches = [
        np.random.default_rng(index).normal(centre + index, 1, (2, size, 3))
        for index, size in enumerate(sizes)
    ]
    moments = Moments.add_to({}, "x", 2, 3)
    for batch in batches:
        moments.merge_summary(batch.shape[1], *summarise(batch))
    np.testing.assert_allclose(moments.mean, np.concatenate(batches, 1).mean(1), atol=1e-9)
    np.testing.assert_allclose(moments.variance, np.concatenate(batches, 1).var(1), atol=1e-9)


def test_splitmix_gives_its_published_first_output():
    assert noise.bits(np.zeros(1, np.uint64), 0, 1).item() == 0xE220A8397B1DCDAF


@given(st.integers(0, 10**9), st.integers(0, 9), st.integers(1, 7))
def test_noise_depends_only_on_key_and_position(first, skipped, width):
    keys = noise.stream_keys(3, noise.Stream.ACTIONS, 1, 5)[0]
    whole, part = noise.normal(keys, first, 10, width), noise.normal(keys[2:3], first + skipped, 1, width)
    assert part.tobytes() == whole[2, skipped].tobytes()


def test_samples_follow_their_distributions():
    draws = noise.Draws(noise.stream_keys(0, noise.Stream.ACTIONS, 1, 20_000)[0], 0, 1)
    logits = np.tile(np.log([0.1, 0.2, 0.7, 3, 1], dtype=np.float32), (20_000, 1))
    choices, log_probability = Categorical(
        Actions(describe(spaces.MultiDiscrete([3, 2]))), None, draws
    ).sample(logits, 0)
    joint = np.outer([0.1, 0.2, 0.7], [0.75, 0.25])
    np.testing.assert_allclose(np.histogram2d(*choices.T, bins=(3, 2))[0] / 20_000, joint, atol=0.01)
    np.testing.assert_allclose(np.exp(log_probability), joint[*choices.T], rtol=1e-5)
    gaussian = Gaussian(
        Actions(describe(spaces.Box(-1, 1, (2,)))), np.full((20_000, 2), math.log(3), "f4"), draws
    )
    samples, log_probability = gaussian.sample(np.ones((20_000, 2), "f4"), 0)
    np.testing.assert_allclose(np.cov(samples.T), 9 * np.eye(2), atol=0.25)
    expected = torch.distributions.Normal(1.0, 3.0).log_prob(torch.tensor(samples)).sum(-1)
    np.testing.assert_allclose(log_probability, expected, rtol=1e-5)


def test_permutations_are_permutations_and_differ():
    orders = noise.permutations(noise.stream_keys(0, noise.Stream.BATCHES, 2)[:, 0], 5, 3, 50).reshape(6, 50)
    assert (np.sort(orders) == np.arange(50)).all()
    assert len(np.unique(orders, axis=0)) == 6


def test_features_by_hand():
    space = spaces.Tuple(
        [spaces.Discrete(3, start=-1), spaces.Box(0, 9, (2, 1)), spaces.MultiDiscrete([2, 2])]
    )
    features = Features(describe(space), choose_readings(describe(space)), with_privileged=True)
    encoded = features.encode([np.array([1]), np.array([[[4], [5]]]), np.array([[1, 0]])])
    assert encoded.tolist() == [[0, 0, 1, 4, 5, 0, 1, 1, 0]]


@given(st.floats(width=32))
def test_any_sample_becomes_a_finite_action_within_bounds(sample):
    space = spaces.Box(np.array([2, -np.inf], "f4"), np.array([5, np.inf], "f4"))
    action = Actions(describe(space)).for_env(np.full((1, 2), sample, "f4"))[0].astype("f4")
    assert action in space
    assert np.isfinite(action).all()
