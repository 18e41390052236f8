"""A batched simulator that does not say when it resets is tried out, or refused."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from listening import heard, trainer_for

import corral


class Silent:
    """Each row counts its steps. It may hide that count, start anywhere, and pay only at the end."""

    single_observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, mode, lengths=(3,), shows_age=True, is_noisy=False, is_sparse=False):
        self.num_envs, self.mode, self.lengths = num_envs, mode, lengths
        self.shows_age, self.is_noisy, self.is_sparse = shows_age, is_noisy, is_sparse

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed)
        self.ages, self.limits = np.zeros((2, self.num_envs), int)
        self.start(np.ones(self.num_envs, bool))
        return self.observe(), {}

    def start(self, rows):
        self.ages[rows] = 0
        self.limits[rows] = self.random.choice(self.lengths, rows.sum())

    def observe(self):
        noise = self.is_noisy * self.random.normal(size=self.num_envs)
        return np.stack([self.ages * self.shows_age, noise], axis=1).astype(np.float32)

    def step(self, actions):
        resting = (self.ages >= self.limits) & (self.mode == "NextStep")
        self.ages += 1
        self.start(resting)
        done = self.ages >= self.limits
        if self.mode == "SameStep":
            self.start(done)
        reward = 1.0 * (done if self.is_sparse else ~resting)
        return self.observe(), reward, done, np.zeros(self.num_envs, bool), {}


def episode_lengths(rows=3, **options):
    with heard(), trainer_for(Silent, 24, num_envs=rows, env_kwargs=options) as trainer:
        fragment = trainer.collect()
    ends = [
        np.flatnonzero(ended[valid])
        for ended, valid in zip(fragment.terminated[0], fragment.valid[0], strict=True)
    ]
    return {int(length) for own in ends for length in np.diff(own, prepend=-1)}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    mode=st.sampled_from(["NextStep", "SameStep"]),
    rows=st.sampled_from([1, 3, 70]),
    lengths=st.sampled_from([(2,), (5,), (2, 4, 6)]),
    shows_age=st.booleans(),
    is_noisy=st.booleans(),
    is_sparse=st.booleans(),
)
def test_episodes_have_their_true_lengths_unless_nothing_shows_the_mode(rows, **options):
    shows_unpaid_step = options["mode"] == "NextStep" and not options["is_sparse"]
    if options["shows_age"] or len(options["lengths"]) == 1 or shows_unpaid_step:
        assert episode_lengths(rows, **options) <= set(options["lengths"])
    else:
        with pytest.raises(corral.ConfigError, match="autoreset_mode"):
            episode_lengths(rows, **options)


def test_an_unpaid_step_after_every_end_shows_the_reset_unless_first_steps_never_pay():
    class Slow(Silent):
        def step(self, actions):
            is_first = self.ages == 0
            observation, reward, *rest = super().step(actions)
            return observation, reward * ~is_first, *rest

    options = {"lengths": (4, 6), "shows_age": False}
    assert episode_lengths(mode="NextStep", **options) == {4, 6}
    with pytest.raises(corral.ConfigError, match="autoreset_mode"):
        corral.make_vec(Slow, 3, backend="inline", env_kwargs={"mode": "SameStep", **options})


@pytest.mark.parametrize("lengths", [(1,), (3,), (2, 4)])
@pytest.mark.parametrize("shows_age", [False, True])
def test_a_simulator_that_never_resets_by_itself_must_say_so(lengths, shows_age):
    with pytest.raises(corral.ConfigError, match="'Disabled'"):
        corral.make_vec(
            Silent, 4, backend="inline", env_kwargs={"mode": None, "lengths": lengths, "shows_age": shows_age}
        )


def test_gymnasiums_batched_cartpole_is_found_to_reset_in_the_next_step():
    def undeclared(num_envs):
        envs = gymnasium.make_vec("CartPole-v1", num_envs)
        envs.metadata = {}
        return envs

    declared = gymnasium.make_vec("CartPole-v1", 4)
    with corral.make_vec(undeclared, 4, backend="inline") as envs:
        assert (envs.reset(seed=1)[0] == declared.reset(seed=1)[0]).all()
        for _ in range(40):
            found, expected = (one.step(np.ones(4, int)) for one in (envs, declared))
            np.testing.assert_equal(found[:4], expected[:4])


def test_a_trial_that_fails_gives_the_cause_and_the_way_out():
    class Picky(Silent):
        def step(self, actions):
            raise RuntimeError("illegal move")

    with pytest.raises(corral.ConfigError, match=r"illegal move.*autoreset_mode"):
        corral.make_vec(Picky, 2, backend="inline", env_kwargs={"mode": None})
